"""The longest step of a table that grows or evicts, over the usual one."""

import gc
import statistics
import time

import numpy as np

from fastemb import policies

from ._data import gradients, scramble
from ._steps import SMALL, Benchmark, new_table
from ._targets import tracked

_DIM = 16
_KEYS = 2048 if SMALL else 65_536
_GROWN_ROWS = 20 * _KEYS if SMALL else 20_000_000


def _step_times(steps: int, **options: object) -> list[float]:
    """Time steps of keys that are all new."""
    table, grads, times = new_table(_DIM, **options), gradients(_KEYS, _DIM), []
    for step in range(steps):
        keys = scramble(np.arange(step * _KEYS, (step + 1) * _KEYS))
        start = time.perf_counter()
        table.lookup(keys)
        table.apply_gradients(keys, grads)
        times.append(time.perf_counter() - start)
    return times


def _worst_over_median(first: int, steps: int, **options: object) -> float:
    """A step's time is its least in three runs: a table's pauses recur, the machine's do not."""
    _step_times(4, **{name: type(policy)(_KEYS) for name, policy in options.items()})  # compiles
    gc.collect()
    runs = [_step_times(steps, **options)[first:] for _ in range(1 if SMALL else 3)]
    times = np.min(runs, axis=0)
    return float(times.max() / statistics.median(times))


class WorstStep(Benchmark):
    @tracked("x the median step", at_most=5)
    def track_growing(self) -> float:
        return _worst_over_median(0, _GROWN_ROWS // _KEYS)

    @tracked("x the median step", at_most=5)
    def track_evicting(self) -> float:
        """From the step that fills the table, until each row has been replaced."""
        rows = _GROWN_ROWS // 2
        return _worst_over_median(rows // _KEYS, _GROWN_ROWS // _KEYS, eviction=policies.LRU(rows))
