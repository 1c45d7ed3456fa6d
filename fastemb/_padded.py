"""Keys and bags in the fixed shapes and 32-bit types that compiled graphs can carry."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastemb import Bags
from fastemb._checks import Int64s, as_keys, check_choice

Shape = tuple[Any, ...]  # a graph may leave a length unknown, as None
_ALIGNMENT = 64  # XLA takes an array that is so aligned without copying it


def split_keys(ids: ArrayLike, /) -> NDArray[np.uint32]:
    """Return each 64-bit key as two 32-bit halves, which JAX and Keras cannot cut short.

    Call it on the host, before the keys reach the framework.

    Parameters
    ----------
    ids : array of integers
        Keys of any shape, as `Table.lookup` takes them.

    Returns
    -------
    numpy.ndarray
        uint32, of shape ``ids.shape + (2,)``: the low half, then the high half.

    Examples
    --------
    >>> split_keys([5, 2**40 + 5]).tolist()
    [[5, 0], [5, 256]]
    """
    dtype: Any = getattr(ids, "dtype", None)
    if type(ids).__module__.startswith("jax") and dtype.itemsize < 8:
        raise TypeError(
            f"ids is a JAX array of {dtype}, so its keys may already have been cut to 32 bits; "
            "call split_keys on the NumPy array, before JAX sees it"
        )
    keys = as_keys("ids", ids)
    room = np.empty(keys.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    copy = room[start : start + keys.nbytes].view("<i8").reshape(*keys.shape, 1)
    copy[..., 0] = keys
    return copy.view("<u4").astype(np.uint32, copy=False)


def join_keys(keys: NDArray[Any]) -> Int64s:
    """Undo `split_keys`, without a copy where possible. Whole keys are returned as they are."""
    if keys.dtype != np.uint32:
        return keys
    return np.ascontiguousarray(keys, "<u4").view("<i8")[..., 0]


def check_combiner(name: str, combiner: Any) -> str | None:
    return None if combiner is None else check_choice(name, combiner, ("sum", "mean", "sqrtn"))


def rows_shape(name: str, keys_shape: Shape, combiner: str | None, dim: int) -> Shape:
    """Return the shape of a lookup of whole keys: a combiner pools their last axis."""
    if combiner is None:
        return (*keys_shape, dim)
    if not keys_shape:
        raise ValueError(f"{name} is a single key, but a combiner needs an axis of keys to pool")
    return (*keys_shape[:-1], dim)


def as_ids(
    keys: NDArray[Any], mask: NDArray[Any] | None, weights: NDArray[Any] | None, combiner: Any
) -> Int64s | Bags:
    """Return what a table takes for padded keys. Bags lie along one axis, in C order."""
    keys = join_keys(keys)
    if combiner is None and mask is None:
        return keys
    # Without a combiner each place is a bag of one key or none, so padding reads as zeros.
    grid = (keys.size, 1) if combiner is None else (math.prod(keys.shape[:-1]), keys.shape[-1])
    return Bags.from_padded(
        keys.reshape(grid),
        mask=None if mask is None else mask.reshape(grid),
        weights=None if weights is None else weights.reshape(grid),
        combiner=combiner or "sum",
    )


def shaped_for(ids: Int64s | Bags, rows: NDArray[Any]) -> NDArray[Any]:
    """Return `rows` in the shape that a table uses for `ids`."""
    return rows.reshape(len(ids), rows.shape[-1]) if isinstance(ids, Bags) else rows
