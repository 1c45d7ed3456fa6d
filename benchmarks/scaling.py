"""How a step uses more threads."""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numba

from ._data import BATCHES, DISTRIBUTIONS
from ._steps import (
    ROWS,
    SMALL,
    Benchmark,
    Steps,
    filled_table,
    median_ratio,
    require,
    resident_batches,
    resident_steps,
    sweep,
    threads,
)
from ._targets import tracked


class Threads(Benchmark):
    params = (sweep(*DISTRIBUTIONS, "one key"), sweep(16, 64, 128), sweep(1, 16))
    param_names = ("keys", "dim", "bag")

    def setup(self, keys: str, dim: int, bag: int) -> None:
        require(numba.config.NUMBA_NUM_THREADS >= 2, "needs two cores")

    @tracked("x one thread", at_most=round(1 / 1.7, 3))
    def track_two_threads(self, keys: str, dim: int, bag: int) -> float:
        """The time on two threads over the time on one; the target is a speed-up of 1.7."""
        steps = resident_steps(dim, keys, bag)
        return median_ratio(threads(2)(steps.mean), threads(1)(steps.mean))


class SerialShare(Benchmark):
    params = (sweep(*DISTRIBUTIONS, "one key"), sweep(16, 128), sweep(1, 16))
    param_names = ("keys", "dim", "bag")

    def setup(self, keys: str, dim: int, bag: int) -> None:
        require(numba.config.NUMBA_NUM_THREADS >= 2, "needs two cores")
        require(importlib.util.find_spec("fastemb._jit"), "this commit does not time its phases")

    @tracked("% of a step", at_most=3)
    def track_outside_shared_phases(self, keys: str, dim: int, bag: int) -> float:
        """The part of a step's time on one thread that more threads could not shorten."""
        from fastemb._jit.crew import pool

        steps = resident_steps(dim, keys, bag)
        alone, shares = threads(1)(steps.mean)(2 * BATCHES), []
        for _ in range(2 * BATCHES):
            pool.shared = pool.resting_until = 0
            shares.append((steps() - pool.shared / 1e9) / alone)
        return 100 * statistics.median(shares)


@contextlib.contextmanager
def _spinning(count: int) -> Iterator[None]:
    """Keep other processes busy. They stop by themselves if this one is killed."""
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10000))"
    others = [subprocess.Popen([sys.executable, "-S", "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


class BusyMachine(Benchmark):
    """Other processes hold cores, as a DataLoader's workers or a neighbour would."""

    params = (sweep(1, 2, 4), sweep(2048, 8192, 32_768, 131_072))
    param_names = ("others", "keys")

    def setup(self, others: int, keys: int) -> None:
        require(numba.config.NUMBA_NUM_THREADS >= 2, "needs two cores")

    @tracked("x one thread", at_most=1.2)
    def track_default_threads(self, others: int, keys: int) -> float:
        """Mean times, since the harm comes in rare, long waits."""
        rows = ROWS // 4
        steps = Steps(filled_table(64, rows=rows), resident_batches("zipf", rows)[:, :keys].copy())

        def mean() -> float:
            start, count = time.perf_counter(), 0
            while time.perf_counter() < start + (0.02 if SMALL else 0.3):
                steps()
                count += 1
            return (time.perf_counter() - start) / count

        mean()
        with _spinning(others):
            times = [(mean(), threads(1)(mean)()) for _ in range(1 if SMALL else 6)]
        default, alone = map(statistics.harmonic_mean, zip(*times, strict=True))
        return default / alone
