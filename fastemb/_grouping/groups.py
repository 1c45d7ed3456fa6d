"""Group each part by key, with no sort and no atomics.

Most keys come once, and their gradients are used where they lie. Those of the others are *terms*,
each of which is given the row of a small buffer that it is added to.
"""

from collections.abc import Callable

import numpy as np

from fastemb._grouping.joining import Joined
from fastemb._grouping.parts import (
    FIRSTS,
    LEADERS,
    OTHERS,
    RANKS,
    SINGLES,
    TALLIES,
    Parts,
    deal,
    find_repeats,
    key_at,
    list_of,
    row_at,
    source_at,
)
from fastemb._jit import (
    Crew,
    FloatPtr,
    Int32Ptr,
    Int64Ptr,
    Struct,
    Task,
    advance,
    call,
    cell,
    fetch_add,
    inline,
    kernel,
    null,
    share,
    struct,
)
from fastemb._memory.workspace import Workspace, is_short, take_floats, take_int32s, take_int64s
from fastemb._records.reading import Finder
from fastemb._records.schema import ABSENT

_GROUPED_PART = 1024  # keys that came distinct

SUM_BLOCK = 256
"""A key's gradients are added in batch order within blocks of so many of its own, and then the
blocks in order. That depends on nothing else in the batch, and lets threads share a key."""


@struct
class Groups(Struct):
    """A batch by distinct key. Part `p` has ``sizes[p]`` groups, from ``starts[p]`` on.

    The first ``singles[p]`` are keys that came once. The terms of the others lie in batch order,
    from ``starts[p] + singles[p]`` up to the next part's start.
    """

    parts: int
    starts: Int64Ptr
    sizes: Int64Ptr
    keys: Int64Ptr
    rows: Int64Ptr
    occurrences: Int64Ptr
    absent: int  # groups with no row
    spare: Int64Ptr  # two words for each group that grouping is done with, or null
    joined: Joined  # has the gradients
    one_by_one: bool  # terms are not summed
    singles: Int64Ptr
    sources: Int32Ptr  # for each single and each term: its row of the gradients
    scales: FloatPtr  # likewise, or null
    targets: Int32Ptr  # for each term: its block's row of the sums, or if one by one, its group
    blocks: Int32Ptr  # for each group with terms, and for one after: the row of its first block
    group_hot_part: Callable[["Groups", Parts, int], None]
    # These are for `runs`.
    add_terms: Callable[["Groups", int, int, FloatPtr], None]
    share_hot_keys: Callable[[Crew, "Groups", Workspace], None]
    buffers: FloatPtr
    buffer_size: int  # for each thread
    sums: FloatPtr  # of the hot keys that threads have shared
    summed: Int64Ptr  # for each part: -1, or the row of `sums` at which its blocks begin


