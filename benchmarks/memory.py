"""What a table really occupies, by the operating system's count."""

from typing import NamedTuple

import numpy as np

from ._data import gradients
from ._processes import require_memory_readings, reset_peak, resident_bytes
from ._steps import KEYS, ROWS, SMALL, Benchmark, key_batches, new_table, sweep
from ._targets import tracked

_DIM = 16
_FIRST_ROWS = 1_000_000
_LAST_ROWS = 1_100_000 if SMALL else 4_500_000  # several growths, so every load factor is seen


class _Reading(NamedTuple):
    rows: int
    resident: int
    peak: int
    nbytes: int


def _fill(optimizer: str, rows: int) -> None:
    table, grads = new_table(_DIM, optimizer), gradients(KEYS, _DIM)
    for keys in key_batches(rows):
        table.apply_gradients(keys, grads[: len(keys)])


class Footprint(Benchmark):
    """Each value is the worst seen after any step while a table grows on from a million rows.

    It includes the step's working memory, which follows the number of `keys` in a batch.
    """

    params = (sweep("Adagrad", "RowwiseAdagrad", "SGD", "Adam"), sweep(4096, 131_072))
    param_names = ("optimizer", "keys")

    def setup(self, optimizer: str, keys: int) -> None:
        require_memory_readings()
        _fill(optimizer, 2 * KEYS)  # loads the kernels
        every = np.concatenate(list(key_batches(_LAST_ROWS)))
        batches, grads = np.split(every, range(keys, len(every), keys)), gradients(keys, _DIM)
        reset_peak()
        before = resident_bytes()
        table, self.readings = new_table(_DIM, optimizer), []
        for batch in batches:
            table.apply_gradients(batch, grads[: len(batch)])
            if len(table) >= _FIRST_ROWS:
                resident, peak = resident_bytes() - before, resident_bytes(peak=True) - before
                self.readings.append(_Reading(len(table), resident, peak, table.nbytes))
        slots = table.optimizer.slots()
        self.record_bytes = 4 * (_DIM + sum(slot.width or _DIM for slot in slots))

    @tracked("bytes a row beyond rows and slots", at_most=28)
    def track_overhead(self, optimizer: str, keys: int) -> float:
        return max(seen.resident / seen.rows for seen in self.readings) - self.record_bytes

    @tracked("x the final size", at_most=1.25)
    def track_growth_peak(self, optimizer: str, keys: int) -> float:
        return max(seen.peak / seen.resident for seen in self.readings)

    @tracked("% off resident memory", at_most=10)
    def track_nbytes_error(self, optimizer: str, keys: int) -> float:
        return 100 * max(abs(seen.nbytes / seen.resident - 1) for seen in self.readings)


class Peak(Benchmark):
    def setup(self) -> None:
        _fill("Adagrad", 2 * KEYS)

    def peakmem_reference(self) -> None:
        """The interpreter and the loaded kernels, which the other figure includes."""

    def peakmem_grown_table(self) -> None:
        _fill("Adagrad", ROWS)
