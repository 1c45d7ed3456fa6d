"""Make a handle from a local object or from a checkpoint."""

import dataclasses
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, overload

from fastemb import _checkpoint
from fastemb._checkpoint.manifest import ONLY_TABLE
from fastemb._checkpoint.members import take_apart
from fastemb._tables.collection import Collection
from fastemb._engine.options import Options
from fastemb._store.region import FileRegion
from fastemb._store.turns import Turn, wait_to_read
from fastemb._tables.table import Table
from fastemb.ray import _actor, _checkpoints
from fastemb.ray._client import Client
from fastemb.ray._collection import DistributedCollection
from fastemb.ray._shards import Shards
from fastemb.ray._table import DistributedTable


@overload
def distribute(source: Table, /, *, num_shards: int, **placement: Any) -> DistributedTable: ...


@overload
def distribute(
    source: Collection, /, *, num_shards: int, **placement: Any
) -> DistributedCollection: ...


def distribute(  # type: ignore[misc]
    source: Table | Collection,
    /,
    *,
    num_shards: int,
    num_cpus: float = 1,
    actor_options: Mapping[str, Any] | None = None,
    start_timeout: float = 300.0,
) -> DistributedTable | DistributedCollection:
    """Copy a table or collection onto `num_shards` Ray actors, and return a handle to them.

    Parameters
    ----------
    source : Table or Collection
        It stays as it is. An empty one describes tables too large for any one machine.
    num_shards : int
        Key `k` lives on shard ``shard_of(k, num_shards)``. A policy's limits apply to each shard.
    num_cpus : float
        What each shard reserves. Its whole part, at least 1, is the shard's number of threads.
    actor_options : mapping or None
        More options for the actors, such as ``memory`` or ``resources``. By default they are
        spread over the nodes.
    start_timeout : float
        Seconds to wait for Ray to place them.
    """
    if not isinstance(source, Table | Collection):
        raise TypeError(f"source must be a Table or a Collection, got {type(source).__name__}")
    tables, features = take_apart(source)
    shards = Shards.start(num_shards, num_cpus, actor_options, start_timeout)
    with shards.closed_on_error(), (turn := Turn()):
        wait_to_read(turn, *[table._store.queue for table in tables.values()])
        for name, table in tables.items():
            _copy(table, name, shards)
    options = {name: table._options for name, table in tables.items()}
    return _handle(shards, options, features)


def _copy(table: Table, name: str, shards: Shards) -> None:
    records, totals, calls = table._store.records, table._store.totals(), []
    options = {**vars(table._options), "optimizer": table.optimizer}
    for shard in range(len(shards)):
        if isinstance(records, FileRegion):
            options["path"] = f"{records._path}.shard-{shard}-{uuid.uuid4().hex[:8]}"
        rows = table.retrieve(num_shards=len(shards), shard_id=shard)
        calls.append(shards.send(shard, _actor.create, name, options, rows, totals))
        totals = dict.fromkeys(totals, 0)  # only their sum over the shards means anything
    shards.collect(calls)


def load(
    path: str | os.PathLike[str],
    *,
    num_shards: int,
    optimizers: Iterable[type] = (),
    num_cpus: float = 1,
    actor_options: Mapping[str, Any] | None = None,
    start_timeout: float = 300.0,
) -> DistributedTable | DistributedCollection:
    """Restore any checkpoint or delta onto `num_shards` Ray actors, which each read their own rows.

    `optimizers` is as for `fastemb.load`, and the other options are those of `distribute`.
    """
    optimizers = tuple(optimizers)
    found = _checkpoint.describe(path, optimizers=optimizers)
    shards = Shards.start(num_shards, num_cpus, actor_options, start_timeout)
    with shards.closed_on_error():
        shards.call_all(_checkpoints.read, found.path, found.id, optimizers)
    fields = [field.name for field in dataclasses.fields(Options)]
    options = {
        name: Options(**{field: arguments[field] for field in fields})
        for name, arguments in found.tables.items()
    }
    return _handle(shards, options, found.features)


def _handle(
    shards: Shards, options: dict[str, Options], features: Mapping[str, str] | None
) -> DistributedTable | DistributedCollection:
    client = Client(shards, options)
    if features is None:
        return DistributedTable(client, ONLY_TABLE)
    return DistributedCollection(client, dict(features))
