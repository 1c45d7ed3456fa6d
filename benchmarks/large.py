"""Cases that take minutes or many gigabytes. They run only with FASTEMB_BENCH_LARGE=1."""

import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastemb import policies

from ._data import draw_rows, gradients, scramble
from ._processes import call_in_child, memory_cgroup, reset_peak, resident_bytes
from ._steps import (
    KEYS,
    LARGE,
    SMALL,
    Benchmark,
    Steps,
    key_batches,
    median_ratio,
    new_table,
    require,
    resident_batches,
)
from ._targets import tracked

_SHRINK = 50 if SMALL else 1

Figures = dict[str, float]


class _Large(Benchmark):
    """asv runs ``setup_cache`` once for a class, and hands its result to each benchmark."""

    timeout = 3600

    def setup(self, *figures: Figures) -> None:
        # asv may call this before `setup_cache` too, with no arguments, where it cannot skip.
        require(LARGE or not figures, "set FASTEMB_BENCH_LARGE=1")


def _grown_steps(rows: int) -> Steps:
    steps = Steps(new_table(16, "RowwiseAdagrad"), resident_batches("uniform", rows))
    for keys in key_batches(rows):
        steps.update(keys)
    if len(steps.table) != rows:
        raise AssertionError(f"{rows} keys made {len(steps.table)} rows")
    return steps


class HundredMillionRows(_Large):
    """Row-wise Adagrad at ``dim`` 16, grown with no hint of its size."""

    def setup_cache(self) -> Figures:
        if not LARGE:
            return {}
        large = _grown_steps(100_000_000 // _SHRINK)
        peak = resident_bytes(peak=True)
        small = _grown_steps(10_000_000 // _SHRINK)
        return {"peak": peak, "step": median_ratio(large.mean, small.mean)}

    @tracked("GB, the whole process", at_most=13)
    def track_peak_memory(self, figures: Figures) -> float:
        return figures["peak"] / 1e9

    @tracked("x 10 million rows", at_most=1.5)
    def track_uniform_step(self, figures: Figures) -> float:
        return figures["step"]


def _endless_keys(fresh: int) -> Iterator[np.ndarray]:
    """Yield batches of `fresh` new keys, filled up with repeats from the batch before."""
    start = 0
    while True:
        repeats = np.arange(KEYS - fresh) + max(start - fresh, 0)
        yield scramble(np.concatenate([np.arange(start, start + fresh), repeats]))
        start += fresh


class EndlessStream(_Large):
    """200 million distinct keys, a third of them twice, through MinCount(2) and LRU(1_000_000)."""

    def setup_cache(self) -> Figures:
        if not LARGE:
            return {}
        max_rows, fresh = 1_000_000 // _SHRINK, KEYS * 3 // 4
        steps_in_a_tenth = -(-20_000_000 // _SHRINK // fresh)
        admission = policies.MinCount(2, max_keys=policies.MinCount(2).max_keys // _SHRINK)
        options = {"admission": admission, "eviction": policies.LRU(max_rows)}
        Steps(new_table(16, **options), _endless_keys(fresh)).mean(steps_in_a_tenth)  # compiles
        steps = Steps(new_table(16, **options), _endless_keys(fresh))
        times, peaks = [], []
        for _ in range(10):
            reset_peak()
            times.append(steps.mean(steps_in_a_tenth))
            peaks.append(resident_bytes(peak=True))
        stats = steps.table.stats()
        if not stats["rows"] == max_rows == stats["admitted"] - stats["evicted"]:
            raise AssertionError(f"the stream did not keep the table full: {stats}")
        return {"time": times[-1] / times[0], "memory": peaks[-1] / peaks[0]}

    @tracked("x the first tenth", at_most=1.2)
    def track_step_in_last_tenth(self, figures: Figures) -> float:
        return figures["time"]

    @tracked("x the first tenth", at_most=1.05)
    def track_memory_in_last_tenth(self, figures: Figures) -> float:
        return figures["memory"]


def _train_wide_rows(rows: int, path: str | None, cgroup: str | None) -> tuple[int, float]:
    """Return a checksum of every trained row, and the seconds that a key of a Zipf step took."""
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    table, grads = new_table(128, path=path), gradients(8192, 128)
    everything = np.array_split(scramble(np.arange(rows)), -(-rows // len(grads)))
    for keys in everything:
        table.apply_gradients(keys, grads[: len(keys)])
    times = []
    for keys in scramble(draw_rows("zipf", rows, len(grads))):
        start = time.perf_counter()
        table.apply_gradients(keys, grads + table.lookup(keys))
        times.append(time.perf_counter() - start)
    checksum = 0
    for keys in everything:
        checksum = zlib.crc32(table.lookup(keys, missing="error"), checksum)
    return checksum, statistics.fmean(times) / len(grads)


class BeyondRam(Benchmark):
    """A file-backed table twice the size of the RAM that a cgroup allows its process."""

    timeout = 3600

    def setup(self) -> None:
        require(LARGE, "set FASTEMB_BENCH_LARGE=1")

    @tracked("ns a key, with the same bits as in memory")
    def track_step(self) -> float:
        limit = (256 if SMALL else 1024) << 20
        rows = 2 * limit // (2 * 128 * 4)  # Adagrad: a row and its accumulators
        expected, _ = call_in_child(_train_wide_rows, rows, None, None)
        with memory_cgroup(limit) as cgroup, tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "rows")
            checksum, seconds = call_in_child(_train_wide_rows, rows, path, str(cgroup))
        if checksum != expected:
            raise AssertionError("the file-backed table's rows differ from those in memory")
        return seconds * 1e9
