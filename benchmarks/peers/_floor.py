"""The memory floor: an Adagrad step's memory traffic, with no hashing, grouping or arithmetic.

It is given the row numbers and the distinct rows. It gathers into a reused output, reads the
gradients once and dirties every cache line of each distinct record. Records are aligned and on huge
pages; the prefetch distance and the kind of store are tuned for each cell.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from ._contender import Contender
from ._workload import Batch, Cell, Shape

_LINE = 16  # float32 values in a cache line
_I32 = ir.IntType(32)
_kernel = numba.njit(parallel=True, cache=True, error_model="numpy")


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> tuple[Any, Callable[..., None]]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(2), _I32(1)])

    return types.void(array, index), emit


@intrinsic
def _copy_line(
    typing_context: Any, target: Any, to: Any, source: Any, start: Any, stream: Any
) -> tuple[Any, Callable[..., None]]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), _LINE).as_pointer()
        write = builder.bitcast(_address(context, builder, target, *args[:2]), vector)
        read = builder.bitcast(_address(context, builder, source, *args[2:4]), vector)
        line = builder.load(read, align=64)
        with builder.if_else(args[4]) as (streaming, cached):
            with streaming:
                store = builder.store(line, write, align=64)
                store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
                # Keeps LLVM from merging the two stores, which would drop the hint.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
            with cached:
                builder.store(line, write, align=64)

    return types.void(target, to, source, start, stream), emit


@_kernel
def _gather(
    records: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
    dim: int,
    bag: int,
    ahead: int,
    stream: bool,
    tasks: int,
) -> None:
    bags = len(out) // dim
    for task in numba.prange(tasks):
        for b in range(bags * task // tasks, bags * (task + 1) // tasks):
            for i in range(b * bag, (b + 1) * bag):
                start = rows[uint64(i)] * 2 * dim
                later = rows[uint64(min(i + ahead, len(rows) - 1))] * 2 * dim
                for j in range(0, dim, _LINE):
                    _prefetch(records, later + j)
                    _copy_line(out, b * dim + j, records, start + j, stream)


@_kernel
def _touch(
    records: np.ndarray, distinct: np.ndarray, grads: np.ndarray, dim: int, ahead: int, tasks: int
) -> float:
    lines, total = len(grads) // _LINE, np.float32(0)
    for task in numba.prange(tasks):
        # Gradients are read between records, so that the two streams of misses overlap.
        line, last_line = lines * task // tasks, lines * (task + 1) // tasks
        first, last = len(distinct) * task // tasks, len(distinct) * (task + 1) // tasks
        share, seen = (last_line - line) // max(last - first, 1) + 1, np.float32(0)
        for i in range(first, last):
            start = distinct[uint64(i)] * 2 * dim
            later = distinct[uint64(min(i + ahead, last - 1))] * 2 * dim
            for j in range(0, 2 * dim, _LINE):
                _prefetch(records, later + j)
                records[uint64(start + j)] += np.float32(1)
            for _ in range(min(share, last_line - line)):
                _prefetch(grads, (line + 64) * _LINE)
                seen += grads[uint64(line * _LINE)]
                line += 1
        total += seen
    return total


def _aligned(size: int) -> np.ndarray:
    """Return zeros that start on a huge page. NumPy asks for huge pages for large arrays."""
    huge_page = 2 << 20
    raw = np.empty(size * 4 + 2 * huge_page, np.uint8)
    array = raw[-raw.ctypes.data % huge_page :][: size * 4].view(np.float32)
    array.fill(0)
    return array


class Floor(Contender):
    """Records of a row and its accumulators. `dim` must be a whole number of cache lines."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self._records = _aligned(shape.rows * 2 * shape.dim)
        self._tasks = numba.get_num_threads()

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        # In order of first use: sorted rows would be a gift that no grouping could match.
        firsts = [np.sort(np.unique(batch.rows, return_index=True)[1]) for batch in batches]
        self._distinct = [b.rows[first] for b, first in zip(batches, firsts, strict=True)]
        self._bag, self._out = cell.bag, _aligned(grads.size)
        streams = (False, True) if cell.bag == 1 else (False,)
        settings = list(itertools.product((256, 512, 2048), streams))
        times = np.array([[self._try(*setting) for setting in settings] for _ in range(3)])
        self._try(*settings[np.median(times, axis=0).argmin()])

    def _try(self, floats_ahead: int, stream: bool) -> float:
        self._ahead, self._stream = max(2, floats_ahead // self.shape.dim), stream
        return self.burst(0.0, 2)

    def forward(self, batch: int) -> np.ndarray:
        rows, dim = self._batches[batch].rows, self.shape.dim
        tuning = self._ahead, self._stream, self._tasks
        _gather(self._records, rows, self._out, dim, self._bag, *tuning)
        return self._out

    def _update(self, batch: int) -> float:
        distinct, grads = self._distinct[batch], self._grads.ravel()
        return _touch(self._records, distinct, grads, self.shape.dim, self._ahead, self._tasks)

    def step(self, batch: int) -> None:
        self.forward(batch)
        self._update(batch)

    def check(self) -> None:
        """Raise unless a step really moves every line that it should."""
        records, rows = self._records.reshape(self.shape.rows, -1), self._batches[0].rows
        last_of_each_bag = records[rows[self._bag - 1 :: self._bag], : self.shape.dim]
        np.testing.assert_array_equal(self.forward(0), last_of_each_bag.ravel())
        before = records[rows, ::_LINE]
        seen = self._update(0)
        np.testing.assert_array_equal(records[rows, ::_LINE], before + 1)
        np.testing.assert_equal(seen, self._grads.ravel()[::_LINE].sum())
