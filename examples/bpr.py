"""Bayesian personalized ranking, in a Numba loop. Takes a MovieLens ratings.csv.

Users and items go by their own ids, so new ones can be trained on at any time.
The threads race for rows, so two runs differ a little; without `parallel=True` they repeat.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from _data import data_file, read_movielens
from numba import njit, prange

from fastemb import Collection, Table, combine_keys, init

FACTORS = 64


class Settings(NamedTuple):
    epochs: int = 30
    learning_rate: float = 0.05
    l2: float = 0.03


def make_model() -> Collection:
    start = init.Uniform(-0.5 / FACTORS, 0.5 / FACTORS)
    users = Table(FACTORS, initializer=start, seed=1)
    items = Table(FACTORS + 1, initializer=start, seed=2)  # the last column is the item's bias
    return Collection({"users": users, "items": items})


@njit(parallel=True, cache=True)
def draw_examples(pairs: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return users, an item of theirs beside one of anybody's, and the key of that second pair."""
    users, items = np.empty(count, np.int64), np.empty((count, 2), np.int64)
    crosses = np.empty(count, np.int64)
    for example in prange(count):
        bits = combine_keys(seed, example)  # a hash is random on any thread
        own, other = (
            (bits & 0xFFFFFFFF) * len(pairs) >> 32,
            (bits >> 32 & 0xFFFFFFFF) * len(pairs) >> 32,
        )
        users[example], items[example, 0] = pairs[own, 0], pairs[own, 1]
        items[example, 1] = pairs[other, 1]
    for example in prange(count):
        crosses[example] = combine_keys(users[example], items[example, 1])
    return users, items, crosses


@njit(parallel=True, fastmath=True, cache=True)
def descend(
    users: np.ndarray,
    user_rows: np.ndarray,
    items: np.ndarray,
    item_rows: np.ndarray,
    skipped: np.ndarray,
    rate: np.float32,
    l2: np.float32,
) -> None:
    """Take a step for each example, which ranks its user's first item above the second."""
    for example in prange(len(users)):
        if skipped[example]:
            continue
        user = user_rows[users[example]]
        liked, other = item_rows[items[example, 0]], item_rows[items[example, 1]]
        margin = liked[FACTORS] - other[FACTORS]
        for j in range(FACTORS):
            margin += user[j] * (liked[j] - other[j])
        pull = np.float32(1) / (np.float32(1) + np.exp(margin))
        for j in range(FACTORS):
            u, a, b = user[j], liked[j], other[j]
            user[j] = u + rate * (pull * (a - b) - l2 * u)
            liked[j] = a + rate * (pull * u - l2 * a)
            other[j] = b - rate * (pull * u + l2 * b)
        liked[FACTORS] += rate * (pull - l2 * liked[FACTORS])
        other[FACTORS] -= rate * (pull + l2 * other[FACTORS])


def train(
    model: Collection, pairs: np.ndarray, settings: Settings, loop: Callable = descend
) -> None:
    """Train on `pairs` of a user and an item."""
    known = Table(1)  # used as a set
    known.assign(combine_keys(pairs[:, 0], pairs[:, 1]), np.zeros((len(pairs), 1), np.float32))
    examples = settings.epochs * len(pairs)
    rate, l2 = np.float32(settings.learning_rate), np.float32(settings.l2)
    size = max(len(pairs) // 4, 200_000)  # of a block: enough for its users and items to repeat

    def train_block(start: int) -> None:  # a function, so that the next block reuses its memory
        users, items, crosses = draw_examples(pairs, min(size, examples - start), start)
        has_both = known.contains(crosses)
        with model.borrow({"users": users, "items": items}) as blocks:
            users, items = blocks["users"], blocks["items"]
            loop(users.index, users.values, items.index, items.values, has_both, rate, l2)

    for start in range(0, examples, size):
        train_block(start)


def held_out_auc(model: Collection, pairs: np.ndarray) -> float:
    """Return how often a user's item outranks another pair's. Popularity alone gives 0.5."""
    items = np.column_stack([pairs[:, 1], np.random.default_rng(0).permutation(pairs[:, 1])])
    rows = model.lookup({"users": pairs[:, 0], "items": items})
    gaps = rows["items"][:, 0] - rows["items"][:, 1]
    margins = (rows["users"] * gaps[:, :FACTORS]).sum(axis=1) + gaps[:, FACTORS]
    return float(np.mean(np.sign(margins) + 1) / 2)


if __name__ == "__main__":
    pairs = np.column_stack(read_movielens(data_file(__doc__))[:2])
    held = np.arange(len(pairs)) % 5 == 4
    model = make_model()
    train(model, pairs[~held], Settings())
    print(f"held-out AUC {held_out_auc(model, pairs[held]):.4f}")
