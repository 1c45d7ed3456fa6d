"""Bring live tables up to date: read and verify, then plan, then change them all at once."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastemb._checkpoint.format.chain import History, open_chain
from fastemb._checkpoint.format.json_codec import Classes, check_optimizers
from fastemb._checkpoint.format.manifest import Manifest, read_manifest
from fastemb._checkpoint.format.parts import Reader, Shard
from fastemb._checkpoint.format.spec import ROWS, Section
from fastemb._checkpoint.format.storage import locate
from fastemb._checkpoint.live.mapped import MappedTable, refuse_change
from fastemb._checkpoint.live.marks import directories, find_mark, has_changed, set_mark
from fastemb._checkpoint.live.named_tables import check_same_tables, take_apart
from fastemb._checkpoint.live.records import Blocks
from fastemb._checks import Int64s
from fastemb._errors import CheckpointError
from fastemb._kernels.index import ABSENT
from fastemb._kernels.launch import Call, commit
from fastemb._kernels.update import SATURATED
from fastemb._store.directory import Directory
from fastemb._store.turns import Turn, wait_to_read, wait_to_write
from fastemb._tables.table import Table


class _Changes(NamedTuple):
    """One section of a delta, in memory."""

    keys: Int64s
    removed: Int64s
    usage: list[Int64s]
    blocks: list[Blocks]  # one for each file, in the order of `keys`


def apply_shard_delta(
    obj: Any,
    path: Any,
    shard_id: int,
    num_shards: int,
    *,
    optimizers: Any = (),
    storage_options: Any = None,
    check_only: bool = False,
) -> None:
    """Apply the part of a delta that `shard_of` puts in one shard, or only check that it can be."""
    tables, features = take_apart(obj)
    shard, custom = Shard.checked(shard_id, num_shards), check_optimizers(optimizers)
    if any(isinstance(table, MappedTable) for table in tables.values()):
        refuse_change()
    manifest = read_manifest(locate("path", path, storage_options))
    check_same_tables(tables, features, manifest)
    queues = [table._store.queue for table in tables.values()]
    with (turn := Turn()):
        wait_to_read(turn, *queues)
        _check_next(tables, manifest)  # before reading what may be a large delta
    with open_chain([manifest], shard) as histories:
        changes = {
            name: {s.name: _read(history, s) for s in history.spec.sections.values()}
            for name, history in histories.items()
        }
    with (turn := Turn()):
        wait_to_write(turn, *queues)
        _check_next(tables, manifest)
        plans = [_plan(table, histories[n], changes[n], custom) for n, table in tables.items()]
        if check_only:
            return
        for table in tables.values():
            table._store.records.announce_change()
        commit([call for plan in plans for call in plan])
        for name, table in tables.items():
            set_mark(table._store, manifest.id, name)


def _check_next(tables: dict[str, Table], delta: Manifest) -> None:
    if delta.base is None:
        raise CheckpointError(f"{delta.folder} is a full checkpoint, not a delta; load it instead")
    for name, table in tables.items():
        mark, who = find_mark(table._store, delta.base.id, name), f"the table {name!r}"
        if find_mark(table._store, delta.id, name) is not None:
            cause = f"{who} has already been at this delta"
        elif mark is None:
            cause = f"{who} is not at its base, {delta.base.path}: a link is missing or foreign"
        elif has_changed(table._store, mark):
            cause = f"{who} has changed since its base, {delta.base.path}"
        elif delta.serving or table._options != delta.tables[name].spec.options:
            cause = f"{who} has other options"
        else:
            continue
        raise CheckpointError(f"{delta.folder} cannot be applied: {cause}. Nothing was changed")


def _read(history: History, section: Section) -> _Changes:
    keys, removed, usage, blocks = [], [], [], []
    for part in history.links[0].parts:
        reader, lengths = Reader(part), part.layout.lengths
        gone = reader.read_keys(section.removed, 0, lengths[section.removed])
        stored = reader.read_keys(section.keys, 0, count := lengths[section.keys])
        chosen = history.shard.choose(stored, part.shard)
        keys.append(stored[chosen])
        removed.append(gone[history.shard.choose(gone, part.shard)])
        usage.append([reader.read_tallies(column, 0, count)[chosen] for column in section.usage])
        buffer = np.empty(Blocks.size(section.record, len(keys[-1])), np.uint8)
        blocks.append(Blocks(section.record, len(keys[-1]), buffer))
        for column, block in blocks[-1].items:
            reader.read_chosen(column, 0, count, chosen, block)
        reader.verify()
        if np.intersect1d(gone, stored, assume_unique=True).size:
            raise part.damaged("it both stores and removes a key")
    tallies = [np.concatenate(column) for column in zip(*usage, strict=True)]
    return _Changes(np.concatenate(keys), np.concatenate(removed), tallies, blocks)


def _plan(
    table: Table, history: History, changes: dict[str, _Changes], custom: Classes
) -> list[Call]:
    store, spec, own = table._store, history.spec, type(table.optimizer)
    driver, layout = table._fit(spec.build_optimizer({own.__name__: own, **custom}, history.source))
    calls: list[Call] = []
    for name, directory in directories(store).items():
        rows, size = _plan_keys(directory, changes[name], history.source, calls)
        history.check_total(name, size)
        if name != ROWS:
            continue
        if layout.slots != store.layout.slots and len(rows) != size:
            raise CheckpointError(
                f"{history.source}: the table's optimizer has other slots than the delta's base"
            )
        store.records.reserve(max(directory.used, int(rows.max(initial=0)) + 1) * layout.stride)
        for blocks in changes[name].blocks:
            these, rows = rows[: blocks.count], rows[blocks.count :]
            calls.append(blocks.plan_copy(store.records.array, layout, these, store=True))
    totals = history.links[0].saved.totals(*history.shard)
    return [
        *calls,
        partial(store.counters.__setitem__, SATURATED, totals.pop("saturated")),
        partial(vars(store).update, layout=layout, step=spec.step, **totals),
        partial(setattr, table, "_driver", driver),
    ]


def _plan_keys(
    directory: Directory, changes: _Changes, source: str, calls: list[Call]
) -> tuple[Int64s, int]:
    """Add to `calls`; return the rows of the stored keys, and the size the directory will have."""
    keys, removed = changes.keys, changes.removed
    rows, removed_rows = directory.find(keys, 1), directory.find(removed, 1)
    if (removed_rows == ABSENT).any():
        raise CheckpointError(f"{source}: the delta removes a key that the table does not have")
    is_new = rows == ABSENT
    added = keys[is_new]
    directory.reserve(len(added), 1)
    rows[is_new], change = directory.plan_change(added, removed, removed_rows, 1)
    calls += change + directory.plan_stamp(rows)
    if changes.usage:
        counts, last_steps = changes.usage
        calls += directory.plan_usage(rows, keys, counts, last_steps, 1)
        calls += directory.plan_offer(rows)
    return rows, len(directory) + len(added) - len(removed)
