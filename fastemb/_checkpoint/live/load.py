"""Make tables from a checkpoint. No caller sees one until all its checksums have matched."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from fastemb._checkpoint.format.chain import History, Link, follow, open_chain, read_latest
from fastemb._checkpoint.format.json_codec import Classes, Json, check_optimizers
from fastemb._checkpoint.format.manifest import Manifest, read_manifest
from fastemb._checkpoint.format.parts import Reader, Shard
from fastemb._checkpoint.format.spec import ROWS, Section
from fastemb._checkpoint.format.storage import locate
from fastemb._checkpoint.live.mapped import MappedTable
from fastemb._checkpoint.live.marks import directories, set_mark
from fastemb._checkpoint.live.named_tables import Features, put_together
from fastemb._checkpoint.live.records import Blocks
from fastemb._checkpoint.live.workers import Workers
from fastemb._checkpoint.progress import Progress
from fastemb._checks import Int64s
from fastemb._tables.collection import Collection
from fastemb._errors import CheckpointError
from fastemb._kernels.index import ABSENT
from fastemb._kernels.launch import commit
from fastemb._store.directory import NOTHING
from fastemb._store.store import Store, plan_erase
from fastemb._tables.table import Table

_BACKLOG = 16


@dataclasses.dataclass(frozen=True)
class Description:
    """A checkpoint without its contents. `tables` gives the arguments of each `Table`."""

    path: str
    id: str
    num_shards: int
    features: Features
    tables: dict[str, dict[str, Any]]
    metadata: Json


def describe(path: Any, *, optimizers: Any = (), storage_options: Any = None) -> Description:
    last = follow(read_manifest(locate("path", path, storage_options)))[-1]
    tables = _table_arguments(last, check_optimizers(optimizers))
    return Description(
        str(last.folder), last.id, last.num_shards, last.features, tables, last.metadata
    )


def _table_arguments(manifest: Manifest, custom: Classes) -> dict[str, dict[str, Any]]:
    return {n: t.spec.table_arguments(custom, manifest.path) for n, t in manifest.tables.items()}


def load_mapped(
    path: Any, *, optimizers: Any = (), storage_options: Any = None
) -> Table | Collection:
    custom, folder = check_optimizers(optimizers), locate("path", path, storage_options)
    if not folder.is_local:
        raise ValueError(
            f"mmap=True needs a local folder, but path is the URL {folder}. Load it without, or "
            f"first copy it with: fastemb reshard {folder} FOLDER"
        )

    def read(manifest: Manifest) -> Table | Collection:
        _refuse_serving(manifest)
        with open_chain(follow(manifest), mapped=True) as histories:
            tables: dict[str, Table] = {n: MappedTable(h, custom) for n, h in histories.items()}
        for name, table in tables.items():
            set_mark(table._store, manifest.id, name)
        return put_together(tables, manifest.features)

    return read_latest(folder, read)


def load_shard(
    path: Any,
    shard_id: int,
    num_shards: int,
    *,
    optimizers: Any = (),
    storage_options: Any = None,
    expected_id: str | None = None,
) -> Table | Collection:
    """Load the keys that `shard_of` puts in one shard, however the files are sharded."""
    shard = Shard.checked(shard_id, num_shards)
    read = partial(_load, shard, check_optimizers(optimizers), expected_id)
    return read_latest(locate("path", path, storage_options), read)


def _load(
    shard: Shard, custom: Classes, expected_id: str | None, manifest: Manifest
) -> Table | Collection:
    if expected_id not in (None, manifest.id):
        raise CheckpointError(f"{manifest.folder} was replaced while its shards were loading")
    _refuse_serving(manifest)
    arguments = _table_arguments(manifest, custom)
    with open_chain(follow(manifest), shard) as histories:
        parts = [part for history in histories.values() for part in history.parts]
        total = sum(counts.stored for part in parts for counts in part.entry.counts.values())
        tables = {name: Table(**given) for name, given in arguments.items()}
        with Progress("loading", total) as progress:
            for name, table in tables.items():
                _replay(table._store, name, histories[name], progress)
    return put_together(tables, manifest.features)


def _refuse_serving(manifest: Manifest) -> None:
    if manifest.serving:
        raise CheckpointError(f"{manifest.folder}: a serving checkpoint cannot be loaded yet")


def _replay(store: Store, name: str, history: History, progress: Progress) -> None:
    """Apply each link in turn and mark it, so that any of them can be a delta's base."""
    sections = history.spec.sections.values()
    starts = {section.name: history.start_of(section.name) for section in sections}
    for number, link in enumerate(history.links):
        for section in sections:
            if number >= starts[section.name]:
                _Filler(store, section, history.shard, progress).apply(link)
        store.step = link.saved.spec.step
        set_mark(store, link.manifest.id, name)
    store.set_totals(**history.links[-1].saved.totals(*history.shard))
    for section_name, directory in directories(store).items():
        history.check_total(section_name, len(directory))


