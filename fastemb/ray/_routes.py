"""Split a call's arrays by shard, and put the shards' answers together."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._checks import Float32s, Int64s
from fastemb._errors import absent_key_error
from fastemb._kernels.half import FLOAT32
from fastemb._kernels.initialize import ZEROS
from fastemb._kernels.records import Field
from fastemb._kernels.threads import Team, work_of
from fastemb._engine.rows import Rows
from fastemb._keys import shard_of
from fastemb._store.batch import Batch, Gradients
from fastemb._store.buffers import Buffers
from fastemb._store.reading import read_batch
from fastemb._store.summing import find_distinct, sum_by_key
from fastemb.ray._actor import Piece


class Split:
    """An `order` of keys, stable and by shard, and each shard's span of it."""

    def __init__(self, keys: Int64s, num_shards: int) -> None:
        self.order: Any = slice(None)
        self.spans = [slice(0, len(keys))]
        if num_shards > 1:
            shards = shard_of(keys, num_shards)
            narrow = shards.astype(np.min_scalar_type(num_shards - 1))  # for a radix sort
            self.order = narrow.argsort(kind="stable")
            ends = np.bincount(shards, minlength=num_shards).cumsum().tolist()
            self.spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    def cut(self, ordered: Any) -> list[Any]:
        """Cut an array that is already in `order`. None gives None for each shard."""
        return [None if ordered is None else ordered[span] for span in self.spans]

    def deal(self, array: Any) -> list[Any]:
        """Return each shard's part of an array that has an entry for each key."""
        return self.cut(None if array is None else array[self.order])

    def undeal(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        ordered = np.concatenate(parts)
        array = np.empty_like(ordered)
        array[self.order] = ordered
        return array


class Distinct:
    """The distinct keys of a lookup, by shard."""

    def __init__(self, batches: list[Batch], num_shards: int, buffers: Buffers) -> None:
        keys = batches[0].keys if len(batches) == 1 else np.concatenate([b.keys for b in batches])
        self._keys, self._places = find_distinct(keys, buffers)
        self._split = Split(self._keys, num_shards)
        self.by_shard: list[Int64s] = self._split.deal(self._keys)

    def places(self) -> Int64s:
        """Return where each key of the batches is among the shards' keys, laid end to end."""
        if len(self.by_shard) == 1:
            return self._places
        moved = np.empty_like(self._keys)
        moved[self._split.order] = np.arange(len(moved))
        return moved.take(self._places)

    def require_found(self, found: list[Any]) -> None:
        has_row = self._split.undeal(found)[self._places]
        if not has_row.all():
            raise absent_key_error(self._keys[self._places[has_row.argmin()]])


def summed(
    gradients: Gradients, dim: int, num_shards: int, counted: bool, buffers: Buffers
) -> list[Piece]:
    """Return each shard's distinct keys with their sums, which have the bits of a local step's."""
    splits = []

    def by_shard(keys: Int64s) -> Any:
        splits.append(Split(keys, num_shards))
        return splits[0].order

    keys, sums, counts = sum_by_key(gradients, dim, buffers, by_shard)
    parts = map(splits[0].cut, (keys, sums, counts if counted else None))
    return [Piece(k, g, n, is_summed=True) for k, g, n in zip(*parts, strict=True)]


def one_by_one(gradients: Gradients, dim: int, num_shards: int, counted: bool) -> list[Piece]:
    """Return each shard's keys, repeats and all, with the gradient of each in batch order."""
    batch, grads = gradients.batch, gradients.values.reshape(-1, dim)
    if batch.offsets is not None:
        grads = grads.repeat(np.diff(batch.offsets), axis=0)
        if batch.scales is not None:
            with np.errstate(all="ignore"):
                grads *= batch.scales[:, None]
    split, counts = Split(batch.keys, num_shards), np.ones_like(batch.keys) if counted else None
    parts = zip(split.deal(batch.keys), split.deal(grads), split.cut(counts), strict=True)
    return [Piece(*part, is_summed=False) for part in parts]


def expand(rows: Float32s, batch: Batch, places: Int64s, out: Float32s) -> None:
    """Fill `out` as a local lookup would, given that key `i` of `batch` has ``rows[places[i]]``."""
    dim = rows.shape[1]
    records, field = rows.reshape(-1).view(np.uint8), Field(4 * dim, 0, dim, FLOAT32)
    with Team(work_of(len(places), dim)) as threads:
        read_batch(records, field, ZEROS, batch, places, places, out, threads)


def deal_rows(rows: Rows, num_shards: int) -> list[Rows]:
    split = Split(rows.keys, num_shards)
    columns = {name: split.deal(array) for name, array in _columns(rows).items()}
    slots = {name: split.deal(slot) for name, slot in rows.slots.items()}
    waiting = None if rows.waiting is None else deal_rows(rows.waiting, num_shards)
    return [
        Rows(
            **{name: parts[shard] for name, parts in columns.items()},
            slots={name: parts[shard] for name, parts in slots.items()},
            step=rows.step,
            waiting=None if waiting is None else waiting[shard],
        )
        for shard in range(num_shards)
    ]


def merge_rows(parts: list[Rows]) -> Rows:
    """Return the rows that the shards of one table gave, sorted by key."""
    first, order = parts[0], np.concatenate([part.keys for part in parts]).argsort(kind="stable")

    def merged(arrays: list[Any]) -> Any:
        return None if arrays[0] is None else np.concatenate(arrays)[order]

    waiting = [part.waiting for part in parts if part.waiting is not None]
    return Rows(
        **{name: merged([getattr(part, name) for part in parts]) for name in _columns(first)},
        slots={name: merged([part.slots[name] for part in parts]) for name in first.slots},
        step=first.step,
        waiting=merge_rows(waiting) if waiting else None,
    )


def _columns(rows: Rows) -> dict[str, Any]:
    return {name: getattr(rows, name) for name in ("keys", "values", "counts", "last_steps")}
