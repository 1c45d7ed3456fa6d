"""BPR beside implicit. Both sides draw alike, and skip an example whose user has both items.

Numbering the ids and building implicit's sparse matrix is not timed. All that fastemb does is.
"""

from collections.abc import Callable
from pathlib import Path

import bpr
import numba
import numpy as np
from _data import read_movielens
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix

from fastemb import Collection, combine_keys

from ..._targets import Target
from ._race import Contender, Job

_COMMUNITIES, _PAIRS_PER_USER, _MOST_HELD_OUT = 20, 8, 200_000

MOVIELENS, PLANTED = bpr.Settings(), bpr.Settings(epochs=6, learning_rate=0.1, l2=0.01)

_serial_loop = numba.njit(fastmath=True)(bpr.descend.py_func)


def movielens_pairs(path: Path) -> np.ndarray:
    return np.column_stack(read_movielens(path)[:2])


def planted_pairs(users: int) -> np.ndarray:
    """Distinct pairs over half as many Zipf items, most of them from the user's community."""
    rng, items, count = np.random.default_rng(0), users // 2, users * _PAIRS_PER_USER
    weights = 1 / np.arange(_COMMUNITIES, items + _COMMUNITIES)
    user, item = (
        rng.integers(users, size=count),
        rng.choice(items, count, p=weights / weights.sum()),
    )
    own = item - item % _COMMUNITIES + user % _COMMUNITIES
    item = np.where(rng.random(count) < 0.8, own, item)
    codes = np.sort(user * 2**32 + item)
    codes = rng.permutation(codes[np.diff(codes, prepend=-1) > 0])
    return combine_keys([0, 1], np.column_stack(np.divmod(codes, 2**32)))  # ids all over int64


def make_job(title: str, pairs: np.ndarray, settings: bpr.Settings, target: float) -> Job:
    every = max(5, len(pairs) // _MOST_HELD_OUT)
    is_held = np.arange(len(pairs)) % every == every - 1
    held_out, pairs = pairs[is_held], pairs[~is_held]
    (users, rows), (items, columns) = (np.unique(ids, return_inverse=True) for ids in pairs.T)
    matrix = csr_matrix((np.ones(len(pairs), np.float32), (rows, columns)))
    matrix.sort_indices()
    epochs, rate, l2 = settings

    def with_implicit(threads: int) -> Contender:
        def train(_: None) -> BayesianPersonalizedRanking:
            model = BayesianPersonalizedRanking(
                bpr.FACTORS, rate, l2, iterations=epochs, num_threads=threads
            )
            model.fit(matrix, show_progress=False)
            return model

        return Contender(f"implicit, {threads} thread{'s' * (threads > 1)}", train)

    def with_borrow(loop: Callable) -> Contender:
        def train(_: None) -> Collection:
            model = bpr.make_model()
            bpr.train(model, pairs, settings, loop)
            return model

        bpr.train(
            bpr.make_model(), pairs[:1_000_000], settings._replace(epochs=1), loop
        )  # compiles
        races = loop is bpr.descend
        name = f"fastemb, borrow, {'racing' if races else 'serial'} loop"
        return Contender(name, train, races=races, target=Target(target))

    def score(model: Collection | BayesianPersonalizedRanking) -> float:
        if not isinstance(model, Collection):
            theirs, model = model, bpr.make_model()
            model.tables["users"].assign(users, theirs.user_factors[:, : bpr.FACTORS])
            model.tables["items"].assign(items, theirs.item_factors)
        return bpr.held_out_auc(model, held_out)

    # Threads that fight over few rows can be slower than one, so there both sides try one too.
    is_small = len(users) < 100_000
    counts = {numba.get_num_threads(), *[1] * is_small}
    return Job(
        f"BPR on {title}: {len(users):,} users, {len(items):,} items, {len(pairs):,} pairs, "
        f"{epochs} epochs",
        peers=[with_implicit(threads) for threads in sorted(counts)],
        ours=[with_borrow(loop) for loop in (bpr.descend, *[_serial_loop] * is_small)],
        score=score,
    )
