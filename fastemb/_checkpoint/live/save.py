"""Write live tables into a draft, in full or as a delta, while they go on training."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastemb._checkpoint.live.marks import find_mark, ids_of_state
from fastemb._checkpoint.live.named_tables import check_same_tables, take_apart
from fastemb._checkpoint.live.workers import Workers
from fastemb._checkpoint.tools.reshard import copy_table
from fastemb._checks import MAX_INT64, Int64s
from fastemb._door.storage import (
    ABSENT,
    Engine,
    FrozenSection,
    Mapped,
    Mark,
    Snapshot,
    backend_of,
    with_snapshots,
)
from fastemb._errors import CheckpointError
from fastemb._format.chain import History, follow, open_chain
from fastemb._format.draft import Job, report
from fastemb._format.ids import common_ids, state_of
from fastemb._format.json_codec import Json, check_optimizers
from fastemb._format.manifest import Counts, Manifest, SavedTable, read_manifest
from fastemb._format.merge import merged
from fastemb._format.parts import Shard
from fastemb._format.recoding import recode_for_serving
from fastemb._format.spec import ROWS, SectionTensors, Spec, Tensor
from fastemb._format.writer import PartWriter, passes
from fastemb._keys.names import Names
from fastemb._progress import Progress

_MOST_OPEN = 128
_BACKLOG_KEYS = 1 << 20  # enough to keep the workers busy while the next range of keys is sorted
_NO_KEYS = np.empty(0, np.int64)


class _Listing(NamedTuple):
    """What to write of one section."""

    counts: Counts
    removed: Int64s
    in_key_order: Callable[[], Iterable[tuple[Int64s, Int64s]]]  # keys with their rows


def write_shard(obj: Any, job: Job, shard_id: int, num_shards: int) -> Json:
    """Write durable files for `obj`, all from between the same two steps, and describe them."""
    tables, features = take_apart(obj)
    shard = Shard.checked(shard_id, num_shards)
    if job.staging.folder.is_local and job.staging.folder.names() is None:
        raise CheckpointError(
            f"{job.staging.folder}: shard {shard.id} cannot see the checkpoint's staging folder; "
            "every shard must save to one shared file system"
        )
    base = None
    if job.base is not None:
        base = read_manifest(job.base)
        if state_of(base.id) != state_of(job.base_id or ""):
            raise CheckpointError(f"{job.base} was replaced while a delta was being saved on it")
        check_same_tables(tables, features, base)
    backends = {name: _checked(name, backend_of(table), job) for name, table in tables.items()}
    bases = {name: _mark_of(base, name, one) if base else None for name, one in backends.items()}
    engines = {name: one for name, one in backends.items() if isinstance(one, Engine)}
    with contextlib.ExitStack() as stack:
        files = _Files(job, shard, base, list(tables), stack)
        marks = with_snapshots(
            {engine: bases[name] for name, engine in engines.items()},
            lambda taken: files.write(dict(zip(engines, taken, strict=True))),
        )
        for name, backend in backends.items():
            if isinstance(backend, Mapped):
                files.copy(name, backend)
                marks[name] = backend.mark
        files.finish()
    known_ids = common_ids(ids_of_state(b.marks, name, marks[name]) for name, b in backends.items())
    if any(
        backend.serving and backend.serving.name != job.serving for backend in backends.values()
    ):
        known_ids = []  # rows that are rounded twice are not those that the trainer would write
    for name, backend in backends.items():
        backend.marks[job.id, name] = marks[name]
    return report(features, {name: files.saved[name] for name in tables}, known_ids)


def _checked(name: str, backend: Any, job: Job) -> Engine | Mapped:
    if not isinstance(backend, Engine | Mapped):
        raise TypeError(f"the table {name!r} is not in this process, so it must be saved by itself")
    if backend.serving and not job.serving:
        raise ValueError(
            f"the table {name!r} is from a serving checkpoint, so it lacks what an ordinary one "
            f"holds; save it with serving={backend.serving.name!r}"
        )
    return backend


def _mark_of(base: Manifest, name: str, backend: Engine | Mapped) -> Mark:
    if (mark := find_mark(backend.marks, base.id, name)) is None:
        raise CheckpointError(
            f"{base.folder} cannot be the base of this delta: in this process the table {name!r} "
            "was not saved in that state, or loaded from a checkpoint of it. Save a full checkpoint"
        )
    return mark


def _name_bytes(snapshot: Snapshot, listing: _Listing) -> int:
    if not snapshot.options.named:
        return 0
    return sum(snapshot.sections[ROWS].name_bytes(rows) for _, rows in listing.in_key_order())


class _Files:
    """One shard's files. Those written stay open until they are known to be on the disk."""

    def __init__(
        self,
        job: Job,
        shard: Shard,
        base: Manifest | None,
        names: list[str],
        stack: contextlib.ExitStack,
    ) -> None:
        self._job, self._shard, self._base, self._stack = job, shard, base, stack
        self._numbers = {name: number for number, name in enumerate(names)}
        self._histories: dict[str, History] = {}
        self._unfinished: list[tuple[str, Spec, PartWriter, dict[str, int]]] = []
        self.saved: dict[str, SavedTable] = {}

    def write(self, snapshots: dict[str, Snapshot]) -> dict[str, Mark]:
        """Write tables as their snapshots show them, and return their marks."""
        if not self._job.serving:
            check_optimizers({type(s.optimizer) for s in snapshots.values()} - {type(None)})
        specs = {name: self._spec(name, snapshot) for name, snapshot in snapshots.items()}
        listings = {
            name: {s.name: self._list(name, s, snapshots[name]) for s in spec.sections.values()}
            for name, spec in specs.items()
        }
        total = sum(one.counts.stored for own in listings.values() for one in own.values())
        with Progress("saving", total) as progress:
            for name, snapshot in snapshots.items():
                spec, own = specs[name], listings.pop(name)
                counts = {section: listing.counts for section, listing in own.items()}
                name_bytes = _name_bytes(snapshot, own[ROWS])
                writer = self._create(name, spec, counts, snapshot.totals, name_bytes)
                for section, columns in passes(spec, self._job.staging.folder):
                    copier = _Copier(name, snapshot, spec, section, columns, writer)
                    copier.run(own[section.name], progress)
        return {name: snapshot.mark for name, snapshot in snapshots.items()}

    def copy(self, name: str, table: Mapped) -> None:
        job = self._job
        if self._base is None:
            with Progress("saving", table.size()) as progress:
                number = self._numbers[name]
                self.saved[name] = copy_table(name, table.history, job, number, 1, progress.advance)
        else:  # it cannot have changed
            spec = table.spec.for_serving(job.serving) if job.serving else table.spec
            counts = {s: Counts(0, 0, table.saved.sum(s).total) for s in spec.sections}
            self._create(name, spec, counts, table.totals(), 0)

    def finish(self) -> None:
        while self._unfinished:
            name, spec, writer, totals = self._unfinished.pop()
            self.saved[name] = SavedTable(spec, [writer.finish(totals)])

    def _spec(self, name: str, snapshot: Snapshot) -> Spec:
        base, serving = self._base, self._job.serving
        if base and not snapshot.options.matches(base.tables[name].spec.options):
            raise CheckpointError(
                f"{base.folder} cannot be the base of this delta: the table {name!r} has since "
                "taken another seed or initializer. Save a full checkpoint"
            )
        optimizer = None if serving else snapshot.optimizer
        spec = Spec.of(snapshot.options, optimizer, snapshot.step, self._shard.of)
        return spec.for_serving(serving) if serving else spec

    def _create(
        self,
        name: str,
        spec: Spec,
        counts: dict[str, Counts],
        totals: dict[str, int],
        name_bytes: int,
    ) -> PartWriter:
        folder = self._job.staging.folder
        if len(self._unfinished) >= _MOST_OPEN or not folder.is_local:
            self.finish()
        file = self._job.file_name(self._numbers[name], self._shard.id)
        writer = self._stack.enter_context(PartWriter(folder, file, spec, counts, name_bytes))
        self._unfinished.append((name, spec, writer, totals))
        return writer

    def _list(self, name: str, section: SectionTensors, snapshot: Snapshot) -> _Listing:
        frozen = snapshot.sections[section.name]
        if self._base is None:
            return _Listing(Counts(frozen.size, 0, frozen.size), _NO_KEYS, frozen.in_key_order)
        keys, rows, removed = frozen.changes()
        if removed is None:
            removed = self._removed_since(self._base, name, section, frozen)
        return _Listing(
            Counts(len(keys), len(removed), frozen.size), removed, lambda: [(keys, rows)]
        )

    def _removed_since(
        self, base: Manifest, name: str, section: SectionTensors, frozen: FrozenSection
    ) -> Int64s:
        """The table's log no longer reaches back to the base, so ask the chain what that had."""
        if not self._histories:
            self._histories = self._stack.enter_context(open_chain(follow(base), self._shard))
        batches = merged(self._histories[name], section)
        return np.concatenate([_NO_KEYS, *(k[frozen.rows_of(k) == ABSENT] for k, _ in batches)])


