"""Cutting and shuffling lose no row and keep each one whole."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from fastemb._clicks.examples import Examples, join, regroup, split_at
from fastemb._clicks.model import shuffling


def numbered(first, last):
    """Row n has n % 4 keys. They, their values, its label and its weight are all n."""
    numbers = np.arange(first, last)
    keys, starts = numbers.repeat(numbers % 4), np.append(0, (numbers % 4).cumsum())
    return Examples(keys, np.float32(keys), starts, np.float32(numbers), np.float32(numbers))


def blocks(edges):
    return (numbered(first, last) for first, last in pairwise(edges))


def numbers_of(parts):
    rows = join(list(parts))
    numbers = rows.labels.astype(int)
    assert (np.diff(rows.starts) == numbers % 4).all() and (rows.weights == numbers).all()
    assert rows.keys.tolist() == rows.values.tolist() == numbers.repeat(numbers % 4).tolist()
    return numbers.tolist()


@pytest.mark.parametrize(("size", "batch_size"), [(1, 1), (40, 1), (40, 7), (5, 64), (9999, 3)])
def test_groups_are_whole_batches_wherever_the_blocks_end(size, batch_size):
    groups = list(regroup(blocks([0, 1, 2, 50, 51, 64, 300]), size, batch_size))
    assert numbers_of(groups) == list(range(300))
    assert list(map(len, groups)) == list(map(len, regroup(blocks([0, 300]), size, batch_size)))
    for group in groups[:-1]:
        assert len(group) % batch_size == 0
        assert group[: len(group) - batch_size].size < size <= group.size


@pytest.mark.parametrize("rows", [1, 10, 15])
def test_split_at(rows):
    first, others = split_at(blocks([0, 10, 20]), rows)
    assert (numbers_of(first), numbers_of(others)) == (list(range(rows)), list(range(rows, 20)))


def test_a_log_of_many_windows_is_mixed_throughout(monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_KEYS", 5000)

    def shuffle(edges, seed):
        return numbers_of(shuffling.shuffled(blocks(edges), np.random.default_rng(seed)))

    order = shuffle([0, 20_000], 0)
    assert sorted(order) == list(range(20_000))
    assert np.abs(np.reshape(order, (20, -1)).mean(axis=1) - 10_000).max() < 1000
    assert order == shuffle([0, 7, 9000, 20_000], 0) != shuffle([0, 20_000], 1)


def test_shuffling_holds_a_small_part_of_the_log(monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_KEYS", 50_000)
    monkeypatch.setattr(shuffling, "_PIECES", 16)
    tracemalloc.start()
    log = blocks(range(0, 600_001, 5000))
    size = sum(part.size for part in shuffling.shuffled(log, np.random.default_rng(0)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == 1_500_000 and peak < 4 * size  # the log takes 14 bytes for each
