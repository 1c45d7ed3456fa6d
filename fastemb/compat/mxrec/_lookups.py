"""Lookups, remembered so that an optimizer can trace an embedding back to its table and ids."""

import weakref
from typing import Any

import numpy as np

from fastemb._checks import as_keys
from fastemb.compat._tensorflow import tensorflow_of
from fastemb.compat.mxrec._table import EmbeddingTable

_since_update: list[Any] = []
# By id(embedding), for as long as that object lives. It outlasts _since_update so that two
# optimizers can each take their share of one get_sparse_embedding().
_origins: dict[int, tuple[EmbeddingTable, np.ndarray]] = {}


def embedding_lookup(table: EmbeddingTable, ids: Any, *, training: bool = True) -> Any:
    """The rows of ``ids``, with shape ``ids.shape + (dimension,)``.

    For a TensorFlow tensor of ids the result is a ``tf.Variable``, which a ``GradientTape``
    watches by itself; otherwise it is a NumPy array. It is kept for ``get_sparse_embedding``
    until the next update, so pass ``training=False`` when no update will follow.

    Parameters
    ----------
    table : EmbeddingTable
    ids : array_like or tensor of int
    training : bool
        Whether an update will follow.

    Examples
    --------
    >>> from fastemb.compat import mxrec
    >>> table = mxrec.get_embedding_table("example", 4, 100)
    >>> mxrec.embedding_lookup(table, [[5, 2**40]], training=False).shape
    (1, 2, 4)
    """
    if not isinstance(table, EmbeddingTable):
        raise TypeError(f"table must come from get_embedding_table, got {type(table).__name__}")
    tensorflow = tensorflow_of(ids)
    if tensorflow is not None and not tensorflow.executing_eagerly():
        raise TypeError(
            "ids must be an eager tensor: call embedding_lookup outside tf.function or a graph, "
            "and pass its result in"
        )
    keys = as_keys("ids", ids)
    embedding = table.table.lookup(keys)
    if tensorflow is not None:
        embedding = tensorflow.Variable(embedding)
    if table._clock is not None:
        table._clock.touch(keys if training else keys[table.table.contains(keys)])
    if training:
        _origins[id(embedding)] = table, keys.copy()  # the caller may reuse its buffer
        weakref.finalize(embedding, _origins.pop, id(embedding), None)
        _since_update.append(embedding)
    return embedding


def get_sparse_embedding() -> list[Any]:
    """The results of ``embedding_lookup`` since the last update, oldest first.

    Examples
    --------
    >>> from fastemb.compat import mxrec
    >>> table = mxrec.get_embedding_table("example", 4, 100)
    >>> embedding = mxrec.embedding_lookup(table, [5])
    >>> mxrec.get_sparse_embedding()[-1] is embedding
    True
    """
    return list(_since_update)


def origin_of(embedding: Any) -> tuple[EmbeddingTable, np.ndarray] | None:
    return _origins.get(id(embedding))


def forget_lookups() -> None:
    _since_update.clear()
