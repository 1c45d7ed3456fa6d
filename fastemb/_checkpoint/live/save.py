"""Write live tables into a draft's staging folder, in full or as a delta."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from fastemb._checkpoint.format.chain import History, follow, open_chain
from fastemb._checkpoint.format.draft import Job, report
from fastemb._checkpoint.format.json_codec import Json, check_optimizers
from fastemb._checkpoint.format.manifest import Counts, SavedTable, read_manifest
from fastemb._checkpoint.format.merge import merged
from fastemb._checkpoint.format.parts import Shard
from fastemb._checkpoint.format.spec import Column, Section, Spec
from fastemb._checkpoint.format.writer import PartWriter, passes
from fastemb._checkpoint.live.listing import in_key_order, range_size
from fastemb._checkpoint.live.mapped import MappedTable
from fastemb._checkpoint.live.marks import count_changed, directories, find_mark, set_mark
from fastemb._checkpoint.live.named_tables import Features, check_same_tables, take_apart
from fastemb._checkpoint.live.records import Blocks
from fastemb._checkpoint.live.workers import Workers
from fastemb._checkpoint.progress import Progress
from fastemb._checkpoint.tools.reshard import copy_table
from fastemb._checks import Int64s
from fastemb._errors import CheckpointError
from fastemb._kernels.index import ABSENT
from fastemb._kernels.usage import COUNT, LAST_STEP
from fastemb._store.directory import Directory
from fastemb._store.store import Store
from fastemb._store.turns import Turn, wait_to_read
from fastemb._tables.table import Table

_MOST_OPEN = 128


class _Changes(NamedTuple):
    """What to write of one section."""

    counts: Counts
    since: int | None = None  # the base's epoch, or None for every key
    removed: tuple[Int64s, ...] = ()


def write_shard(obj: Any, job: Job, shard_id: int, num_shards: int) -> Json:
    """Write durable files for `obj`, all from between the same two steps, and describe them."""
    tables, features = take_apart(obj)
    shard = Shard.checked(shard_id, num_shards)
    if job.staging.folder.is_local and job.staging.folder.names() is None:
        raise CheckpointError(
            f"{job.staging.folder}: shard {shard.id} cannot see the checkpoint's staging folder; "
            "every shard must save to one shared file system"
        )
    with contextlib.ExitStack() as stack:
        bases = _open_base(job, tables, features, shard, stack)
        files = _Files(job, shard, stack)
        with (turn := Turn()):
            wait_to_read(turn, *[table._store.queue for table in tables.values()])
            check_optimizers({type(t.optimizer) for t in tables.values()} - {type(None)})
            plans = {name: _plan(table, name, bases.get(name)) for name, table in tables.items()}
            total = sum(c.counts.stored for _, plan in plans.values() for c in plan.values())
            progress = stack.enter_context(Progress("saving", total))
            for name, table in tables.items():
                files.write(name, table, *plans[name], progress)
                set_mark(table._store, job.id, name)
        files.finish()  # training need not wait for the disk
    return report(features, {name: files.saved[name] for name in tables})


def _open_base(
    job: Job,
    tables: dict[str, Table],
    features: Features,
    shard: Shard,
    stack: contextlib.ExitStack,
) -> dict[str, History]:
    if job.base is None:
        return {}
    if (base := read_manifest(job.base)).id != job.base_id:
        raise CheckpointError(f"{job.base} was replaced while a delta was being saved on it")
    check_same_tables(tables, features, base)
    return stack.enter_context(open_chain(follow(base), shard))


def _plan(table: Table, name: str, base: History | None) -> tuple[Spec, dict[str, _Changes]]:
    store, since = table._store, None
    if base is not None:
        manifest = base.links[-1].manifest
        if (mark := find_mark(store, manifest.id, name)) is None:
            raise CheckpointError(
                f"{manifest.folder} cannot be the base of this delta: the table {name!r} was not "
                "saved to it or loaded from it in this process. Save a full checkpoint"
            )
        since = mark.epoch
    if isinstance(table, MappedTable):
        spec, saved = table._history.spec, table._history.links[-1].saved
        totals = {section: saved.sum(section).total for section in spec.sections}
        return spec, {s: _Changes(Counts(0 if base else n, 0, n)) for s, n in totals.items()}
    spec, plan = Spec.of(table._options, table.optimizer, table.step), {}
    for section, directory in directories(store).items():
        size = len(directory)
        plan[section] = _Changes(Counts(size, 0, size))
        if base is not None and since is not None:
            removed = _removed_keys(directory, base, base.spec.sections[section])
            counts = Counts(count_changed(directory, since), sum(map(len, removed)), size)
            plan[section] = _Changes(counts, since, removed)
    return spec, plan


def _removed_keys(directory: Directory, base: History, section: Section) -> tuple[Int64s, ...]:
    """A log of removals would grow for ever under eviction, so ask the base what it had."""
    return tuple(keys[directory.find(keys, 1) == ABSENT] for keys, _ in merged(base, section))


class _Files:
    """One shard's files. Those written stay open until they are known to be on the disk."""

    def __init__(self, job: Job, shard: Shard, stack: contextlib.ExitStack) -> None:
        self._job, self._shard, self._stack = job, shard, stack
        self._unfinished: dict[str, tuple[PartWriter, dict[str, int]]] = {}
        self.saved: dict[str, SavedTable] = {}

    def write(
        self, name: str, table: Table, spec: Spec, plan: dict[str, _Changes], progress: Progress
    ) -> None:
        job, number, store = self._job, len(self.saved), table._store
        if isinstance(table, MappedTable) and job.base is None:
            self.saved[name] = copy_table(name, table._history, job, number, 1, progress.advance)
            return
        file = job.file_name(number, self._shard.id)
        counts = {section: changes.counts for section, changes in plan.items()}
        folder = job.staging.folder
        writer = self._stack.enter_context(PartWriter(folder, file, spec, counts))
        self._unfinished[name] = writer, store.totals()
        for section, columns in passes(spec, folder):
            _write_section(writer, store, section, columns, plan[section.name], progress, job)
        store.require_intact()
        self.saved[name] = SavedTable(spec, [])
        if len(self._unfinished) >= _MOST_OPEN or not folder.is_local:
            self.finish()

    def finish(self) -> None:
        while self._unfinished:
            name, (writer, totals) = self._unfinished.popitem()
            self.saved[name].shards.append(writer.finish(totals))


