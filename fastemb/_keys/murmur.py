"""The one integer hash behind `shard_of` and `combine_keys`."""

from typing import Any

import numpy as np

from fastemb._jit import inline

_SHIFT = np.uint64(33)
_FIRST = np.uint64(0xFF51AFD7ED558CCD)
_SECOND = np.uint64(0xC4CEB9FE1A85EC53)


@inline
def fmix64(bits: Any) -> Any:
    """MurmurHash3's 64-bit finalizer: of a uint64 in a kernel, or of an array, in place."""
    bits ^= bits >> _SHIFT
    bits *= _FIRST
    bits ^= bits >> _SHIFT
    bits *= _SECOND
    bits ^= bits >> _SHIFT
    return bits
