"""A factorization machine whose step JAX compiles. Takes a Criteo log."""

import jax
import jax.numpy as jnp
import numpy as np
from _data import batches, data_file, print_scores, read_criteo

from fastemb import Collection, Table, init, optim

Arrays = dict[str, jax.Array]
RATE = 0.05


def predict(bias: jax.Array, rows: Arrays) -> jax.Array:
    factors = rows["factors"]  # (batch, column, factor)
    pairs = (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)).sum(axis=1) / 2
    return bias + rows["weights"].sum(axis=(1, 2)) + pairs


def loss(bias: jax.Array, rows: Arrays, labels: jax.Array) -> jax.Array:
    logits = predict(bias, rows)
    return (jnp.logaddexp(0, logits) - labels * logits).sum()


@jax.jit
def step(dense: Arrays, rows: Arrays, labels: jax.Array) -> tuple[Arrays, Arrays]:
    """Update the dense state, and return it with the gradients of the rows."""
    bias_grad, row_grads = jax.grad(loss, argnums=(0, 1))(dense["bias"], rows, labels)
    squares = dense["squares"] + bias_grad**2
    bias = dense["bias"] - RATE * bias_grad / jnp.sqrt(squares)
    return {"bias": bias, "squares": squares}, row_grads


def main() -> None:
    train, held = read_criteo(data_file(__doc__))
    adagrad = optim.Adagrad(RATE, initial_accumulator=1.0)
    weights = Table(1, optimizer=adagrad, initializer=init.Constant(0))
    factors = Table(8, optimizer=adagrad, initializer=init.Normal(0, 0.01))
    model = Collection({"weights": weights, "factors": factors})
    dense = {"bias": jnp.float32(0), "squares": jnp.float32(1)}
    for labels, keys in batches(train.labels, train.keys):
        batch = {"weights": keys, "factors": keys}  # keys stay in NumPy: JAX cuts them to 32 bits
        dense, row_grads = step(dense, model.lookup(batch), labels)
        model.apply_gradients(batch, row_grads)
    rows = {name: table.lookup(held.keys, missing="zeros") for name, table in model.tables.items()}
    print_scores(np.asarray(jax.jit(predict)(dense["bias"], rows)), held.labels)


if __name__ == "__main__":
    main()