def _write_section(
    writer: PartWriter,
    store: Store,
    section: Section,
    columns: tuple[Column, ...],
    changes: _Changes,
    progress: Progress,
    job: Job,
) -> None:
    directory, stored = directories(store)[section.name], changes.counts.stored

    def write_entries(start: int, rows: Int64s) -> None:
        data: list[tuple[Column, Any]] = []
        if section.usage:
            usage = directory.usage_of(rows)
            data += zip(section.usage, (usage[:, COUNT], usage[:, LAST_STEP]), strict=True)
        if section.record:
            buffer = np.empty(Blocks.size(section.record, len(rows)), np.uint8)
            blocks = Blocks(section.record, len(rows), buffer)
            blocks.plan_copy(store.records.array, store.layout, rows, store=False)()
            data += blocks.items
        for column, block in data:
            if column in columns:
                writer.write(column, start, block)

    position, folder = 0, job.staging.folder
    if section.removed in columns:
        for keys in changes.removed:
            writer.write(section.removed, position, keys)
            position += len(keys)
        return
    size = max(1, folder.piece_bytes // section.entry_size)
    # A backlog of one range keeps the workers busy while this thread sorts the next.
    backlog = range_size(stored) // size + 1 if folder.is_local else 0
    with Workers(stored * section.entry_size, backlog=backlog) as workers:
        for keys, rows in in_key_order(directory, stored, changes.since):
            for start in range(0, len(keys), size):
                if section.keys in columns:
                    writer.write(section.keys, position + start, keys[start : start + size])
                workers.submit(write_entries, position + start, rows[start : start + size])
                progress.advance(len(rows[start : start + size]) * (section.columns[-1] in columns))
            position += len(keys)
    assert position == stored
