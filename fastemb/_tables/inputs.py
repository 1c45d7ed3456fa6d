"""Check the arguments that tables, collections and their handles share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastemb._checks import (
    Float32s,
    as_floats,
    as_rows,
    check_choice,
    check_int,
    check_shape,
    require_finite,
)
from fastemb._engine.options import Options
from fastemb._engine.rows import Rows
from fastemb._keys import shard_of
from fastemb._keys.named_ids import as_named_keys
from fastemb._records.batch import Batch, Gradients, pitch_of
from fastemb._search.search import METRICS, Search
from fastemb._tables.bags import Bags

MISSING = ("init", "zeros", "error")
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


def as_batch(name: str, ids: Any, takes_text: bool = False) -> Batch:
    if type(ids) is np.ndarray:
        if ids.dtype is _INT64 and ids.flags.carray:  # the usual case, with no further call
            return Batch(ids, ids.shape)
    elif isinstance(ids, Bags):
        if ids._batch.named is not None and not takes_text:
            raise TypeError(
                f"{name} has bags of text, which only the methods of a table with named=True take. "
                "Make them of fastemb.hash_keys(text)"
            )
        return ids._batch
    elif type(ids) is Batch:
        return ids
    keys, named = as_named_keys(name, ids, takes_text)
    batch = Batch(keys, keys.shape)
    batch.named = named
    return batch


def as_gradients(
    ids_name: str, ids: Any, name: str, grads: Any, dim: int, takes_text: bool = False
) -> Gradients:
    """Convert both arguments, and check that their shapes agree."""
    batch = as_batch(ids_name, ids, takes_text)
    shape = batch.shape + (dim,)  # noqa: RUF005
    if type(grads) is np.ndarray and grads.dtype is _FLOAT32 and grads.shape == shape:
        flags = grads.flags
        if flags.c_contiguous and flags.aligned:
            return Gradients(name, batch, grads, dim)
        if _is_column_slice(grads):
            return Gradients(name, batch, grads, pitch_of(grads))
    return Gradients(name, batch, as_rows(name, grads, shape, "which is what lookup returns"), dim)


def _is_column_slice(array: Float32s) -> bool:
    """Say whether kernels can use some columns of a wider matrix where they lie."""
    if array.ndim != 2 or not array.flags.aligned:
        return False
    return (
        array.strides[1] == 4
        and array.strides[0] >= 4 * array.shape[1]
        and array.strides[0] % 4 == 0
    )


def check_out(out: Any, shape: tuple[int, ...]) -> None:
    if type(out) not in (np.ndarray, np.memmap) or out.dtype != np.float32:
        found = out.dtype if type(out) is np.ndarray else type(out).__name__
        raise TypeError(f"out must be a float32 NumPy array, got {found}")
    check_shape("out", out, shape, "that of the result")
    if not out.flags.carray:
        raise ValueError("out must be writable, aligned and C-contiguous")


def check_rows(rows: Rows, num_shards: int, shard_id: int) -> Rows:
    """Return `rows` checked afresh, since their arrays may have changed since they were made."""
    if not isinstance(rows, Rows):
        raise TypeError(f"rows must be a fastemb.Rows, got {type(rows).__name__}")
    waiting = None if rows.waiting is None else check_rows(rows.waiting, num_shards, shard_id)
    rows = dataclasses.replace(rows, waiting=waiting)
    if num_shards > 1:
        shards = shard_of(rows.keys, num_shards)
        if (wrong := np.flatnonzero(shards != shard_id)).size:
            raise ValueError(
                f"rows has the key {rows.keys[wrong[0]]} of shard {shards[wrong[0]]}, "
                f"but shard_id is {shard_id} of {num_shards}"
            )
    return rows


def as_search(
    queries: Any, k: Any, metric: Any, exclude: Any, among: Any, options: Options
) -> Search:
    dim, takes_text = options.dim, options.named
    matrix = as_floats("queries", queries)
    if matrix.shape == (0,):
        matrix = matrix.reshape(0, dim)
    if matrix.ndim != 2 or matrix.shape[1] != dim:
        advice = ". For one query, pass query[None]" if matrix.shape == (dim,) else ""
        raise ValueError(f"queries must have shape (queries, {dim}), got {matrix.shape}{advice}")
    if not np.isfinite([matrix.min(initial=0), matrix.max(initial=0)]).all():  # with no copy
        require_finite("queries", matrix)
    if exclude is not None:
        if not isinstance(exclude, Bags):
            raise TypeError(
                f"exclude must be fastemb.Bags, a bag a query; got {type(exclude).__name__}. "
                "Bags.from_lists makes them from lists of keys"
            )
        if (bags := exclude._batch.shape[0]) != len(matrix):
            raise ValueError(f"exclude must have a bag a query, so {len(matrix)}; got {bags}")
    return Search(
        matrix,
        check_int("k", k),
        check_choice("metric", metric, METRICS),
        None if exclude is None else as_batch("exclude", exclude, takes_text),
        None
        if among is None
        else _as_candidates(as_batch("among", among, takes_text), len(matrix)),
    )


def _as_candidates(batch: Batch, queries: int) -> Batch:
    """Return flat keys for all queries, or a bag for each."""
    if batch.offsets is None and len(batch.shape) < 2:
        return Batch(batch.keys.reshape(-1), (batch.size,))
    if len(batch.shape) > 2 or batch.shape[0] != queries:
        found = f"shape {batch.shape}" if batch.offsets is None else f"{batch.shape[0]} bags"
        raise ValueError(
            f"among must be 1-D, or have a row or a bag for each of the {queries} queries; "
            f"got {found}"
        )
    if batch.offsets is not None:
        return batch
    offsets = np.arange(queries + 1, dtype=np.int64) * batch.shape[1]
    return Batch.of_bags(batch.keys.reshape(-1), offsets, None, "sum")


def check_features(name: str, given: Any, features: Mapping[str, str]) -> Mapping[str, Any]:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise TypeError(f"{name} must map feature names to arrays, got {type(given).__name__}")
    for feature in given:
        if feature not in features:
            raise KeyError(
                f"{name} has the unknown feature {feature!r}; there are {list(features)}"
            )
    return given
