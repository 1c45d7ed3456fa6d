"""What a table notes about each row: when it changed and, for policies, how it has been used."""

from fastemb._kernels.group import Groups, groups_of
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.partition import NO_ROW, row_at
from fastemb._kernels.pointers import Pointer, advance, prefetch

KEY, COUNT, LAST_STEP = range(3)
USAGE_FIELDS = 3
FREE = -1
"""The count of a row that no key holds."""

AHEAD = 16


@kernel
def set_usage(
    task: int,
    tasks: int,
    usage: Pointer,
    rows: Pointer,
    keys: Pointer,
    counts: Pointer,
    last_steps: Pointer,
    count: int,
) -> None:
    first, last = share(task, tasks, count)
    for i in range(first, last):
        if i + AHEAD < last:
            prefetch(usage, rows[i + AHEAD] * USAGE_FIELDS + COUNT)
        entry = advance(usage, rows[i] * USAGE_FIELDS)
        entry[KEY] = keys[i]
        entry[COUNT] = counts[i]
        entry[LAST_STEP] = last_steps[i]


@kernel
def note_step(
    task: int,
    pieces: int,
    groups: Groups,
    usage: Pointer,
    has_usage: bool,
    step: int,
    stamps: Pointer,
    epoch: int,
) -> None:
    """Count the groups' occurrences and stamp their rows. An `epoch` of 0 means no stamps."""
    first, last = groups_of(groups, task, pieces)
    for group in range(first, last):
        if group + AHEAD < last:
            coming = row_at(groups.entries, group + AHEAD)
            if has_usage:
                prefetch(usage, coming * USAGE_FIELDS + COUNT)
                prefetch(usage, coming * USAGE_FIELDS + LAST_STEP)
            if epoch:
                prefetch(stamps, coming)
        row = row_at(groups.entries, group)
        if row != NO_ROW and has_usage:
            entry = advance(usage, row * USAGE_FIELDS)
            entry[COUNT] += min(groups.counts[group], 2**63 - 1 - entry[COUNT])
            entry[LAST_STEP] = step
        if row != NO_ROW and epoch:
            stamps[row] = epoch
