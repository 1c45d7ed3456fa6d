"""The hash index alone, with a known salt so that collisions can be forced."""

import numpy as np
import pytest

from fastemb._index import buckets
from fastemb._index.buckets import HashIndex
from fastemb._keys.mixing import HASHES, scatter


def found(index, keys):
    rows = np.empty_like(keys)
    absent = buckets.find(index, keys, len(keys), rows)
    assert absent == np.count_nonzero(rows < 0)
    return rows.tolist()


def crowded(count, low, high):
    """Keys whose hashes, with a salt of 0, lie in a small part of the range."""
    with np.errstate(over="ignore"):
        keys = (key for key in range(10**6) if low * HASHES <= scatter(key, 0) < high * HASHES)
        return np.fromiter(keys, np.int64, count)


@pytest.mark.parametrize("part", [(0, 1), (0, 0.02), (0.98, 1)], ids=["spread", "first", "last"])
def test_it_tracks_a_dict_while_it_grows_in_pieces(part, monkeypatch):
    monkeypatch.setattr(buckets, "_LEAST_PIECE", 1)
    monkeypatch.setattr(buckets, "_DOUBLE_BELOW", 8)
    rng, pool, model, index = np.random.default_rng(0), crowded(1500, *part), {}, HashIndex()
    index.salt, mid_growth = 0, 0
    for _ in range(300):
        chosen = rng.choice(pool, 8, replace=False).tolist()
        new = np.array([key for key in chosen if key not in model], np.int64)
        old = np.array([key for key in chosen[:2] if key in model], np.int64)
        index.reserve(len(model) + len(new), len(model))
        mid_growth += index.boundary > 0
        buckets.erase.over(len(old), 1, index, old)
        buckets.insert.over(len(new), 1, index, new, new % 1000)
        model = {k: v for k, v in model.items() if k not in old} | {
            k: k % 1000 for k in new.tolist()
        }
        assert found(index, pool) == [model.get(key, -1) for key in pool.tolist()]
        cut = int(rng.integers(1, HASHES))
        halves = np.hstack([index.entries(1, hashes) for hashes in ((0, cut), (cut, HASHES))])
        assert sorted(halves.T.tolist()) == sorted(map(list, model.items()))
    assert mid_growth > 10


def test_a_large_index_grows_by_bounded_pieces_and_stays_dense():
    index, size, batch = HashIndex(), 0, 50_000
    while size < 2_000_000:
        before = index.boundary or HASHES
        index.reserve(size + batch, size)
        if index.boundary:
            assert (before - index.boundary) / HASHES * size < 12 * batch
        keys = np.arange(size, size := size + batch)
        buckets.insert.over(batch, 1, index, keys, keys)
        assert size < 1_000_000 or index.nbytes / size < 25
    assert found(index, np.arange(size + 1)) == [*range(size), -1]
