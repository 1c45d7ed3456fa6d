"""The eviction order alone, against a sort."""

import numpy as np
import pytest

from fastemb._index import eviction
from fastemb._records.schema import COUNT, FREE, KEY, LAST_STEP, USAGE_FIELDS


@pytest.mark.parametrize("rows", [1, 9, 700, 40_000])
def test_the_lowest_rows_are_those_of_a_sort_after_any_changes(rows):
    rng, order = np.random.default_rng(rows), eviction.Order.by(LAST_STEP)
    order.reserve(rows + eviction.FAN_OUT)
    usage = np.zeros((rows, USAGE_FIELDS), np.int64)
    usage[:, KEY] = rng.permutation([2**63 - 1, -(2**63), *range(rows)][:rows])
    changed = np.arange(rows)
    for _ in range(30):
        usage[changed, LAST_STEP] = rng.choice([0, 1, 2, 3, 50, 2**63 - 1], len(changed))
        usage[changed, COUNT] = np.where(rng.random(len(changed)) < 0.3, FREE, 0)
        eviction.refile(order, usage, rows, changed, len(changed))

        wanted, highest = int(rng.integers(1, rows + 3)) // 3 + 1, int(rng.choice([1, 2**63 - 1]))
        scratch = np.empty(eviction.scratch_words(wanted), np.int64)
        count = eviction.lowest(order, usage, rows, wanted, highest, scratch)
        ranked = np.lexsort((usage[:, KEY], usage[:, LAST_STEP]))
        ranked = ranked[(usage[ranked, COUNT] != FREE) & (usage[ranked, LAST_STEP] <= highest)]
        assert sorted(scratch[2 : 3 * count : 3]) == sorted(ranked[:wanted])
        changed = np.union1d(ranked[: wanted // 2], rng.integers(0, rows, 1 + rows // 10))
