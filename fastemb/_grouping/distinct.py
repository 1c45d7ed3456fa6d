"""Number a batch's distinct keys, outside any step."""

from typing import NamedTuple

import numpy as np

from fastemb._checks import Int64s
from fastemb._grouping.few_keys import FEW, number_few_keys
from fastemb._grouping.joining import Joined, join
from fastemb._grouping.parts import FIRSTS, TALLIES, Parts, cut_batch, deal, find_repeats, list_of
from fastemb._jit import (
    BytePtr,
    Crew,
    Int32Ptr,
    Int64Ptr,
    Kernel,
    Struct,
    Task,
    advance,
    kernel,
    prefetch,
    share,
    struct,
    threads_for,
)
from fastemb._memory.buffers import Buffers
from fastemb._memory.workspace import Workspace, take_int32s, take_int64s
from fastemb._records.batch import MAX_BATCH, bare_feature
from fastemb._records.reading import Finder, keys_are_rows

_AHEAD = 32


class Distinct(NamedTuple):
    keys: Int64s  # in order of first occurrence
    counts: Int64s
    places: np.ndarray  # int32: each given key's place in `keys`


def check_batch_size(count: int) -> None:
    if count > MAX_BATCH:
        raise ValueError(f"ids must hold at most {MAX_BATCH:,} keys a call, got {count:,}")


@struct
class _Numbering(Struct):
    parts: Parts
    finder: Finder
    # For each entry: its key's first entry. That one has minus the key's count, and then its place.
    links: Int32Ptr
    firsts_before: Int64Ptr  # each chunk
    keys: Int64Ptr
    counts: Int64Ptr
    index: Int32Ptr


@kernel
def _link_entries(task: Task, numbering: _Numbering) -> None:
    parts = numbering.parts
    for part in range(task.first, task.last):
        start = parts.starts[part]
        size, links = parts.starts[part + 1] - start, advance(numbering.links, start)
        if part & 1 or not size:
            for i in range(size):
                links[i] = start if i else -size
            continue
        find_repeats(parts, part, task.worker)
        firsts, tallies = list_of(parts, task.worker, FIRSTS), list_of(parts, task.worker, TALLIES)
        for i in range(size):
            links[i] = -tallies[i] if tallies[i] else start + firsts[i]


@kernel
def _number_chunks(task: Task, numbering: _Numbering, count: int, phase: int) -> None:
    """Count each chunk's first occurrences; then number them; then number the repeats."""
    chunks, entry_of, given = numbering.parts.chunks, numbering.parts.ranks, numbering.finder.keys
    links, index = numbering.links, numbering.index
    for chunk in range(task.first, task.last):
        first, last = count * chunk // chunks, count * (chunk + 1) // chunks
        if phase == 0:
            positions, found = advance(numbering.finder.rows, first), 0
            for i in range(first, last):
                prefetch(links, entry_of[min(i + _AHEAD, last - 1)])
                link = links[entry_of[i]]
                index[i], positions[found] = entry_of[i] if link < 0 else link, i
                found += link < 0
            numbering.firsts_before[chunk + 1] = found
        elif phase == 1:
            positions = advance(numbering.finder.rows, first)
            before = numbering.firsts_before[chunk]
            found = numbering.firsts_before[chunk + 1] - before
            keys, counts = advance(numbering.keys, before), advance(numbering.counts, before)
            for j in range(found):
                prefetch(links, index[positions[min(j + _AHEAD, found - 1)]])
                entry = index[positions[j]]
                keys[j], counts[j], links[entry] = given[positions[j]], -links[entry], before + j
        else:
            for i in range(first, last):
                prefetch(links, index[min(i + _AHEAD, last - 1)])
                index[i] = links[index[i]]


@kernel
def _find_distinct(
    crew: Crew, numbering: _Numbering, joined: Joined, features: BytePtr, workspace: Workspace
) -> int:
    parts, finder, workspace.used = numbering.parts, numbering.finder, 0
    if not join(crew, joined, features, finder, workspace, 0):
        return -1
    numbering.links = take_int32s(workspace, joined.count)
    numbering.firsts_before = before = take_int64s(workspace, 8 * crew.helpers + 9)
    if not deal(crew, parts, joined, finder, workspace):
        return -1
    share(crew, _link_entries, parts.count, 2, numbering)
    share(crew, _number_chunks, parts.chunks, 1, numbering, joined.count, 0)
    before[0] = 0
    for chunk in range(parts.chunks):
        before[chunk + 1] += before[chunk]
    for phase in range(1, 3):
        share(crew, _number_chunks, parts.chunks, 1, numbering, joined.count, phase)
    return before[parts.chunks]


class _Scratch:
    def __init__(self) -> None:
        self.workspace, self.parts = Workspace(), Parts()
        self.finder = Finder(kernel=keys_are_rows)  # with no table, any numbers do

    def finder_for(self, count: int) -> Finder:
        self.finder.link()
        if count > self.finder.capacity:
            self.finder.make_room(count + count // 8)
        return self.finder


class Grouper:
    """Keeps the memory of one grouping for the next. Any thread may use it."""

    _MOST_KEPT = 256 << 20  # bytes

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._idle: list[_Scratch] = []
        self._last_had_few = True  # distinct keys; only speed depends on this

    def clear(self) -> None:
        self.buffers.clear()
        self._idle = []

    def distinct(self, keys: Int64s) -> Distinct:
        """Hashing takes half the time of dealing into parts, but twice it for a million keys."""
        count, empty = keys.size, self.buffers.empty
        scratch, found = self._scratch_for(count), empty((2, count), np.int64)
        index, size = empty(keys.shape, np.int32), 0
        if count <= FEW or self._last_had_few:
            arguments = keys, count, scratch.parts.salt, found[0], found[1], index
            size = self._run(scratch, number_few_keys, count // 3, *arguments)
        if count and not size:
            scratch.parts.cut = cut_batch
            numbering = _Numbering(parts=scratch.parts, finder=scratch.finder_for(count))
            numbering.set(keys=found[0], counts=found[1], index=index)
            feature = np.frombuffer(bare_feature(0, keys), np.uint8)
            size = self._run(scratch, _find_distinct, 2 * count, numbering, Joined(), feature)
        self._last_had_few = size <= FEW
        self._keep(scratch)
        return Distinct(found[0, :size], found[1, :size], index)

    def _scratch_for(self, count: int) -> _Scratch:
        check_batch_size(count)
        try:
            return self._idle.pop()
        except IndexError:
            return _Scratch()

    def _keep(self, scratch: _Scratch) -> None:
        if scratch.workspace.used <= self._MOST_KEPT:
            self._idle = [scratch]

    def _run(self, scratch: _Scratch, native: Kernel, work: int, *arguments: object) -> int:
        while (size := native(threads_for(work), *arguments, scratch.workspace)) < 0:
            scratch.workspace.grow(scratch.finder.capacity)
        return size
