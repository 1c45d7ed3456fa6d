"""The host's side of training: gradients wait for Keras's optimizer, and then make one step."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastemb import Bags, Collection, Table
from fastemb._checks import Float32s, Int64s, check_shape
from fastemb._padded import Shape, as_ids, rows_shape, shaped_for


class _Gradients(NamedTuple):
    number: int
    layer_name: str
    ids: Int64s | Bags
    grads: Float32s


class Pending:
    """The gradients of one table since its last step, from every layer and call that read it.

    A lookup takes a ticket, the number of gradients recorded so far. If any of those are still here
    when its own gradient comes, they belong to an earlier pass that no optimizer applied.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self.ticket = 0
        self._waiting: list[_Gradients] = []

    def add(self, ticket: int, layer_name: str, ids: Int64s | Bags, grads: Float32s) -> None:
        current = [waiting for waiting in self._waiting if waiting.number >= ticket]
        stale = len(self._waiting) - len(current)
        self._waiting = [*current, _Gradients(self.ticket, layer_name, ids, grads)]
        self.ticket += 1
        if stale:
            warnings.warn(
                f"the table of the layer {layer_name!r} dropped gradients that were never applied. "
                "To train it, follow each backward pass with a Keras optimizer's apply() on the "
                "model's trainable weights; if it should not train, set trainable = False",
                stacklevel=1,
            )

    def step(self) -> None:
        waiting, self._waiting, self.ticket = self._waiting, [], 0
        # A collection joins features that share a table into one step, and names them in errors.
        calls = {f"{call.layer_name}:{place}": call for place, call in enumerate(waiting)}
        if calls:
            joined = Collection({"table": self.table}, features=dict.fromkeys(calls, "table"))
            joined.apply_gradients(
                {name: call.ids for name, call in calls.items()},
                {name: call.grads for name, call in calls.items()},
            )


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
    ) -> tuple[Float32s, np.int32]:
        """Return the rows and a ticket."""
        ids = self._ids(keys, mask)
        rows = self.pending.table.lookup(ids, out=None if out is None else shaped_for(ids, out))
        return rows.reshape(self.rows_shape(keys.shape)), np.int32(self.pending.ticket)

    def record(
        self, grads: Float32s, ticket: Any, keys: NDArray[Any], mask: NDArray[Any] | None = None
    ) -> None:
        ids = self._ids(np.array(keys), mask)
        self.pending.add(int(ticket), self.layer_name, ids, shaped_for(ids, np.array(grads)))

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
            "keys has a last axis of 2, so on the torch backend it is read as pairs, but its "
            "values are not 32-bit halves: pass fastemb.keras.split_keys(keys)"
        )
    return keys.astype(np.uint32)
