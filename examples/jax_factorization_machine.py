"""A factorization machine that trains a whole epoch in one `lax.scan`. Takes a Criteo log."""

import jax
import jax.numpy as jnp
import numpy as np
from _data import data_file, print_scores, read_criteo

from fastemb import Collection, Table, init, optim
from fastemb.jax import split_keys, wrap

Arrays = dict[str, jax.Array]
RATE, BATCH_SIZE = 0.05, 256

adagrad = optim.Adagrad(RATE, initial_accumulator=1.0)
tables = {
    "weights": Table(1, optimizer=adagrad, initializer=init.Constant(0)),
    "factors": Table(8, optimizer=adagrad, initializer=init.Normal(0, 0.01)),
}
model = wrap(Collection(tables))


def predict(bias: jax.Array, rows: Arrays) -> jax.Array:
    factors = rows["factors"]  # (batch, column, factor)
    pairs = (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)).sum(axis=1) / 2
    return bias + rows["weights"].sum(axis=(1, 2)) + pairs


def loss(bias: jax.Array, rows: Arrays, labels: jax.Array) -> jax.Array:
    logits = predict(bias, rows)
    return (jnp.logaddexp(0, logits) - labels * logits).sum()


@jax.jit
def step(dense: Arrays, samples: tuple[jax.Array, jax.Array]) -> tuple[Arrays, None]:
    """Step the tables, and return the new dense state."""
    keys, labels = samples
    batch = {"weights": keys, "factors": keys}
    bias_grad, row_grads = jax.grad(loss, (0, 1))(dense["bias"], model.lookup(batch), labels)
    model.apply_gradients(batch, row_grads)
    squares = dense["squares"] + bias_grad**2
    return {"bias": dense["bias"] - RATE * bias_grad / jnp.sqrt(squares), "squares": squares}, None


@jax.jit
def score(bias: jax.Array, keys: jax.Array) -> jax.Array:
    rows = {name: wrap(table).lookup(keys, missing="zeros") for name, table in tables.items()}
    return predict(bias, rows)


def main() -> None:
    train, held = read_criteo(data_file(__doc__))
    columns = split_keys(train.keys), train.labels  # JAX would cut int64 keys to 32 bits
    whole = len(train.labels) // BATCH_SIZE * BATCH_SIZE
    batches = tuple(c[:whole].reshape(-1, BATCH_SIZE, *c.shape[1:]) for c in columns)
    dense, _ = jax.lax.scan(step, {"bias": jnp.float32(0), "squares": jnp.float32(1)}, batches)
    dense, _ = step(dense, tuple(c[whole:] for c in columns))  # the last, short batch
    print_scores(np.asarray(score(dense["bias"], split_keys(held.keys))), held.labels)


if __name__ == "__main__":
    main()
