"""Stream a chain into other files, without making a table of it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from fastemb._checkpoint.format.chain import History, follow, open_chain
from fastemb._checkpoint.format.draft import Draft, Job, report
from fastemb._checkpoint.format.manifest import (
    Counts,
    Entry,
    SavedTable,
    check_folder,
    read_manifest,
)
from fastemb._checkpoint.format.merge import merged
from fastemb._checkpoint.format.parts import Writer, lay_out_part
from fastemb._checkpoint.format.spec import ROWS, Section
from fastemb._checkpoint.progress import Progress
from fastemb._checks import check_int
from fastemb._sharding import shard_of

MAX_SHARDS = 4096
_MOST_OPEN = 256  # more shards than this take further passes


def reshard(source: Any, target: Any, num_shards: int | None = None) -> None:
    """Write the chain that ends at `source` as one full checkpoint, by default with its shards."""
    manifest = read_manifest(check_folder("source", source))
    wanted = manifest.num_shards if num_shards is None else num_shards
    shards = check_int("num_shards", wanted, low=1, high=MAX_SHARDS)
    rows = sum(table.sum(ROWS).total for table in manifest.tables.values())
    with (
        open_chain(follow(manifest)) as histories,
        Draft(target, metadata=manifest.metadata, checkpoint_id=manifest.id) as draft,
        Progress("resharding", rows) as progress,
    ):
        tables = {
            name: copy_table(history, draft.job, number, shards, progress.advance)
            for number, (name, history) in enumerate(histories.items())
        }
        draft.publish([report(manifest.features, tables)])


def copy_table(
    history: History, job: Job, number: int, num_shards: int, advance: Callable[[int], None]
) -> SavedTable:
    spec, saved = history.spec, history.links[-1].saved
    sizes = {name: _shard_sizes(history, s, num_shards) for name, s in spec.sections.items()}
    counts = [{name: Counts(n[s], 0, n[s]) for name, n in sizes.items()} for s in range(num_shards)]
    entries = []
    for first in range(0, num_shards, _MOST_OPEN):
        shards = range(first, min(first + _MOST_OPEN, num_shards))
        files = {shard: job.file_name(number, shard) for shard in shards}
        with contextlib.ExitStack() as stack:
            writers = {
                shard: stack.enter_context(
                    Writer(os.path.join(job.staging, file), lay_out_part(file, spec, counts[shard]))
                )
                for shard, file in files.items()
            }
            for section in spec.sections.values():
                _deal(history, section, writers, num_shards, advance)
            entries += [
                Entry(file, counts[shard], saved.totals(shard, num_shards), writers[shard].finish())
                for shard, file in files.items()
            ]
    return SavedTable(spec, entries)


def _shard_sizes(history: History, section: Section, num_shards: int) -> list[int]:
    sizes = np.zeros(num_shards, np.int64)
    for keys, _ in merged(history, section):
        sizes += np.bincount(shard_of(keys, num_shards), minlength=num_shards)
    return [int(size) for size in sizes]


def _deal(
    history: History,
    section: Section,
    writers: dict[int, Writer],
    num_shards: int,
    advance: Callable[[int], None],
) -> None:
    written = dict.fromkeys(writers, 0)
    for keys, blocks in merged(history, section, section.columns):
        shards = shard_of(keys, num_shards)
        for shard, writer in writers.items():
            chosen = np.flatnonzero(shards == shard)
            writer.write(section.keys, written[shard], keys[chosen])
            for column, block in zip(section.columns, blocks, strict=True):
                writer.write(column, written[shard], block.take(chosen, axis=0))
            written[shard] += len(chosen)
            advance(len(chosen) if section.name == ROWS else 0)
