"""What policies, half precision and file-backed rows cost."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastemb import policies

from ._data import DISTRIBUTIONS, scramble
from ._steps import (
    KEYS,
    ROWS,
    Benchmark,
    Steps,
    filled_table,
    median_ratio,
    resident_batches,
    resident_steps,
    sweep,
)
from ._targets import tracked

_TTL_STEPS = 32
_POLICIES = {
    "MinCount and LRU": {"admission": policies.MinCount(2), "eviction": policies.LRU(ROWS)},
    "MinCount": {"admission": policies.MinCount(2)},
    "LRU": {"eviction": policies.LRU(ROWS)},
    "LFU": {"eviction": policies.LFU(ROWS)},
    "TTL": {"eviction": policies.TTL(_TTL_STEPS)},
}


def _churn() -> Iterator[np.ndarray]:
    """Yield Zipf batches in which every 16th key was never seen before."""
    for step, resident in enumerate(itertools.cycle(resident_batches("zipf"))):
        keys = resident.copy()
        keys[::16] = scramble(ROWS + step * KEYS + np.arange(KEYS // 16))
        yield keys


class Policies(Benchmark):
    params = (sweep(*_POLICIES), sweep("churn", *DISTRIBUTIONS))
    param_names = ("policy", "keys")

    @tracked("x no policy", at_most=1.5)
    def track_step(self, policy: str, keys: str) -> float:
        """A full table at ``dim`` 16. Totals are compared, so that occasional sweeps count."""
        sides = [
            Steps(
                filled_table(16, **options), _churn() if keys == "churn" else resident_batches(keys)
            )
            for options in (_POLICIES[policy], {})
        ]
        for steps in sides:
            steps.mean(_TTL_STEPS + 8)  # until rows expire as fast as they come
        with_policy, without = np.sum(
            [[steps.mean() for steps in sides] for _ in range(24)], axis=0
        )
        return float(with_policy / without)


class HalfPrecision(Benchmark):
    params = (sweep(*DISTRIBUTIONS), sweep(1, 16))
    param_names = ("keys", "bag")

    def _over_float32(self, dtype: str, keys: str, bag: int) -> float:
        half, full = (resident_steps(128, keys, bag, dtype=name) for name in (dtype, "float32"))
        return median_ratio(half.mean, full.mean)

    @tracked("x float32 at dim 128", at_most=1)
    def track_bfloat16_step(self, keys: str, bag: int) -> float:
        return self._over_float32("bfloat16", keys, bag)

    @tracked("x float32 at dim 128")
    def track_float16_step(self, keys: str, bag: int) -> float:
        return self._over_float32("float16", keys, bag)


class HalfRows(Benchmark):
    @tracked("x float32", at_most=0.5)
    def track_bfloat16_row_bytes(self) -> float:
        half, full = (filled_table(128, dtype=name).stats() for name in ("bfloat16", "float32"))
        return half["row_bytes"] / full["row_bytes"]


class FileBacked(Benchmark):
    params = (sweep(16, 128), sweep(*DISTRIBUTIONS))
    param_names = ("dim", "keys")

    @tracked("x memory", at_most=2)
    def track_step_in_page_cache(self, dim: int, keys: str) -> float:
        in_memory = resident_steps(dim, keys)
        with tempfile.TemporaryDirectory() as folder:
            in_file = resident_steps(dim, keys, path=Path(folder, "rows"))
            return median_ratio(in_file.mean, in_memory.mean)
