"""Recycle large working arrays and results: faulting in fresh pages costs more than a lookup."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._store.region import allocate

_FEWEST_ITEMS = 1 << 14
_MOST_BYTES = 512 << 20
_PATIENCE = 128  # requests for which an unused buffer, or a size asked for once, is remembered


class _Buffer:
    __slots__ = ("last_used", "memory", "size")

    def __init__(self, size: int, last_used: int, memory: Any) -> None:
        self.size, self.last_used, self.memory = size, last_used, memory

    def references(self) -> int:
        """Count the references to `memory`, of which every view of it holds one."""
        return sys.getrefcount(self.memory)


_UNUSED = _Buffer(0, 0, np.empty(0)).references()


class Buffers:
    """Keeps buffers of the sizes that are asked for again and again, and reuses those that nothing
    else refers to. It needs no lock: a race can only drop or pass over a buffer.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._requests = 0

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        if (items := math.prod(shape)) < _FEWEST_ITEMS:
            return np.empty(shape, dtype)
        needed = items * np.dtype(dtype).itemsize
        step = 1 << (needed.bit_length() - 3)  # four sizes an octave, for batches that vary
        size = -(-needed // step) * step
        self._requests = now = self._requests + 1
        if now % _PATIENCE == 0:
            self._trim()
        asked_before = False
        for buffer in self._buffers:
            if buffer.size == size:
                asked_before = True
                if buffer.memory is not None and buffer.references() == _UNUSED:
                    array = np.ndarray(shape, dtype, buffer.memory)
                    if buffer.references() == _UNUSED + 1:  # no other thread took it meanwhile
                        buffer.last_used = now
                        return array
        memory = np.frombuffer(allocate(size), np.uint8)
        self._buffers = [*self._buffers, _Buffer(size, now, memory if asked_before else None)]
        self._trim()
        return np.ndarray(shape, dtype, memory)

    def clear(self) -> None:
        self._buffers = []

    def _trim(self) -> None:
        kept, room = [], _MOST_BYTES
        for buffer in sorted(self._buffers, key=lambda buffer: -buffer.last_used):
            size = 0 if buffer.memory is None else buffer.size
            if buffer.last_used > self._requests - _PATIENCE and size <= room:
                kept.append(buffer)
                room -= size
        self._buffers = kept
