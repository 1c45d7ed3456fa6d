"""Find each part's distinct keys, with no sort and no atomics, in a table that fits the cache."""

from typing import NamedTuple

import numpy as np
from numba import int64

from fastemb._kernels.launch import Kernel, kernel, share
from fastemb._kernels.partition import (
    NO_ROW,
    copy_entry,
    key_at,
    row_at,
    set_row,
    set_source,
    source_at,
)
from fastemb._kernels.pointers import Pointer, advance, inline

SCRATCH_LISTS = 4


class Groups(NamedTuple):
    """A batch by distinct key. Part `p` has its groups first in its range of entries."""

    part_starts: Pointer
    part_groups: Pointer
    part_absent: Pointer  # groups with no row
    entries: Pointer
    counts: Pointer
    scales: Pointer  # of each entry's gradient
    has_scales: bool


@inline
def _table_bits(size: int) -> int:
    """Keep a part's table sparse, since each collision costs a misprediction."""
    bits, slots = 4, (4 if size < 1 << 16 else 2) * size
    while (1 << bits) < slots:
        bits += 1
    return bits


def scratch_size(size: int) -> int:
    """Return the words that a thread needs for any part of up to `size` positions."""
    return SCRATCH_LISTS * (size + 1) + max(1 << _table_bits(size), min(8 * size, 1 << 18))


@inline
def find_repeats(
    entries: Pointer, counts: Pointer, size: int, multiplier: int, scratch: Pointer
) -> tuple[Pointer, Pointer, Pointer, int]:
    """Return the first entry with each entry's key; the entries that are first; those that are
    not; and how many are not. No branch depends on which is which, as it would mispredict.
    """
    first_of, firsts = scratch, advance(scratch, size + 1)
    repeats, table = advance(scratch, 2 * (size + 1)), advance(scratch, SCRATCH_LISTS * (size + 1))
    bits = _table_bits(size)
    shift, mask = np.uint64(64 - bits), (1 << bits) - 1
    for slot in range(mask + 1):
        table[slot] = size
    for i in range(size):
        key = key_at(entries, i)
        # One multiplication will do, since the part is already a random choice of the keys.
        slot = int64((np.uint64(key) * np.uint64(multiplier)) >> shift)
        first = min(table[slot], i)
        while key_at(entries, first) != key:
            slot = (slot + 1) & mask
            first = min(table[slot], i)
        table[slot] = first_of[i] = first
    distinct = 0
    for i in range(size):
        firsts[distinct] = repeats[i - distinct] = i
        distinct += first_of[i] == i
        counts[i] = 1
    return first_of, firsts, repeats, size - distinct


@inline
def keep_firsts(groups: Groups, part: int, firsts: Pointer, distinct: int) -> None:
    """Move a part's first entries to its front, as its groups."""
    start, absent = groups.part_starts[part], 0
    for group in range(start, start + distinct):
        first = start + firsts[group - start]
        absent += row_at(groups.entries, first) == NO_ROW
        copy_entry(groups.entries, group, groups.entries, first)
        groups.counts[group] = groups.counts[first]
        if groups.has_scales:
            groups.scales[group] = groups.scales[first]
    groups.part_groups[part], groups.part_absent[part] = distinct, absent


def _group_in_order(
    part: int,
    worker: int,
    groups: Groups,
    multiplier: int,
    scratch: Pointer,
    scratch_words: int,
    last_wins: bool,
    spare: Pointer,
    spare_scales: Pointer,
) -> None:
    """Group with no sums. Either each group takes its last source, or the repeats follow the
    groups in batch order, each with its group's number in place of a row.
    """
    start = groups.part_starts[part]
    size = groups.part_starts[part + 1] - start
    entries, counts = advance(groups.entries, 2 * start), advance(groups.counts, start)
    own = advance(scratch, worker * scratch_words)
    first_of, firsts, repeats, repeated = find_repeats(entries, counts, size, multiplier, own)
    group_of = advance(own, 3 * (size + 1))
    for group in range(size - repeated):
        group_of[firsts[group]] = start + group
    for j in range(repeated):
        first = first_of[repeats[j]]
        counts[first] += 1
        if last_wins:
            set_source(entries, first, source_at(entries, repeats[j]))
        else:
            copy_entry(spare, start + j, entries, repeats[j])
            set_row(spare, start + j, group_of[first])
            if groups.has_scales:
                spare_scales[start + j] = groups.scales[start + repeats[j]]
    keep_firsts(groups, part, firsts, size - repeated)
    for j in range(0 if last_wins else repeated):
        copy_entry(entries, size - repeated + j, spare, start + j)
        if groups.has_scales:
            groups.scales[start + size - repeated + j] = spare_scales[start + j]


group_in_order = Kernel(_group_in_order, per_worker=True)


@kernel
def list_groups(part: int, groups: Groups, absent_only: bool, out: Pointer, keys: Pointer) -> None:
    """List the numbers and keys of all groups, or of those with no row."""
    sizes = groups.part_absent if absent_only else groups.part_groups
    place = 0
    for earlier in range(part):
        place += sizes[earlier]
    group, stop = groups.part_starts[part], place + sizes[part]
    while place < stop:
        out[place], keys[place] = group, key_at(groups.entries, group)
        place += (not absent_only) | (row_at(groups.entries, group) == NO_ROW)
        group += 1


@kernel
def number_positions(part: int, groups: Groups, out: Pointer) -> None:
    """After `group_in_order` has kept the repeats, give each position its group's place in the
    order of `list_groups`.
    """
    start, listed = groups.part_starts[part], 0
    for earlier in range(part):
        listed += groups.part_groups[earlier]
    for i in range(start, groups.part_starts[part + 1]):
        group = i if i < start + groups.part_groups[part] else row_at(groups.entries, i)
        out[source_at(groups.entries, i)] = listed + group - start


@inline
def groups_of(groups: Groups, task: int, pieces: int) -> tuple[int, int]:
    """Return the groups of `task` when each part is cut into `pieces` tasks."""
    part = task // pieces
    start, stop = share(task % pieces, pieces, groups.part_groups[part])
    return groups.part_starts[part] + start, groups.part_starts[part] + stop
