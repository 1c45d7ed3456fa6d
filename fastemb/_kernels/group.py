"""Group a batch's positions by key, with no sort and no atomics.

A stable partition by hash puts the positions into parts, and one thread groups a part in a table
that fits its cache. A hot key would make its part a serial phase, so each part has a twin for the
key that a sample finds most often in it; the twin is one group as it stands. The positions of a
group stay in batch order, so none of this affects results.
"""

from typing import NamedTuple

from fastemb._kernels.hashing import top_bits
from fastemb._kernels.index import ABSENT
from fastemb._kernels.launch import Kernel, kernel, share
from fastemb._kernels.pointers import Pointer, advance, inline

SUM_BLOCK = 256
"""A key's gradients are summed in blocks of this many occurrences, and then the blocks' sums."""

PARTIAL_SPACING = SUM_BLOCK // 2
"""A group with several blocks keeps their sums from row ``start // PARTIAL_SPACING`` on."""

_SAMPLES_PER_PART = 16


class Parts(NamedTuple):
    bits: int  # 2**bits parts, and as many twins after them
    salt: int
    hot_keys: Pointer
    of_position: Pointer
    cursors: Pointer  # for each task, each part's size and then its next free place


class Groups(NamedTuple):
    """Part `p` has its groups, and their positions in `order`, from ``part_starts[p]`` on."""

    part_starts: Pointer
    part_groups: Pointer
    part_absent: Pointer  # groups with no row
    part_blocks: Pointer  # blocks of groups that have several
    keys: Pointer
    rows: Pointer
    counts: Pointer
    ends: Pointer  # a group's positions are order[end - count:end]
    order: Pointer
    blocks: Pointer  # start and end in `order` for each partial sum; equal where unused


@kernel
def pick_hot_keys(task: int, parts: Parts, keys: Pointer, count: int) -> None:
    """Run a majority vote in each part over a sample."""
    votes = parts.cursors
    for part in range(1 << parts.bits):
        votes[part] = 0
        parts.hot_keys[part] = 0
    for sample in range(_SAMPLES_PER_PART << parts.bits):
        key = keys[top_bits(sample, parts.salt, 31) * count >> 31]
        part = top_bits(key, parts.salt, parts.bits)
        if votes[part] == 0:
            parts.hot_keys[part] = key
        votes[part] += 1 if parts.hot_keys[part] == key else -1


@kernel
def count_parts(task: int, tasks: int, parts: Parts, keys: Pointer, count: int) -> None:
    start, stop = share(task, tasks, count)
    sizes = advance(parts.cursors, task * (2 << parts.bits))
    for part in range(2 << parts.bits):
        sizes[part] = 0
    for i in range(start, stop):
        part = top_bits(keys[i], parts.salt, parts.bits)
        part += (keys[i] == parts.hot_keys[part]) << parts.bits
        parts.of_position[i] = part
        sizes[part] += 1


@kernel
def place_parts(task: int, tasks: int, parts: Parts, starts: Pointer, largest: Pointer) -> None:
    """Turn the tasks' sizes into cursors, and find the largest part that needs grouping."""
    total = 0
    largest[0] = 0
    for part in range(2 << parts.bits):
        starts[part] = total
        for cursor in range(part, tasks * (2 << parts.bits), 2 << parts.bits):
            size = parts.cursors[cursor]
            parts.cursors[cursor] = total
            total += size
        if part < 1 << parts.bits:
            largest[0] = max(largest[0], total - starts[part])
    starts[2 << parts.bits] = total


@kernel
def scatter(task: int, tasks: int, parts: Parts, keys: Pointer, count: int, out: Groups) -> None:
    start, stop = share(task, tasks, count)
    cursors = advance(parts.cursors, task * (2 << parts.bits))
    for i in range(start, stop):
        place = cursors[parts.of_position[i]]
        cursors[parts.of_position[i]] = place + 1
        out.keys[place] = keys[i]
        out.order[place] = i


@inline
def _table_bits(size: int) -> int:
    """Size a part's table to be at most half full: collisions cost mispredictions."""
    bits = 4
    while (1 << bits) < 2 * size:
        bits += 1
    return bits


