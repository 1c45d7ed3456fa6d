"""Scratch memory that a native call carves up for itself."""

import numpy as np

from fastemb._jit import LINE, BytePtr, Pointer, Struct, advance, cast, inline, limited, struct
from fastemb._memory.region import zeros

_USUAL_BYTES_A_KEY = 96


@struct
class Workspace(Struct):
    """A call takes what it needs, and uses none of it if it `is_short`. Python then calls `grow`
    and repeats the call."""

    data: BytePtr
    size: int
    used: int

    def grow(self, keys: int) -> None:
        # The call stopped at its first shortage. A guess saves repeats, and unused pages are free.
        size = max(2 * self.used, _USUAL_BYTES_A_KEY * keys, 1 << 16)
        if size > self.size:
            self.set(data=zeros(size, np.uint8), size=size)

    def clear(self) -> None:
        self.set(data=None, size=0)


@inline
def take_bytes(workspace: Workspace, size: int) -> Pointer:
    start = workspace.used
    workspace.used = start + (size + LINE & -LINE)
    return limited(advance(workspace.data, start), size)


@inline
def take_int64s(workspace: Workspace, count: int) -> Pointer:
    return cast(take_bytes(workspace, 8 * count), np.int64)


@inline
def take_int32s(workspace: Workspace, count: int) -> Pointer:
    return cast(take_bytes(workspace, 4 * count), np.int32)


@inline
def take_floats(workspace: Workspace, count: int) -> Pointer:
    return cast(take_bytes(workspace, 4 * count), np.float32)


@inline
def is_short(workspace: Workspace) -> bool:
    return workspace.used > workspace.size
