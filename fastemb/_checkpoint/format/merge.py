"""Stream a table out of a chain in key order, holding a bounded slice of each file."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastemb._checkpoint.format.chain import History
from fastemb._checkpoint.format.checksum import Bytes
from fastemb._checkpoint.format.parts import Part, Reader, Shard
from fastemb._checkpoint.format.spec import Column, Section
from fastemb._checks import Float32s, Int64s

_BATCH_BYTES = 8 << 20
_MOST_KEYS = 1 << 17


class Entries(NamedTuple):
    keys: Int64s
    columns: list[Bytes]  # each of shape (keys, bytes)


class _Cursor:
    """A place in one sorted run of stored or removed keys."""

    def __init__(self, part: Part, column: Column, *, removes: bool) -> None:
        self.reader, self._column, self.removes = Reader(part), column, removes
        self.length = part.layout.lengths[column]
        self.start = 0  # of `window` in the run
        self.window = np.empty(0, np.int64)

    @property
    def unread(self) -> int:
        return self.length - self.start - len(self.window)

    def top_up(self, size: int) -> None:
        if (count := min(size - len(self.window), self.unread)) > 0:
            keys = self.reader.read_keys(self._column, self.length - self.unread, count)
            self.window = np.concatenate([self.window, keys])

    def take(self, bound: int, columns: Sequence[Column], shard: Shard) -> Entries:
        count, part = int(self.window.searchsorted(bound, "right")), self.reader.part
        start, keys = self.start, self.window[:count]
        self.start, self.window = start + count, self.window[count:]
        chosen = shard.choose(keys, part.shard)
        data = [
            np.empty(count * c.size, np.uint8)
            if self.removes
            else self.reader.read(c, start, count)
            for c in columns
        ]
        shaped = [block.reshape(count, c.size) for block, c in zip(data, columns, strict=True)]
        return Entries(keys[chosen], [block[chosen] for block in shaped])


def merged(history: History, section: Section, columns: Sequence[Column] = ()) -> Iterator[Entries]:
    """Yield the live keys with their `columns`. Checksums are verified after the last batch."""
    cursors = [
        _Cursor(part, column, removes=column is section.removed)
        for link in history.links[history.start_of(section.name) :]
        for column in (section.removed, section.keys)
        for part in link.parts
        if part.layout.lengths[column]
    ]
    budget = min(_MOST_KEYS, _BATCH_BYTES // (8 + sum(column.size for column in columns)))
    length, found = sum(cursor.length for cursor in cursors), 0
    while cursors:
        for cursor in cursors:
            cursor.top_up(max(budget * cursor.length // length, budget // len(cursors), 1))
        # Every run has shown all its keys up to the least of their windows' ends.
        bound = min((int(c.window[-1]) for c in cursors if c.unread), default=2**63 - 1)
        active = [cursor for cursor in cursors if cursor.window[0] <= bound]
        taken = [cursor.take(bound, columns, history.shard) for cursor in active]
        entries = _newest(taken, [cursor.removes for cursor in active])
        found += len(entries.keys)
        for cursor in active:
            if cursor.start == cursor.length:
                cursor.reader.verify()
                cursors.remove(cursor)
        yield entries
    history.check_total(section.name, found)


def _newest(runs: list[Entries], removes: list[bool]) -> Entries:
    """Keep each key's entry in the last run that has it, unless that run removes it."""
    if removes == [False]:
        return runs[0]
    keys = np.concatenate([run.keys for run in runs])
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    stays = ~np.repeat(removes, [len(run.keys) for run in runs])[order]
    stays[:-1] &= ordered[:-1] != ordered[1:]
    order, blocks = order[stays], zip(*(run.columns for run in runs), strict=True)
    return Entries(ordered[stays], [np.concatenate(block).take(order, axis=0) for block in blocks])


def as_float32(column: Column, data: Bytes) -> Float32s:
    if column.code == "BF16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return data.view(np.float16 if column.code == "F16" else np.float32).astype(np.float32)
