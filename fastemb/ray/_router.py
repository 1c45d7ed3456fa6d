"""One table's side of a client: boil batches down to what each shard needs, and expand answers."""

import threading
from collections.abc import Sequence

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._door.backends import (
    DISTINCT,
    Grouper,
    Options,
    Summer,
    expand,
    require_bounded,
    warm_up_expanding,
)
from fastemb._door.tables import Batch, Gradients
from fastemb._errors import absent_key_error
from fastemb._keys.names import Named
from fastemb.ray._actor import Answer, Needs, Piece
from fastemb.ray._routes import KeysByShard, deal_named


class Router:
    """Any thread may use it."""

    def __init__(self, options: Options, num_shards: int) -> None:
        self.options, self.num_shards, self.grouper = options, num_shards, Grouper()
        self.needs, self._summer = Needs(), Summer()
        self.counted, self._counting = {"lookups": 0, "misses": 0}, threading.Lock()

    def count(self, **more: int) -> None:
        with self._counting:
            self.counted = {name: total + more[name] for name, total in self.counted.items()}

    def expand(self, rows: Float32s, batch: Batch, out: Float32s | None) -> Float32s:
        """Return what a local lookup would, for a batch whose keys are places in `rows`."""
        if out is None:
            out = self.grouper.buffers.empty((*batch.shape, self.options.dim), np.float32)
        expand(rows, batch, out)
        return out

    def pieces(self, parts: Sequence[Gradients], learning_rate: float | None) -> list[Piece]:
        """Check a step's gradients, and return each shard's share of them."""
        if self.options.check_finite:
            for part in parts:
                require_bounded(part)
        is_summed = not self.needs.one_by_one
        if is_summed and not (len(parts) == 1 and parts[0].flags & DISTINCT):
            ((keys, grads, occurrences),) = self._summer.sum_by_key([(parts, self.options.dim)])
        else:
            keys, grads, occurrences = map(np.concatenate, zip(*map(_by_key, parts), strict=True))
        split = KeysByShard(keys, self.num_shards)
        counts = self.options.has_counters or self.needs.occurrences
        arrays = keys, grads, occurrences if counts else None
        named = deal_named(Named.joined([part.batch.named for part in parts]), self.num_shards)
        shares = zip(*map(split.deal, arrays), named, strict=True)
        return [
            Piece(parts[0].name, k, g, n, is_summed, learning_rate, own) for k, g, n, own in shares
        ]

    def warm_up(self) -> None:
        dim, batch = self.options.dim, Batch(np.zeros(1, np.int64), (1,))
        Lookup(self, [batch])
        warm_up_expanding(dim)
        Summer.compile_all(dim)
        self.pieces([Gradients("", batch, np.zeros((1, dim), np.float32), dim)], None)


def _by_key(part: Gradients) -> tuple[Int64s, Float32s, Int64s]:
    """Return the keys, repeats and all, each with its own gradient and its occurrences."""
    batch, grads = part.batch, part.values.reshape(-1, part.values.shape[-1])
    if batch.offsets is not None:
        grads = grads.repeat(np.diff(batch.offsets), axis=0)
        if batch.scales is not None:
            with np.errstate(all="ignore"):
                grads *= batch.scales[:, None]
    keys = batch.keys.reshape(-1)
    return keys, grads, np.ones_like(keys) if part.occurrences is None else part.occurrences


class Lookup:
    """The distinct keys of some batches. The shards' keys, and their rows, lie end to end."""

    def __init__(self, router: Router, batches: list[Batch]) -> None:
        self._router, self._batches = router, batches
        keys = [batch.keys.reshape(-1) for batch in batches]
        self._distinct = router.grouper.distinct(np.concatenate(keys) if keys[1:] else keys[0])
        self._split = KeysByShard(self._distinct.keys, router.num_shards)
        self.keys_by_shard: list[Int64s] = self._split.deal(self._distinct.keys)

    def renumbered(self) -> list[Batch]:
        """Return the batches with, for each key, its place among the shards' rows."""
        places = self._split.undeal([np.arange(len(self._distinct.keys))])
        index, batches = self._distinct.places, []
        for batch in self._batches:
            own, index = places.take(index[: batch.keys.size]), index[batch.keys.size :]
            pooling = batch.offsets, batch.weights, batch.divisors, batch.scales
            batches.append(Batch(own, batch.shape, *pooling))
        return batches

    def join(self, answers: list[Answer], missing: str) -> Float32s:
        """Count the lookup, and return the shards' rows."""
        keys, counts, index = self._distinct
        router, absent = self._router, np.empty(0, np.int64)
        if any(len(answer.absent) for answer in answers):
            numbers = self._split.deal(np.arange(len(keys)))
            absent = np.concatenate([n[a.absent] for n, a in zip(numbers, answers, strict=True)])
        router.count(lookups=len(index), misses=int(counts[absent].sum()))
        if missing == "error" and len(absent):
            key = keys[absent.min()]  # the first in the batch
            raise absent_key_error(next(b for b in self._batches if key in b.keys).label(key))
        if len(answers) == 1:
            return answers[0].rows
        rows = router.grouper.buffers.empty((len(keys), router.options.dim), np.float32)
        return np.concatenate([answer.rows for answer in answers], out=rows)
