"""Saving, loading and serving checkpoints, beside plain file I/O on as many bytes.

Files go to the system's temporary folder; set TMPDIR to measure another disk.
"""

import contextlib
import ctypes
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import fastemb

from ._data import gradients, scramble
from ._processes import require_memory_readings, reset_peak, resident_bytes
from ._steps import (
    KEYS,
    ROUNDS,
    ROWS,
    SMALL,
    Benchmark,
    filled_table,
    median_ratio,
    require,
    resident_batches,
)
from ._targets import tracked

_DIM = 16
_BLOCK = 8 << 20
_ROUNDS = min(ROUNDS, 5)
_MB = 1e6


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = work()  # noqa: F841 (so that freeing it is not timed)
    return time.perf_counter() - start


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _write_plainly(path: Path, size: int, block: memoryview) -> None:
    with path.open("xb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def _read_plainly(folder: Path) -> list[np.ndarray]:
    """Read the files into new arrays. NumPy asks for huge pages, as a table does."""
    return [np.fromfile(file, np.uint8) for file in folder.iterdir()]


def _drop_from_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _start_measuring_memory() -> int:
    require_memory_readings()
    with contextlib.suppress(AttributeError):  # freed memory must not count as in use
        ctypes.CDLL(None).malloc_trim(0)
    reset_peak()
    return resident_bytes()


class Checkpoints(Benchmark):
    """An Adagrad table of dim 16, whose random keys arrived in no order."""

    params = ([ROWS] if SMALL else [1_000_000, 10_000_000],)
    param_names = ("rows",)

    def setup(self, rows: int) -> None:
        require(hasattr(fastemb, "save"), "this version has no checkpoints")
        self.folder = Path(tempfile.mkdtemp(prefix="fastemb-"))
        self.full, self.other = self.folder / "full", self.folder / "other"
        fastemb.save(filled_table(_DIM, rows=KEYS), self.full)
        fastemb.load(self.full)  # loads the kernels
        self.table = filled_table(_DIM, rows=rows)
        fastemb.save(self.table, self.full)

    def teardown(self, rows: int) -> None:
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def _time_save(self, base: Path | None = None) -> float:
        seconds = _seconds(lambda: fastemb.save(self.table, self.other, base=base))
        shutil.rmtree(self.other)
        return seconds

    def _change_one_percent(self, rows: int) -> None:
        keys = scramble(np.arange(0, rows, 100))
        self.table.apply_gradients(keys, gradients(len(keys), _DIM))

    def _load_ratio(self, prepare: Callable[[Path], object]) -> float:
        def timer(read: Callable[[Path], object]) -> Callable[[], float]:
            return lambda: (prepare(self.full), _seconds(lambda: read(self.full)))[1]

        del self.table
        return median_ratio(timer(fastemb.load), timer(_read_plainly), _ROUNDS)

    @tracked("x a plain write and fsync", at_most=1.5)
    def track_save(self, rows: int) -> float:
        size, block = _size(self.full), memoryview(np.random.default_rng(0).bytes(_BLOCK))

        def plain() -> float:
            seconds = _seconds(lambda: _write_plainly(self.other, size, block))
            self.other.unlink()
            return seconds

        return median_ratio(self._time_save, plain, _ROUNDS)

    @tracked("x a plain read, from the page cache", at_most=3)
    def track_load(self, rows: int) -> float:
        return self._load_ratio(lambda folder: None)

    @tracked("x a plain read, from the disk", at_most=3)
    def track_cold_load(self, rows: int) -> float:
        require(hasattr(os, "posix_fadvise"), "the page cache cannot be dropped here")
        return self._load_ratio(_drop_from_cache)

    @tracked("MB beyond the table", at_most=128)
    def track_save_memory(self, rows: int) -> float:
        self._change_one_percent(rows)
        before = _start_measuring_memory()
        self._time_save()
        self._time_save(self.full)
        return (resident_bytes(peak=True) - before) / _MB

    @tracked("MB beyond the table", at_most=128)
    def track_load_memory(self, rows: int) -> float:
        del self.table
        _start_measuring_memory()
        self.table = fastemb.load(self.full)
        peak = resident_bytes(peak=True)
        return (peak - _start_measuring_memory()) / _MB

    @tracked("% of a full checkpoint, with 1% of rows changed", at_most=2)
    def track_delta_size(self, rows: int) -> float:
        self._change_one_percent(rows)
        fastemb.save(self.table, self.other, base=self.full)
        return 100 * _size(self.other) / _size(self.full)

    @tracked("x a full save, with 1% of rows changed")
    def track_delta_save(self, rows: int) -> float:
        self._change_one_percent(rows)
        return median_ratio(lambda: self._time_save(self.full), self._time_save, _ROUNDS)

    @tracked("ms")
    def track_mapped_open(self, rows: int) -> float:
        return 1e3 * min(_seconds(lambda: fastemb.load(self.full, mmap=True)) for _ in range(5))

    @tracked("x a lookup in memory, on uniform keys")
    def track_mapped_lookup(self, rows: int) -> float:
        batches = resident_batches("uniform", rows)

        def timer(table: "fastemb.Table") -> Callable[[], float]:
            return lambda: sum(_seconds(partial(table.lookup, keys)) for keys in batches)

        return median_ratio(timer(fastemb.load(self.full, mmap=True)), timer(self.table))
