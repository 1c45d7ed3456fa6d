"""The handle of a table."""

from operator import attrgetter, methodcaller
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastemb import _transfer
from fastemb._tables.bags import Ids, as_batch
from fastemb._checks import Float32s, Int64s, as_keys, check_choice
from fastemb._gradients import check_gradients
from fastemb._engine.rows import Rows
from fastemb._keys import check_shard
from fastemb._tables.table import MISSING, Table, check_assignment, check_out
from fastemb.optim import Optimizer
from fastemb.ray import _actor
from fastemb.ray._actor import Operation
from fastemb.ray._client import Client
from fastemb.ray._handle import Handle, PendingLookup
from fastemb.ray._routes import Split, deal_rows, merge_rows
from fastemb.ray._sender import at_one_moment

Missing = Literal["init", "zeros", "error"]


class DistributedTable(Handle):
    """A `Table` whose rows live on Ray actors, with the same methods and attributes.

    `distribute` and `load` make one. Sizes and totals are sums over the shards.
    """

    def __init__(self, client: Client, name: str) -> None:
        super().__init__(client, name)
        self._name, self._options = name, client.options[name]

    @property
    def dim(self) -> int:
        return self._options.dim

    @property
    def step(self) -> int:
        """The number of steps that every shard has taken."""
        return int(min(self._ask(attrgetter("step"))))

    @property
    def nbytes(self) -> int:
        return self.stats()["nbytes"]

    @property
    def optimizer(self) -> Optimizer | None:
        """Settable: every shard changes between the same two steps."""
        optimizers: list[Optimizer | None] = self._ask(attrgetter("optimizer"))
        return optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self._empty_table(optimizer)
        change = (self._name, setattr, "optimizer", optimizer)
        at_one_moment(self._client.shards, _actor.on_table, *change, changes=True)
        self._client.unsummed.discard(self._name)

    def lookup(
        self, ids: Ids, /, *, missing: Missing = "init", out: Float32s | None = None
    ) -> Float32s:
        """As `Table.lookup`."""
        return self._prefetch(ids, missing, out).result()

    def prefetch(self, ids: Ids, /, *, missing: Missing = "init") -> PendingLookup[Float32s]:
        """Start a lookup and return at once.

        Its rows have every change that returned before this call, and may miss any later one.
        """
        return self._prefetch(ids, missing, None)

    def _prefetch(self, ids: Ids, missing: str, out: Float32s | None) -> PendingLookup[Float32s]:
        batch, missing = as_batch("ids", ids), check_choice("missing", missing, MISSING)
        if out is not None:
            check_out(out, (*batch.shape, self.dim))
        finish = self._client.start_lookup({self._name: [batch]}, missing, out)
        return PendingLookup(lambda: finish()[self._name][0])

    def apply_gradients(
        self, ids: Ids, grads: ArrayLike, /, *, learning_rate: float | None = None
    ) -> None:
        """As `Table.apply_gradients`. It returns when every shard has taken the step."""
        given = check_gradients(ids, grads, self.dim, ("ids", "grads"))
        self._client.step({self._name: [given]}, learning_rate)

    def assign(self, keys: ArrayLike, values: ArrayLike, /) -> None:
        """As `Table.assign`."""
        flat, rows = check_assignment(keys, values, self._options)
        split = Split(flat, self.num_shards)
        self._change(Table.assign, split.deal(flat), split.deal(rows))

    def contains(self, keys: ArrayLike, /) -> NDArray[np.bool_]:
        """As `Table.contains`."""
        array, shards = as_keys("keys", keys), self._client.shards
        split = Split(array.ravel(), self.num_shards)
        calls = [
            shards.send(shard, _actor.on_table, self._name, Table.contains, part)
            for shard, part in enumerate(split.deal(array.ravel()))
        ]
        return split.undeal(shards.collect(calls)).reshape(array.shape)

    def remove(self, keys: ArrayLike, /) -> int:
        """As `Table.remove`."""
        flat = as_keys("keys", keys).ravel()
        return int(sum(self._change(Table.remove, Split(flat, self.num_shards).deal(flat))))

    def keys(self) -> Int64s:
        """As `Table.keys`. The result must fit this machine."""
        parts = at_one_moment(self._client.shards, _actor.on_table, self._name, Table.keys)
        return np.sort(np.concatenate(parts), kind="stable")  # merges the sorted runs

    def retrieve(self, *, num_shards: int = 1, shard_id: int = 0) -> Rows:
        """As `Table.retrieve`; `num_shards` need not be the handle's."""
        num_shards, shard_id = check_shard(num_shards, shard_id)
        retrieve = methodcaller("retrieve", num_shards=num_shards, shard_id=shard_id)
        return merge_rows(at_one_moment(self._client.shards, _actor.on_table, self._name, retrieve))

    def load(self, rows: Rows, /, *, num_shards: int = 1, shard_id: int = 0) -> None:
        """As `Table.load`; `num_shards` need not be the handle's."""
        rows = _transfer.check_rows(rows, *check_shard(num_shards, shard_id))
        _transfer.check_fit(rows, self._empty_table(self.optimizer)._store.layout)
        _transfer.require_distinct("rows.keys", rows.keys)
        if rows.waiting is not None and self._options.admission is not None:
            both = np.concatenate([rows.keys, rows.waiting.keys])
            _transfer.require_distinct("rows.keys and rows.waiting.keys", both)
        self._change(Table.load, deal_rows(rows, self.num_shards))

    def compact(self) -> None:
        """As `Table.compact`."""
        self._client.buffers[self._name].clear()
        self._ask(Table.compact)

    def stats(self) -> dict[str, int]:
        """As `Table.stats`."""
        parts = self._ask(Table.stats)
        totals = {name: sum(part[name] for part in parts) for name in parts[0]}
        return totals | {"step": min(part["step"] for part in parts)}

    def __len__(self) -> int:
        return int(sum(self._ask(len)))

    def __repr__(self) -> str:
        kind = f"dim {self.dim}, {self._options.dtype}"
        return f"<fastemb.ray.DistributedTable, {kind}, {self._placement()}>"

    def _empty_table(self, optimizer: Optimizer | None) -> Table:
        """It refuses here what the shards would."""
        return Table(**vars(self._options), optimizer=optimizer)

    def _ask(self, function: Operation) -> list[Any]:
        return self._client.shards.call_all(_actor.on_table, self._name, function)

    def _change(self, method: Operation, *arguments: list[Any]) -> list[Any]:
        """Call `method` on each shard with that shard's entry of each of `arguments`."""
        payloads = [(self._name, method, *own) for own in zip(*arguments, strict=True)]
        return self._client.sender.change(_actor.change_table, payloads)
