"""Bags of keys: the input for pooled lookups."""

import dataclasses
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastemb._checks import (
    Float32s,
    Int64s,
    as_floats,
    as_keys,
    check_choice,
    check_shape,
    require_finite,
)
from fastemb._kernels.bags import weigh_bags
from fastemb._store.batch import NO_FLOATS, Batch

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Bags:
    """Groups of keys whose rows are pooled: bag `b` is ``keys[offsets[b]:offsets[b + 1]]``.

    A bag reads as ``sum(weight * row) / D``, where `D` is 1 for ``"sum"``, the sum of the weights
    for ``"mean"`` and the root of the sum of their squares for ``"sqrtn"``. An empty bag, or one
    whose `D` is 0, reads as zeros.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, initializer=init.Constant(2))
    >>> table.lookup(Bags([4, 5, 4], [0, 2, 2, 3])).tolist()
    [[4.0], [0.0], [2.0]]
    """

    keys: Int64s
    offsets: Int64s
    weights: Float32s | None
    combiner: str
    _batch: Batch = dataclasses.field(init=False, repr=False)

    def __init__(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        combiner: Combiner = "sum",
    ) -> None:
        check_choice("combiner", combiner, ("sum", "mean", "sqrtn"))
        flat = _as_vector("keys", keys).view()
        # Kernels trust these, so they are copies that nothing can make writable.
        bounds = np.frombuffer(_as_vector("offsets", offsets).tobytes(), np.int64)
        _check_offsets(bounds, len(flat))
        batch = Batch(flat, (len(bounds) - 1,), bounds)
        shown_weights = None
        if weights is not None:
            own = as_floats("weights", weights).copy()
            check_shape("weights", own, flat.shape, "one for each key")
            require_finite("weights", own)
            batch = batch._replace(weights=own, scales=own)
            shown_weights = own.view()
            shown_weights.flags.writeable = False
        if combiner != "sum":
            batch = _with_divisors(batch, combiner)
        vars(self).update(
            keys=flat.view(),
            offsets=bounds.view(),
            weights=shown_weights,
            combiner=combiner,
            _batch=batch,
        )

    @classmethod
    def from_lengths(
        cls,
        keys: ArrayLike,
        lengths: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        combiner: Combiner = "sum",
    ) -> Self:
        """Make bags of ``lengths[0]`` keys, then ``lengths[1]``, and so on."""
        flat, sizes = _as_vector("keys", keys), _as_vector("lengths", lengths)
        wrong = np.flatnonzero((sizes < 0) | (sizes > len(flat)))
        if len(wrong):
            raise ValueError(
                f"lengths[{wrong[0]}] must be from 0 to the number of keys, {len(flat)}; "
                f"got {sizes[wrong[0]]}"
            )
        if sizes.sum() != len(flat):
            raise ValueError(
                f"lengths must add up to the number of keys, {len(flat)}; got {sizes.sum()}"
            )
        offsets = np.concatenate([[0], sizes.cumsum()])
        return cls(flat, offsets, weights=weights, combiner=combiner)

    @classmethod
    def from_padded(
        cls,
        keys: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        combiner: Combiner = "sum",
    ) -> Self:
        """Make a bag of each row of 2-D `keys`, keeping the entries where `mask` is true."""
        grid = as_keys("keys", keys)
        if grid.ndim != 2:
            raise ValueError(f"keys must be 2-D, a row for each bag; got shape {grid.shape}")
        if weights is not None:
            weights = as_floats("weights", weights)
            check_shape("weights", weights, grid.shape, "that of keys")
        kept: Any = slice(None)
        offsets = np.arange(len(grid) + 1) * grid.shape[1]
        if mask is not None:
            mask = np.asarray(mask)
            check_shape("mask", mask, grid.shape, "that of keys")
            if mask.size and mask.dtype != np.bool_:
                raise TypeError(f"mask must be boolean, such as keys != padding; got {mask.dtype}")
            kept = np.flatnonzero(mask)
            offsets[1:] = np.count_nonzero(mask, axis=1).cumsum()
        if weights is not None:
            weights = weights.reshape(-1)[kept]
        return cls(grid.reshape(-1)[kept], offsets, weights=weights, combiner=combiner)

    def __len__(self) -> int:
        return self._batch.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("keys", "offsets", "weights", "combiner")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Bags.__init__(self, **state)


Ids: TypeAlias = ArrayLike | Bags


def as_batch(name: str, ids: Ids) -> Batch:
    if isinstance(ids, Bags):
        return ids._batch
    keys = as_keys(name, ids)
    return Batch(keys.ravel(), keys.shape)


def _as_vector(name: str, values: ArrayLike) -> Int64s:
    array = as_keys(name, values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be 1-D, got shape {array.shape}")
    return array


def _check_offsets(offsets: Int64s, keys: int) -> None:
    if not len(offsets):
        raise ValueError("offsets must have one more entry than there are bags, so at least [0]")
    if offsets[0] != 0:
        raise ValueError(f"offsets must start at 0, got {offsets[0]}")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        place = int(falls.argmax()) + 1
        raise ValueError(
            f"offsets must not decrease, but offsets[{place}] is {offsets[place]} "
            f"after {offsets[place - 1]}"
        )
    if offsets[-1] != keys:
        raise ValueError(
            f"offsets must end with the number of keys, {keys}, and so have one more entry than "
            f"there are bags; the last is {offsets[-1]}"
        )


def _with_divisors(batch: Batch, combiner: str) -> Batch:
    divisors, scales = np.empty(batch.shape, np.float32), np.empty(len(batch.keys), np.float32)
    weights = (NO_FLOATS, False) if batch.weights is None else (batch.weights, True)
    weigh_bags(
        1, 1, 1, batch.offsets, len(divisors), *weights, combiner == "sqrtn", divisors, scales
    )
    return batch._replace(divisors=divisors, scales=scales)
