"""Recycle large results: faulting in fresh pages costs more than a lookup."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._memory.region import allocate

_FEWEST_ITEMS = 1 << 14
_FLOAT32 = np.dtype(np.float32)
_MOST_BYTES = 512 << 20
_MOST_SLACK = 4  # a result may lie in a buffer this many times its size
_PATIENCE = 128  # requests, of any size, for which an unused buffer is kept


class _Buffer:
    __slots__ = ("last_used", "memory", "size")

    def __init__(self, size: int, last_used: int, memory: Any) -> None:
        self.size, self.last_used, self.memory = size, last_used, memory

    def references(self) -> int:
        """Count the references to `memory`, of which every view of it holds one."""
        return sys.getrefcount(self.memory)


_UNUSED = _Buffer(0, 0, np.empty(0)).references()


class Buffers:
    """Keeps the buffers of results that come again and again, and reuses those that nothing else
    refers to. It needs no lock: a race can only drop or pass over a buffer.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # the smallest first
        self._requests = 0
        self._last_sizes = [0] * 4  # that were allocated; a borrow asks for as many

    def rows(self, shape: tuple[int, ...], dim: int) -> NDArray[np.float32]:
        """`empty` for a lookup's result, with a short cut for the smallest."""
        if len(shape) == 1 and shape[0] * dim < _FEWEST_ITEMS and not self._buffers:
            return np.empty((shape[0], dim), _FLOAT32)
        return self.empty((*shape, dim), _FLOAT32)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        if self._buffers:
            self._requests += 1
            if self._requests % _PATIENCE == 0:
                self._keep(self._buffers)
        if (items := math.prod(shape)) < _FEWEST_ITEMS:
            return np.empty(shape, dtype)
        needed = items * np.dtype(dtype).itemsize
        for buffer in self._buffers:
            if needed <= buffer.size <= _MOST_SLACK * needed and buffer.references() == _UNUSED:
                array = np.ndarray(shape, dtype, buffer.memory)
                if buffer.references() == _UNUSED + 1:  # no other thread took it meanwhile
                    buffer.last_used = self._requests
                    return array
        size = needed + needed // 8  # for batches that vary
        memory = np.frombuffer(allocate(size), np.uint8)
        if needed <= _MOST_SLACK * max(self._last_sizes):  # a one-off is not worth keeping
            kept = [b for b in self._buffers if b.size >= needed or b.references() > _UNUSED]
            self._keep([*kept, _Buffer(size, self._requests, memory)])
        self._last_sizes = [*self._last_sizes[1:], needed]
        return np.ndarray(shape, dtype, memory)

    def clear(self) -> None:
        self._buffers = []

    def _keep(self, buffers: list[_Buffer]) -> None:
        kept, room = [], _MOST_BYTES
        for buffer in sorted(buffers, key=lambda buffer: -buffer.last_used):
            if buffer.last_used > self._requests - _PATIENCE and buffer.size <= room:
                kept.append(buffer)
                room -= buffer.size
        self._buffers = sorted(kept, key=lambda buffer: buffer.size)
