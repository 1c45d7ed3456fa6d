"""Saving, loading and serving checkpoints, beside plain file I/O on as many bytes.

Files go to the system's temporary folder; set TMPDIR to measure another disk.
"""

import contextlib
import ctypes
import itertools
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import fastemb

from ._data import DISTRIBUTIONS, draw_rows, gradients, scramble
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
    sweep,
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


class SaveBesideTraining(Benchmark):
    """One thread saves an Adagrad table of dim 16 in full while another looks up and trains."""

    params = (sweep(*DISTRIBUTIONS),)
    param_names = ("keys",)

    def setup(self, keys: str) -> None:
        rows, batch = (ROWS, KEYS) if SMALL else (10_000_000, 65_536)
        self.folder = Path(tempfile.mkdtemp(prefix="fastemb-"))
        self.table = filled_table(_DIM, rows=rows)
        # Many batches, so that rows go on changing for the first time throughout the save.
        drawn = np.concatenate([draw_rows(keys, rows, batch, seed) for seed in range(16)])
        self.batches, self.grads = itertools.cycle(scramble(drawn)), gradients(batch, _DIM)
        self.beside_a_save()

    def teardown(self, keys: str) -> None:
        shutil.rmtree(self.folder)

    def _train_during(self, work: Callable[[], object]) -> tuple[float, list[float]]:
        """Return the seconds that `work` took in a thread, and those of each call meanwhile."""
        thread, calls, start = threading.Thread(target=work), [], time.perf_counter()
        thread.start()
        while not calls or thread.is_alive():
            ids = next(self.batches)
            calls.append(_seconds(partial(self.table.lookup, ids)))
            calls.append(_seconds(partial(self.table.apply_gradients, ids, self.grads)))
        return time.perf_counter() - start, calls

    def beside_a_save(self) -> tuple[float, float]:
        """Return the longest call over the save's time, and the steps' rate over the usual."""
        seconds, calls = self._train_during(lambda: fastemb.save(self.table, self.folder / "full"))
        shutil.rmtree(self.folder / "full")
        usual_seconds, usual_calls = self._train_during(partial(time.sleep, min(seconds, 1)))
        return max(calls) / seconds, len(calls) / seconds / (len(usual_calls) / usual_seconds)

    @tracked("% of the save's time", at_most=5)
    def track_longest_call(self, keys: str) -> float:
        return 100 * statistics.median(self.beside_a_save()[0] for _ in range(_ROUNDS))

    @tracked("% of the steps that would be done with no save", at_most=60)
    def track_steps_lost(self, keys: str) -> float:
        return 100 - 100 * statistics.median(self.beside_a_save()[1] for _ in range(_ROUNDS))


class _Chain:
    """A table of dim 16 whose deltas each add 500 rows, change 500 and remove 100."""

    def __init__(self, folder: Path, rows: int) -> None:
        self._folder, self._rows, self._links = folder, rows, 0
        self._table, self._rng = filled_table(_DIM, "SGD", rows=rows), np.random.default_rng(0)
        fastemb.save(self._table, folder / "0")

    def __call__(self) -> float:
        """Save the next delta, and return the seconds that it took."""
        old = self._rng.integers(self._rows, size=600)
        keys = scramble(np.r_[old[:500], np.arange(self._rows, self._rows + 500)])
        self._table.apply_gradients(keys, gradients(len(keys), _DIM))
        self._table.remove(scramble(old[500:]))
        self._rows, self._links = self._rows + 500, self._links + 1
        base, path = (self._folder / str(link) for link in (self._links - 1, self._links))
        return _seconds(lambda: fastemb.save(self._table, path, base=base))

    def grown_to(self, links: int) -> "_Chain":
        while self._links < links:
            self()
        return self


class DeltaCost(Benchmark):
    """The time of a delta of 1,000 rows on the latest link of its chain."""

    def setup(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="fastemb-"))

    def teardown(self) -> None:
        shutil.rmtree(self.folder)

    @tracked("x as long on 20 million rows as on 2 million", at_most=3)
    def track_large_base(self) -> float:
        return median_ratio(_Chain(self.folder / "a", 10 * ROWS), _Chain(self.folder / "b", ROWS))

    @tracked("x as long at link 1,000 as at link 10", at_most=3)
    def track_long_chain(self) -> float:
        long, short = (_Chain(self.folder / name, ROWS // 2) for name in "ab")
        return median_ratio(long.grown_to(20 if SMALL else 1000), short.grown_to(4))
