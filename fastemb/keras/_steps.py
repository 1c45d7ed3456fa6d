"""The host's side of training: gradients wait for Keras's optimizer, and then make one step."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastemb import Bags, FastembError, Table
from fastemb._checks import Float32s, Int64s, check_shape
from fastemb._door import tables as door
from fastemb._door.tables import Gradients, as_gradients, sum_by_key
from fastemb._padded import Shape, as_ids, rows_shape, shaped_for

_MOST_WAITING = 1024
_RECEIPT_UNIT = 2.0**-40  # too small to show in a norm of all gradients
_RECEIPTS = 4093  # a prime, and so few that their sums are exact in float32


class OptimizerSettings(NamedTuple):
    """Those of a Keras optimizer that reach a table."""

    clip_value: float | None
    clip_norm: float | None
    batches_a_step: int


class Pending:
    """The gradients of one table since its last step, from every layer and call that read it.

    Each gets a receipt, a small number that the backend takes for the stand-in's gradient. The
    sum that reaches the optimizer tells which of them the caller meant, and that none was changed.
    """

    def __init__(self, table: Table) -> None:
        self.table, self._numbers = table, itertools.count(1)
        self.clear()

    def clear(self) -> None:
        self._waiting: list[tuple[float, Gradients]] = []
        self._accumulated: list[Gradients] = []

    def add(self, gradients: Gradients) -> np.float32:
        if len(self._waiting) >= _MOST_WAITING:
            self.clear()
            raise FastembError(
                "a table has gradients that nothing applies. Follow each backward pass with a "
                "Keras optimizer's apply(), or freeze the layer with trainable = False"
            )
        receipt = (1 + next(self._numbers) ** 3 % _RECEIPTS) * _RECEIPT_UNIT
        self._waiting.append((receipt, gradients))
        return np.float32(receipt)

    def apply(
        self, settings: OptimizerSettings, receipts: NDArray[Any], earlier_calls: Any
    ) -> None:
        """Do what one ``optimizer.apply`` does to a weight."""
        place = int(earlier_calls) % settings.batches_a_step
        parts = (self._accumulated if place else []) + self._redeem(float(receipts))
        self.clear()
        if place + 1 < settings.batches_a_step:
            self._accumulated = parts
        elif parts:
            is_plain = settings == OptimizerSettings(None, None, 1)
            step = parts if is_plain else [self._averaged_and_clipped(parts, settings)]
            door.take_step([(self.table, step, None)])

    def _redeem(self, receipts: float) -> list[Gradients]:
        """Return the last gradients, whose receipts have that sum. Earlier ones were discarded."""
        waiting, self._waiting = self._waiting, []
        totals = [*itertools.accumulate((receipt for receipt, _ in waiting[::-1]), initial=0)]
        if receipts not in totals:
            raise FastembError(
                "the gradient of a table's stand-in was changed before apply(), which cannot reach "
                "the table. Scale the loss instead, and give the optimizer clipnorm or clipvalue"
            )
        return [gradients for _, gradients in waiting[len(waiting) - totals.index(receipts) :]]

    def _averaged_and_clipped(
        self, parts: list[Gradients], settings: OptimizerSettings
    ) -> Gradients:
        (sums,) = sum_by_key([(parts, self.table.dim)])
        with np.errstate(all="ignore"):  # the step refuses what is not finite
            grads = sums.grads / np.float32(settings.batches_a_step)
            if limit := settings.clip_norm:
                # Sorted, because the order of the keys depends on the thread count.
                norm = np.sqrt(np.sort(np.square(grads, dtype=float).sum(axis=1)).sum())
                grads *= np.float32(limit / max(norm, limit))
            elif limit := settings.clip_value:
                grads = grads.clip(-limit, limit)
        return sums._replace(grads=grads).as_gradients()


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer. The arrays that it is given may be the backend's own buffers."""

    pending: Pending
    layer_name: str
    combiner: str | None
    takes_pairs: bool

    def rows_shape(self, keys_shape: Shape) -> Shape:
        whole = keys_shape[:-1] if self.takes_pairs else keys_shape
        return rows_shape("keys", whole, self.combiner, self.pending.table.dim)

    def read(
        self, keys: NDArray[Any], mask: NDArray[Any] | None = None, out: Float32s | None = None
    ) -> Float32s:
        ids = self._ids(keys, mask)
        rows = self.pending.table.lookup(ids, out=None if out is None else shaped_for(ids, out))
        return rows.reshape(self.rows_shape(keys.shape))

    def record(
        self, grads: Float32s, keys: NDArray[Any], mask: NDArray[Any] | None = None
    ) -> np.float32:
        """Keep a copy of the gradients, and return their receipt."""
        ids, name = self._ids(np.array(keys), mask), f"grads[{self.layer_name!r}]"
        own = shaped_for(ids, np.array(grads))
        return self.pending.add(as_gradients("keys", ids, name, own, self.pending.table.dim))

    def _ids(self, keys: NDArray[Any], mask: NDArray[Any] | None) -> Int64s | Bags:
        keys = np.asarray(keys)
        if self.takes_pairs:  # a graph may not have known the last axis
            check_shape("keys", keys, (*keys.shape[:-1], 2), "as split_keys returns")
        if mask is not None:
            whole = keys.shape[:-1] if self.takes_pairs else keys.shape
            check_shape("mask", np.asarray(mask), whole, "one for each key")
        if self.takes_pairs and keys.dtype != np.uint32:
            keys = _as_halves(keys)
        return as_ids(keys, mask, None, self.combiner)


def _as_halves(keys: NDArray[Any]) -> NDArray[np.uint32]:
    """On torch, Keras holds uint32 as int64, and its ops may then narrow that to int32."""
    if keys.size and not -(2**31) <= keys.min() <= keys.max() < 2**32:
        raise ValueError(
            "keys should be pairs, but its values are not 32-bit halves: "
            "pass fastemb.keras.split_keys(keys)"
        )
    return keys.astype(np.uint32)
