"""One key from two."""

from typing import Any

import numpy as np
from numba import TypingError, types
from numba.extending import overload
from numpy.typing import ArrayLike

from fastemb._checks import as_keys
from fastemb._jit import Int64Ptr, inline, kernel
from fastemb._keys.murmur import fmix64

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # fmix64 leaves 0, the commonest id, where it is


def combine_keys(a: ArrayLike, b: ArrayLike, /) -> Any:
    """Make one key from two: a feature cross, or a column's number and an id in that column.

    The key is ``fmix64(fmix64(a + 0x9E3779B97F4A7C15) + b)`` modulo 2**64, where ``fmix64`` is
    MurmurHash3's finalizer. It never changes, between machines or versions. Order matters. Pairs
    that differ only in `a`, or only in `b`, never share a key. An ``@njit`` function can call this
    on two integers.

    Parameters
    ----------
    a, b : array_like of int
        Keys, broadcast against each other.

    Returns
    -------
    numpy.ndarray or numpy.int64
        int64 in the broadcast shape, or a scalar for two scalars.

    Examples
    --------
    Two columns that both hold the id 7 get rows of their own:

    >>> combine_keys([0, 1], [[7, 7]]).tolist()
    [[-2437973219598813953, -4299881072284605406]]
    """
    left, right = as_keys("a", a), as_keys("b", b)
    if left.shape != right.shape:
        try:
            shape = np.broadcast_shapes(left.shape, right.shape)
        except ValueError:
            raise ValueError(
                f"a and b must broadcast to one shape, got {left.shape} and {right.shape}"
            ) from None
        left, right = np.broadcast_to(left, shape), np.broadcast_to(right, shape)
    keys = np.empty(left.shape, np.int64)
    _combine_all(keys.size, left.ravel(), right.ravel(), keys.ravel())
    return keys[()]


@inline
def _combine(a: int, b: int) -> np.int64:
    return np.int64(fmix64(fmix64(np.uint64(a) + _GOLDEN) + np.uint64(b)))


@kernel
def _combine_all(count: int, a: Int64Ptr, b: Int64Ptr, keys: Int64Ptr) -> None:
    for i in range(count):
        keys[i] = _combine(a[i], b[i])


@overload(combine_keys)
def _combine_keys_in_numba(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    # No annotations: Numba wants the same signature here and on the function returned.
    if not (isinstance(a, types.Integer) and isinstance(b, types.Integer)):
        raise TypingError(
            f"under @njit, combine_keys takes two integers, got {a} and {b}; "
            "loop over an array, or combine it before the call"
        )
    return lambda a, b: _combine(a, b)
