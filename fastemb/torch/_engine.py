"""What the modules need from the engine beyond the public API."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastemb import Bags, Table
from fastemb._checks import Float32s, Int64s
from fastemb._gradients import Given, check_gradients, take_step
from fastemb._store.batch import Batch, Gradients, join
from fastemb._store.buffers import Buffers
from fastemb._store.summing import Sums
from fastemb._store.summing import sum_by_key as _sum_by_key

_buffers = Buffers()
empty = _buffers.empty


def is_local(table: Any) -> bool:
    return isinstance(table, Table)


def split_jagged(
    keys: Int64s, offsets: Int64s, weights: Any, spans: Sequence[tuple[int, int, Any]]
) -> list[Bags]:
    bags = []
    for first, stop, combiner in spans:
        own = slice(offsets[first], offsets[stop])
        bounds = offsets[first : stop + 1] - offsets[first]
        part = None if weights is None else weights[own]
        bags.append(Bags(keys[own], bounds, weights=part, combiner=combiner))
    return bags


def look_up(reads: Sequence[tuple[Any, Any, Any, Any]]) -> list[Float32s]:
    found = []
    for table, ids, missing, out in reads:
        found.append(table.lookup(ids, missing=missing))
        if out is not None:
            out[...] = found[-1]
    return found


def sum_by_key(parts: Sequence[tuple[Any, Float32s]], dim: int) -> Sums:
    given = [check_gradients(ids, grads, dim, ("ids", "grads")).gradients for ids, grads in parts]
    return _sum_by_key(join(given), dim, _buffers, np.argsort)


def step(work: Sequence[tuple[Any, float | None, Any]]) -> None:
    steps = []
    for table, rate, parts in work:
        if isinstance(parts, Sums):
            batch = Batch(parts.keys, parts.keys.shape)
            given = [Given("grads", Gradients(batch, parts.grads.ravel(), parts.occurrences))]
        else:
            given = [check_gradients(i, g, table.dim, ("ids", name)) for name, i, g in parts]
        table._driver.update(table.step + 1, rate)
        for part in given if table._options.check_finite else ():
            part.require_finite(table.dim)
        steps.append(([(table, given)], rate))
    for arguments in steps:
        take_step(*arguments)
