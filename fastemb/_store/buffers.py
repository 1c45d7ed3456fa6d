"""Recycle large working arrays and results: faulting in fresh pages costs more than a lookup."""

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._store.region import allocate

_SMALLEST = 128 << 10
_MOST_BYTES = 512 << 20
_MEMORY = 96  # requests for which a size is remembered


class _Lease:
    """The base of an array. It dies with the array's last view, which frees the buffer."""

    __slots__ = ("__array_interface__", "_buffer", "_pool")

    def __init__(self, pool: "Buffers", buffer: "_Buffer", shape: Any, dtype: Any) -> None:
        self._pool = weakref.ref(pool)
        self._buffer = buffer
        self.__array_interface__ = {
            "data": (buffer.address, False),
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "version": 3,
        }

    def __del__(self) -> None:
        if (pool := self._pool()) is not None:
            pool._keep(self._buffer)


class _Buffer:
    __slots__ = ("address", "array", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.array = np.frombuffer(allocate(size), np.uint8)
        self.address = self.array.ctypes.data


class Buffers:
    """Keeps a freed buffer only while its size is asked for again and again.

    Every change is one atomic list operation, since threads and the garbage collector call in.
    """

    def __init__(self) -> None:
        self._spare: list[_Buffer] = []
        self._asked: collections.deque[int] = collections.deque(maxlen=_MEMORY)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        needed = math.prod(shape) * dtype().itemsize
        if needed < _SMALLEST:
            return np.empty(shape, dtype)
        step = 1 << (needed.bit_length() - 3)  # four sizes an octave, for batches that vary
        size = -(-needed // step) * step
        self._asked.append(size)
        buffer = self._reuse(size) or _Buffer(size)
        return np.asarray(_Lease(self, buffer, shape, dtype))

    def clear(self) -> None:
        self._asked.clear()
        self._spare.clear()

    def _reuse(self, size: int) -> _Buffer | None:
        chosen = None
        for buffer in self._spare[::-1]:
            wanted = chosen is None and buffer.size == size
            if wanted or buffer.size not in self._asked:
                try:
                    self._spare.remove(buffer)
                except ValueError:  # another thread took it
                    continue
                chosen = buffer if wanted else chosen
        return chosen

    def _keep(self, buffer: _Buffer) -> None:
        held = sum(spare.size for spare in self._spare[:])
        if self._asked.count(buffer.size) > 1 and held + buffer.size <= _MOST_BYTES:
            self._spare.append(buffer)