class _Filler:
    """Applies one link to one section. This thread indexes keys while workers fill records."""

    def __init__(self, store: Store, section: Section, shard: Shard, progress: Progress) -> None:
        self._store, self._section, self._shard, self._progress = store, section, shard, progress
        self._directory = directories(store)[section.name]
        self._all_new = not len(self._directory)
        self._size = section.entry_size

    def apply(self, link: Link) -> None:
        readers, section = [Reader(part) for part in link.parts], self._section
        for reader in readers:
            for start, count in reader.pieces(section.removed, self._size):
                removed = reader.read_keys(section.removed, start, count)
                commit(plan_erase(self._directory, removed, 1))
        stored = sum(part.layout.lengths[section.keys] for part in link.parts)
        with Workers(stored * section.entry_size, backlog=_BACKLOG) as workers:
            if self._all_new:
                self._reserve(
                    link.saved.sum(section.name).stored // self._shard.of, stored, workers
                )
            for reader in readers:
                for start, count in reader.pieces(section.keys, self._size):
                    self._add(reader, start, count, workers)
                    self._progress.advance(count)
        for reader in readers:
            reader.verify()

    def _reserve(self, count: int, most: int, workers: Workers) -> None:
        """Make room for `count` more keys, but no more than the files can hold."""
        store, count = self._store, min(count, most)
        if self._section.name != ROWS:
            self._directory.reserve(count, 1)
            return
        if store.rows.rows_after_adding(count) * store.layout.stride > len(store.records.array):
            workers.drain()  # the records may move
        store.reserve(count, 1)

    def _add(self, reader: Reader, start: int, count: int, workers: Workers) -> None:
        section, directory = self._section, self._directory
        keys = reader.read_keys(section.keys, start, count)
        chosen = self._shard.choose(keys, reader.part.shard)
        keys = keys[chosen]
        rows = self._rows_for(keys, workers)
        calls = directory.plan_stamp(rows)
        if section.usage:
            counts, steps = (reader.read_tallies(c, start, count)[chosen] for c in section.usage)
            calls += directory.plan_usage(rows, keys, counts, steps, 1)
        commit(calls)
        if section.record:
            workers.submit(self._fill, reader, start, count, chosen, rows, workers)

    def _rows_for(self, keys: Int64s, workers: Workers) -> Int64s:
        directory = self._directory
        rows = np.empty_like(keys) if self._all_new else directory.find(keys, 1)
        is_new = slice(None) if self._all_new else rows == ABSENT
        added = keys[is_new]
        self._reserve(len(added), len(added), workers)
        rows[is_new], calls = directory.plan_change(added, NOTHING, NOTHING, 1)
        commit(calls)
        return rows

    def _fill(
        self,
        reader: Reader,
        start: int,
        count: int,
        chosen: Int64s | slice,
        rows: Int64s,
        workers: Workers,
    ) -> None:
        store, columns = self._store, self._section.record
        blocks = Blocks(columns, len(rows), np.empty(Blocks.size(columns, len(rows)), np.uint8))
        for column, block in blocks.items:
            reader.read_chosen(column, start, count, chosen, block)
        blocks.plan_copy(store.records.array, store.layout, rows, store=True)()
