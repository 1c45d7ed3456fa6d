import tracemalloc

import numpy as np
import pytest

from fastemb._clicks.model.curve import Curve
from fastemb._clicks.model.metrics import Metrics


def test_auc_weighs_pairs_and_counts_ties_as_half():
    rng = np.random.default_rng(0)
    scores = np.float32(rng.choice([-2, -0.5, -0.0, 0.0, 1, 3], 200))
    clicks, weights = rng.random(200) < 0.3, np.float32(rng.random(200))
    metrics = Metrics(squared=False)
    for part in (slice(0, 7), slice(7, 200)):
        metrics.add(scores[part], np.float32(clicks[part]), weights[part])
    wins = (np.sign(scores[clicks, None] - scores[~clicks]) + 1) / 2
    pairs = weights[clicks, None] * weights[~clicks]
    assert metrics.auc == pytest.approx(np.average(wins, weights=pairs))


def test_auc_of_many_rows_is_close_and_keeps_less_than_they_take():
    rng = np.random.default_rng(0)
    scores = np.float32(rng.normal(-1, 1, 2_000_000))
    clicks = np.float32(rng.logistic(size=len(scores)) < scores)
    tracemalloc.start()
    metrics = Metrics(squared=False)
    for part, labels in zip(np.split(scores, 100), np.split(clicks, 100), strict=True):
        metrics.add(part, labels, np.ones_like(part))
    auc, (kept, _) = metrics.auc, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    others, hits = np.sort(scores[clicks == 0]), np.sort(scores[clicks == 1])
    twice_wins = (others.searchsorted(hits) + others.searchsorted(hits, "right")).sum()
    assert auc == pytest.approx(twice_wins / (2 * len(hits) * len(others)), abs=1e-6)
    assert kept < scores.nbytes / 2


def test_the_curve_keeps_the_means_of_equal_spans():
    curve, losses = Curve(squared=False), np.arange(1000.0)
    for part in np.split(losses, [3, 400]):
        curve.add_rows(part, np.ones(len(part), np.float32))
    rows, means = curve.training()
    assert rows.tolist() == [*range(16, 1000, 16), 1000]
    assert means.tolist() == [part.mean() for part in np.split(losses, rows[:-1])]