class _Copier:
    """One pass over a section of a snapshot, which writes some of its columns."""

    def __init__(
        self,
        name: str,
        snapshot: Snapshot,
        spec: Spec,
        section: SectionTensors,
        columns: tuple[Tensor, ...],
        writer: PartWriter,
    ) -> None:
        self._name, self._spec, self._section, self._writer = name, spec, section, writer
        self._frozen, self._columns = snapshot.sections[section.name], columns
        self._row_format = snapshot.schema.format

    def run(self, listing: _Listing, progress: Progress) -> None:
        section, folder = self._section, self._writer.folder
        if section.removed in self._columns:
            self._writer.write(section.removed, 0, listing.removed)
            return
        entry_size = 8 + sum(self._frozen.columns[c.field].size for c in section.columns)
        size = max(1, folder.piece_bytes // entry_size)
        own = [
            tensor
            for _, tensor in self._spec.tensors
            if tensor in (*section.columns, *self._section.stored_names)
        ]
        is_last_pass = own[-1] in self._columns
        backlog = 1 + _BACKLOG_KEYS // size if folder.is_local else 0
        with Workers(listing.counts.stored * entry_size, backlog=backlog) as workers:
            for keys in workers.results(self._pieces(listing, size)):
                if is_last_pass:
                    self._frozen.is_written_below(min(int(keys[-1]) + 1, MAX_INT64), len(keys))
                    progress.advance(len(keys))
        if is_last_pass:
            self._frozen.is_written_below(MAX_INT64, 0)

    def _pieces(self, listing: _Listing, size: int) -> Iterator[Callable[[], Int64s]]:
        position = 0
        for keys, rows in listing.in_key_order():
            for start in range(0, len(keys), size):
                some = keys[start : start + size]
                if self._section.keys in self._columns:
                    self._writer.write(self._section.keys, position, some)
                if tensors := [
                    tensor for tensor in self._section.stored_names if tensor in self._columns
                ]:
                    names = self._frozen.names(rows[start : start + size])
                    for tensor in tensors:
                        self._writer.write(tensor, position, names)
                yield partial(self._copy, position, some, rows[start : start + size])
                position += len(some)
        assert position == listing.counts.stored

    def _copy(self, position: int, keys: Int64s, rows: Int64s) -> Int64s:
        spec, held = self._spec, self._frozen.columns
        columns = [column for column in self._columns if column in self._section.columns]
        blocks = {c.field: np.empty((len(rows), held[c.field].size), np.uint8) for c in columns}
        if blocks:
            self._frozen.read(rows, blocks)
        for column in columns:
            data = blocks[column.field]
            if spec.serving:
                formats = spec.options.dim, self._row_format, spec.row_format
                data = recode_for_serving(
                    self._name, keys, data, *formats, partial(self._names, rows)
                )
            self._writer.write(column, position, data)
        return keys

    def _names(self, rows: Int64s) -> Names | None:
        return self._frozen.names(rows) if self._section.stored_names else None
