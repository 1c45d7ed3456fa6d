"""How a step uses more threads."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numba

from fastemb._kernels import loops
from fastemb._kernels.launch import Kernel
from fastemb._kernels.loops import run_task

from ._data import BATCHES, DISTRIBUTIONS
from ._processes import call_in_child
from ._steps import Benchmark, Steps, median_ratio, require, resident_steps, sweep, threads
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

    @tracked("% of a step", at_most=3)
    def track_longest_phase(self, keys: str, dim: int, bag: int) -> float:
        """The longest stretch that no second thread could share, in a step planned for 32.

        It is the longest task of any kernel, or all the time spent outside kernels.
        """
        return 100 * call_in_child(_serial_share, keys, dim, bag, NUMBA_NUM_THREADS="32")


def _last_task(
    relay: int, body: int, arguments: int, tasks: int, threads: int, flush: bool
) -> None:
    if tasks:
        run_task(relay, body, arguments, tasks - 1, 0)


class _TaskTimer:
    """Makes every kernel run its tasks one by one, which takes the private launcher."""

    def __init__(self) -> None:
        loops.serial = _last_task
        self._tasks: list[float] = []
        self._launches: list[float] = []
        compile_kernel = Kernel._build

        def build(kernel: Kernel, parallel: bool, arguments: tuple) -> Callable[..., None]:
            kernel._builds[:] = [self._one_by_one(compile_kernel(kernel, False, arguments))] * 2
            return kernel._builds[parallel]

        Kernel._build = build

    def _one_by_one(self, run_last: Callable[..., None]) -> Callable[..., None]:
        def timed(*arguments: Any) -> float:
            start = time.perf_counter()
            run_last(*arguments)
            return time.perf_counter() - start

        def launch(tasks: int, *arguments: Any) -> None:
            start = time.perf_counter()
            first_call, idle_call = timed(0, *arguments), timed(0, *arguments)
            self._tasks += [timed(task + 1, *arguments) - idle_call for task in range(tasks)]
            # A real launch pays for one call, outside the kernel.
            self._launches.append(time.perf_counter() - start - first_call)

        return launch

    def longest_share(self, steps: Steps) -> float:
        self._tasks, self._launches = [], []
        outside_kernels = steps() - sum(self._launches)
        phases = [outside_kernels, *self._tasks]
        return max(phases) / sum(phases)


def _serial_share(keys: str, dim: int, bag: int) -> float:
    timer = _TaskTimer()
    steps = resident_steps(dim, keys, bag)
    steps.mean(2)
    return statistics.median(timer.longest_share(steps) for _ in range(2 * BATCHES))
