"""Matrix factorization in plain NumPy. Takes a MovieLens ratings.csv."""

import numpy as np
from _data import batches, data_file, read_movielens

from fastemb import Collection, Table, init, optim

FACTORS, EPOCHS, L2 = 16, 10, 0.1


def make_model(seed: int) -> Collection:
    adagrad = optim.Adagrad(0.1, initial_accumulator=1.0)
    tables = {}
    for number, side in enumerate(["user", "movie"]):
        start = init.Normal(0, 0.03)
        tables[side] = Table(FACTORS, optimizer=adagrad, initializer=start, seed=2 * seed + number)
        tables[f"{side}_bias"] = Table(1, optimizer=adagrad, initializer=init.Constant(0))
    return Collection(tables)


def features(users: np.ndarray, movies: np.ndarray) -> dict[str, np.ndarray]:
    return {"user": users, "user_bias": users, "movie": movies, "movie_bias": movies}


def predict(rows: dict[str, np.ndarray]) -> np.ndarray:
    """Return each rating's distance from the mean."""
    biases = rows["user_bias"] + rows["movie_bias"]
    return biases[:, 0] + (rows["user"] * rows["movie"]).sum(axis=1)


def train_step(model: Collection, batch: dict[str, np.ndarray], targets: np.ndarray) -> None:
    rows = model.lookup(batch)
    error = (predict(rows) - targets)[:, None]
    slopes = {"user": rows["movie"], "movie": rows["user"], "user_bias": 1, "movie_bias": 1}
    model.apply_gradients(batch, {name: error * slopes[name] + L2 * rows[name] for name in rows})


def held_out_rmse(users: np.ndarray, movies: np.ndarray, ratings: np.ndarray, seed: int) -> float:
    held = np.arange(len(ratings)) % 5 == 4
    targets = ratings - ratings[~held].mean()
    model = make_model(seed)
    for _ in range(EPOCHS):
        for *ids, target in batches(users[~held], movies[~held], targets[~held]):
            train_step(model, features(*ids), target)
    # A user or movie that training never met should add nothing, rather than its random start.
    batch = features(users[held], movies[held])
    rows = {name: model.tables[name].lookup(ids, missing="zeros") for name, ids in batch.items()}
    return float(np.sqrt(np.mean((predict(rows) - targets[held]) ** 2)))


if __name__ == "__main__":
    print(f"held-out RMSE {held_out_rmse(*read_movielens(data_file(__doc__)), seed=0):.4f}")
