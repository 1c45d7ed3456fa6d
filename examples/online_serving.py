"""A trainer publishes int8 deltas, and two worker processes follow them and recommend movies.

Takes a MovieLens ratings.csv. The folder is all that the workers know of the trainer: one keeps the
rows in its memory and applies each delta, and the other maps the files.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from _data import batches, data_file, read_movielens

import fastemb
from fastemb import Bags, Collection, Neighbors, Table, init, optim

FACTORS, EPOCHS, LINKS, L2, K = 32, 10, 5, 0.01, 20


class Replica:
    """Follows the links 0, 1, 2... of a folder. A link has a manifest only once it is whole."""

    def __init__(self, folder: Path, is_mapped: bool) -> None:
        self.folder, self.is_mapped, self.link = folder, is_mapped, 0
        self.model = fastemb.load(folder / "0", mmap=is_mapped)

    def catch_up(self) -> None:
        while ((path := self.folder / str(self.link + 1)) / "manifest.json").exists():
            if self.is_mapped:
                self.model = fastemb.load(path, mmap=True)
            else:
                fastemb.apply_delta(self.model, path)
            self.link += 1


def recommend(model: Collection, users: np.ndarray, seen: Bags) -> Neighbors:
    tastes = model.tables["users"].lookup(users, missing="zeros")
    return model.tables["movies"].top_k(tastes, K, exclude=seen)


def start_worker(folder: Path, is_mapped: bool) -> None:
    global replica
    replica = Replica(folder, is_mapped)


def answer(users: np.ndarray, seen: Bags) -> Neighbors:
    replica.catch_up()
    return recommend(replica.model, users, seen)


def make_model() -> Collection:
    adagrad, start = optim.Adagrad(0.2, initial_accumulator=0.1), init.Normal(0, 0.03)
    users, movies = (Table(FACTORS, optimizer=adagrad, initializer=start, seed=s) for s in (1, 2))
    return Collection({"users": users, "movies": movies})


def train_step(model: Collection, users: np.ndarray, movies: np.ndarray) -> None:
    """Rank each user's first movie above the second."""
    batch = {"users": users, "movies": movies}
    rows = model.lookup(batch)
    tastes, gaps = rows["users"], rows["movies"][:, 0] - rows["movies"][:, 1]
    pull = 1 / (1 + np.exp((tastes * gaps).sum(axis=1, keepdims=True)))
    slopes = {"users": -pull * gaps, "movies": np.stack([-pull * tastes, pull * tastes], axis=1)}
    model.apply_gradients(batch, {name: slopes[name] + L2 * rows[name] for name in batch})


def share_among(found: Neighbors, wanted: list[np.ndarray] | np.ndarray) -> float:
    return float(np.mean([np.isin(*pair) for pair in zip(found.keys, wanted, strict=True)]))


def main(folder: Path) -> None:
    users, movies, _ = read_movielens(data_file(__doc__))
    held, everyone, rng = np.arange(len(users)) % 5 == 4, np.unique(users), np.random.default_rng(0)
    seen = Bags.from_lists([movies[~held & (users == user)] for user in everyone])
    unseen = [movies[held & (users == user)] for user in everyone]
    stream = np.concatenate([rng.permutation(np.flatnonzero(~held)) for _ in range(EPOCHS)])
    catalog = np.unique(movies)

    model = make_model()
    fastemb.save(model, folder / "0", serving="int8")
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, start_worker, (folder, False)) as loading,
        ProcessPoolExecutor(1, spawn, start_worker, (folder, True)) as mapping,
    ):
        for link, events in enumerate(np.array_split(stream, LINKS), start=1):
            pairs = np.column_stack([movies[events], rng.choice(catalog, len(events))])
            for batch in batches(users[events], pairs):
                train_step(model, *batch)
            # Only the rows that changed since `base`, and none of the optimizer's state.
            fastemb.save(model, folder / str(link), base=folder / str(link - 1), serving="int8")

            requests = [worker.submit(answer, everyone, seen) for worker in (loading, mapping)]
            served, also_served = (request.result() for request in requests)
            exact = recommend(model, everyone, seen)
            print(
                f"delta {link}: held-out precision {share_among(served, unseen):.4f}, "
                f"shared with the trainer {share_among(served, exact.keys):.3f}, "
                f"shared by the workers {share_among(served, also_served.keys):.3f}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