@kernel
def group_hot_part(groups: Groups, parts: Parts, part: int) -> None:
    start, stop, entries = parts.starts[part], parts.starts[part + 1], parts.entries
    sources, targets, is_summed = groups.sources, groups.targets, not groups.one_by_one
    groups.sizes[part], groups.singles[part] = stop > start, stop == start + 1
    if stop > start:
        groups.keys[start], groups.rows[start] = key_at(entries, start), row_at(entries, start)
        groups.occurrences[start] = stop - start
    if stop > start + 1:
        groups.blocks[start], groups.blocks[start + 1] = 0, -((start - stop) // SUM_BLOCK)
    for i in range(start, stop):
        sources[i] = source_at(entries, i)
        targets[i] = (i - start) // SUM_BLOCK if is_summed else start
    if parts.scales:
        for i in range(start, stop):
            groups.scales[i] = parts.scales[i]
    if groups.joined.occurrences and stop > start:
        groups.occurrences[start] = 0
        for i in range(start, stop):
            groups.occurrences[start] += groups.joined.occurrences[sources[i]]


@inline
def _group_ordinary_part(groups: Groups, parts: Parts, part: int, worker: int) -> None:
    start = parts.starts[part]
    size, entries = parts.starts[part + 1] - start, advance(parts.entries, 2 * start)
    keys, rows = advance(groups.keys, start), advance(groups.rows, start)
    occurrences, sources = advance(groups.occurrences, start), advance(groups.sources, start)
    targets, blocks = advance(groups.targets, start), advance(groups.blocks, start)
    find_repeats(parts, part, worker)
    firsts, ranks = list_of(parts, worker, FIRSTS), list_of(parts, worker, RANKS)
    tallies, singles = list_of(parts, worker, TALLIES), list_of(parts, worker, SINGLES)
    others, leaders = list_of(parts, worker, OTHERS), list_of(parts, worker, LEADERS)
    alone = repeated = 0
    for i in range(size):
        tally = tallies[i]
        singles[alone] = others[i - alone] = leaders[repeated] = i
        alone += tally == 1
        repeated += tally > 1
    groups.singles[part], groups.sizes[part] = alone, alone + repeated
    for group in range(alone):
        i = singles[group]
        keys[group], rows[group] = key_at(entries, i), row_at(entries, i)
        occurrences[group], sources[group] = 1, source_at(entries, i)
    block, is_summed = 0, not groups.one_by_one
    for group in range(alone, alone + repeated):  # a leader's tally becomes its group
        i = leaders[group - alone]
        keys[group], rows[group] = key_at(entries, i), row_at(entries, i)
        occurrences[group], blocks[group] = tallies[i], block
        block += -(-tallies[i] // SUM_BLOCK)
        tallies[i] = group
    if repeated:
        blocks[alone + repeated] = block
    for term in range(alone, size):
        i = others[term - alone]
        group = tallies[firsts[i]]
        sources[term] = source_at(entries, i)
        targets[term] = blocks[group] + ranks[i] // SUM_BLOCK if is_summed else start + group
    if parts.scales:
        for term in range(size):
            i = singles[term] if term < alone else others[term - alone]
            groups.scales[start + term] = parts.scales[start + i]
    given = groups.joined.occurrences
    if given:
        for term in range(size):
            group = term if term < alone else tallies[firsts[others[term - alone]]]
            occurrences[group] += given[sources[term]] - 1


@kernel
def _group_parts(task: Task, groups: Groups, parts: Parts) -> None:
    absent, rows = 0, groups.rows
    for part in range(task.first, task.last):
        groups.summed[part] = -1
        if part & 1:
            call(groups.group_hot_part, groups, parts, part)
        else:
            _group_ordinary_part(groups, parts, part, task.worker)
        for group in range(parts.starts[part], parts.starts[part] + groups.sizes[part]):
            absent += rows[group] == ABSENT
    if absent:
        fetch_add(cell(groups, "absent"), absent)


@inline
def _take_parts(groups: Groups, count: int, workspace: Workspace) -> None:
    groups.parts, groups.sizes = count, take_int64s(workspace, count)
    groups.singles, groups.summed = take_int64s(workspace, count), take_int64s(workspace, count)


@inline
def _take_as_grouped(groups: Groups, workspace: Workspace) -> bool:
    count, sources, rows = groups.joined.count, groups.sources, groups.rows
    _take_parts(groups, 1 + count // _GROUPED_PART, workspace)
    groups.starts = take_int64s(workspace, groups.parts + 1)
    if is_short(workspace):
        return False
    groups.occurrences, groups.starts[0], absent = groups.joined.occurrences, 0, 0
    for part in range(groups.parts):
        groups.starts[part + 1] = stop = count * (part + 1) // groups.parts
        groups.sizes[part] = groups.singles[part] = stop - groups.starts[part]
        groups.summed[part] = -1
    for i in range(count):
        sources[i] = i
        absent += rows[i] == ABSENT
    groups.absent = absent
    return True


@inline
def group(crew: Crew, groups: Groups, parts: Parts, finder: Finder, workspace: Workspace) -> bool:
    """Group the batch in ``groups.joined``, and return whether there was room for it."""
    joined, count = groups.joined, groups.joined.count
    groups.keys, groups.rows, groups.absent = finder.keys, finder.rows, 0
    groups.sources, groups.spare = take_int32s(workspace, count), null(np.int64)
    groups.scales = take_floats(workspace, count) if joined.scales else null(np.float32)
    if joined.is_distinct:
        return _take_as_grouped(groups, workspace)
    groups.occurrences = take_int64s(workspace, count)
    groups.targets = take_int32s(workspace, count)
    if not deal(crew, parts, joined, finder, workspace):
        return False
    _take_parts(groups, parts.count, workspace)
    if is_short(workspace):
        return False
    groups.starts, groups.blocks = parts.starts, parts.ranks  # dealing is done with those
    share(crew, _group_parts, parts.count, 2, groups, parts)
    groups.spare = parts.entries
    return True