def scratch_size(size: int) -> int:
    """Return the words that a thread needs for a part of `size` positions."""
    return 2 * size + (1 << _table_bits(size))


@inline
def _list_blocks(groups: Groups, start: int, count: int) -> int:
    blocks = (count + SUM_BLOCK - 1) // SUM_BLOCK
    for block in range(blocks):
        partial = start // PARTIAL_SPACING + block
        groups.blocks[2 * partial] = start + block * SUM_BLOCK
        groups.blocks[2 * partial + 1] = start + min((block + 1) * SUM_BLOCK, count)
    return blocks


@inline
def _group_by_hash(
    groups: Groups, start: int, stop: int, salt: int, rows: Pointer, scratch: Pointer
) -> int:
    """Group one part in place and return the end of its groups."""
    size = stop - start
    bits = _table_bits(size)
    group_of, positions = advance(scratch, -start), advance(scratch, size - start)
    table = advance(scratch, 2 * size)
    for slot in range(1 << bits):
        table[slot] = -1
    end = start
    for i in range(start, stop):
        key, position = groups.keys[i], groups.order[i]
        slot = top_bits(key, salt, bits)
        while table[slot] >= 0 and groups.keys[table[slot]] != key:
            slot = (slot + 1) & ((1 << bits) - 1)
        group = table[slot]
        if group < 0:
            table[slot] = group = end
            end += 1
            groups.keys[group] = key
            groups.rows[group] = rows[position]
            groups.counts[group] = 1
        else:
            groups.counts[group] += 1
        group_of[i] = group
        positions[i] = position
    place = start
    for group in range(start, end):
        groups.ends[group] = place
        place += groups.counts[group]
    for i in range(start, stop):
        place = groups.ends[group_of[i]]
        groups.ends[group_of[i]] = place + 1
        groups.order[place] = positions[i]
    return end


def _group_parts(
    part: int,
    worker: int,
    part_bits: int,
    salt: int,
    groups: Groups,
    keys: Pointer,
    rows: Pointer,
    scratch: Pointer,
    scratch_size: int,
) -> None:
    start, stop = groups.part_starts[part], groups.part_starts[part + 1]
    end = start
    if part_bits == 0:  # one part, which nothing has scattered
        for i in range(start, stop):
            groups.keys[i], groups.order[i] = keys[i], i
    if part < 1 << part_bits:
        own_scratch = advance(scratch, worker * scratch_size)
        end = _group_by_hash(groups, start, stop, salt, rows, own_scratch)
    elif stop > start:
        end += 1
        groups.rows[start] = rows[groups.order[start]]
        groups.counts[start] = stop - start
        groups.ends[start] = stop
    absent = blocks = 0
    for group in range(start, end):
        absent += groups.rows[group] == ABSENT
        count = groups.counts[group]
        if count > SUM_BLOCK:
            blocks += _list_blocks(groups, groups.ends[group] - count, count)
    groups.part_groups[part] = end - start
    groups.part_absent[part] = absent
    groups.part_blocks[part] = blocks


group_parts = Kernel(_group_parts, per_worker=True)


@kernel
def list_groups(part: int, groups: Groups, absent_only: bool, out: Pointer, keys: Pointer) -> None:
    """List the numbers and keys of all groups, or of those with no row."""
    sizes = groups.part_absent if absent_only else groups.part_groups
    place = 0
    for earlier in range(part):
        place += sizes[earlier]
    start = groups.part_starts[part]
    for group in range(start, start + groups.part_groups[part]):
        if not absent_only or groups.rows[group] == ABSENT:
            out[place] = group
            keys[place] = groups.keys[group]
            place += 1


@inline
def piece_of_groups(groups: Groups, task: int, pieces: int) -> tuple[int, int]:
    """Return the groups of `task` when each part is cut into `pieces` tasks."""
    part = task // pieces
    start, stop = share(task % pieces, pieces, groups.part_groups[part])
    return groups.part_starts[part] + start, groups.part_starts[part] + stop
