"""The two verbs over shards: one call a shard for all tables, with each key sent once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastemb._checks import Float32s, Int64s, check_real
from fastemb._gradients import Given
from fastemb._kernels.threads import Team, work_of
from fastemb._engine.options import Options
from fastemb._store.batch import Batch, join
from fastemb._store.buffers import Buffers
from fastemb._store.stepping import scan_for_non_finite
from fastemb.ray import _actor
from fastemb.ray._actor import Piece, StepRequest, SummedTooSoon
from fastemb.ray._inbox import Rank
from fastemb.ray._routes import Distinct, expand, one_by_one, summed
from fastemb.ray._sender import Sender
from fastemb.ray._shards import Shards


class Client:
    """What the handles of one table or collection share in one process."""

    def __init__(
        self,
        shards: Shards,
        options: dict[str, Options],
        rank: Rank | None = None,
        timeout: float | None = None,
    ) -> None:
        self.shards, self.options, self.rank, self._timeout = shards, options, rank, timeout
        self.sender = Sender(shards)
        # Learnt from the shards, since any trainer may change an optimizer.
        self.unsummed: set[str] = set()
        self.buffers = {name: Buffers() for name in options}

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.shards, self.options, self.rank, self._timeout)

    def start_lookup(
        self, batches: Mapping[str, list[Batch]], missing: str, out: Float32s | None = None
    ) -> Callable[[], dict[str, list[Float32s]]]:
        """Ask for each table's batches, and return the function that waits for their rows."""
        count = len(self.shards)
        asked = {name: Distinct(some, count, self.buffers[name]) for name, some in batches.items()}
        calls = []
        for shard in range(count):
            keys = {name: distinct.by_shard[shard] for name, distinct in asked.items()}
            calls.append(self.shards.send(shard, _actor.lookup, keys, missing))
        places = {name: distinct.places() for name, distinct in asked.items()}  # while shards work

        def finish() -> dict[str, list[Float32s]]:
            answers, results = self.shards.collect(calls), {}
            for name, some in batches.items():
                rows = [answer[name][0] for answer in answers]
                if missing == "error":
                    asked[name].require_found([answer[name][1] for answer in answers])
                results[name] = self._expand(name, rows, some, places[name], out)
            return results

        return finish

    def _expand(
        self, name: str, parts: Any, batches: list[Batch], places: Int64s, out: Float32s | None
    ) -> list[Float32s]:
        empty, dim, rows = self.buffers[name].empty, self.options[name].dim, parts[0]
        if len(parts) > 1:
            rows = np.concatenate(parts, out=empty((sum(map(len, parts)), dim), np.float32))
        results = []
        for batch in batches:
            results.append(empty((*batch.shape, dim), np.float32) if out is None else out)
            expand(rows, batch, places[: len(batch.keys)], results[-1])
            places = places[len(batch.keys) :]
        return results

    def step(self, parts: Mapping[str, list[Given]], learning_rate: Any) -> None:
        """Take one step of each named table. Shards refuse it all alike, or not at all."""
        if learning_rate is not None:
            learning_rate = check_real("learning_rate", learning_rate, low=0)
        names = {name: given[0].name for name, given in parts.items()}
        while True:
            pieces = {name: self._pieces(name, given) for name, given in parts.items()}
            requests = [
                StepRequest({n: some[shard] for n, some in pieces.items()}, learning_rate, names)
                for shard in range(len(self.shards))
            ]
            try:
                self.sender.change(_actor.step, requests, self.rank, self._timeout)
                return
            except SummedTooSoon as refusal:
                self.unsummed.update(refusal.args)

    def _pieces(self, name: str, parts: list[Given]) -> list[Piece]:
        options, gradients = self.options[name], join([part.gradients for part in parts])
        if options.check_finite:
            non_finite = np.zeros(1, np.int64)
            with Team(work_of(len(gradients.batch.keys), options.dim)) as threads:
                scan_for_non_finite(gradients.values, non_finite, threads)
            for part in parts if non_finite[0] else ():
                part.require_finite(options.dim)
        counted = options.admission is not None or options.eviction is not None
        if name in self.unsummed:
            return one_by_one(gradients, options.dim, len(self.shards), counted)
        return summed(gradients, options.dim, len(self.shards), counted, self.buffers[name])
