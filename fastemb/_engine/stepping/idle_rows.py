"""For non-lazy Adam: the rows outside the batch take the step too, with a gradient of zero."""

import numpy as np

from fastemb._checks import MAX_INT64
from fastemb._engine.section import use
from fastemb._engine.state import StepPlan
from fastemb._grouping.runs import GradientRun
from fastemb._index.buckets import Listing, list_entries
from fastemb._jit import GRAIN, Crew, Task, advance, call, kernel, new, null, share
from fastemb._keys.mixing import HASHES
from fastemb._memory.workspace import is_short, take_floats, take_int32s, take_int64s
from fastemb._records.schema import ABSENT


@kernel
def _clear(task: Task, step: StepPlan) -> None:
    idle = step.idle
    for row in range(task.first, task.last):
        idle.rows[row], idle.sources[row] = ABSENT, 0


@kernel
def _place(task: Task, step: StepPlan, listing: Listing) -> None:
    keys, rows = step.idle.keys, step.idle.rows
    for i in range(task.first, task.last):
        row = listing.rows[i]
        keys[row], rows[row] = listing.keys[i], row


@kernel
def plan_idle(crew: Crew, step: StepPlan) -> None:
    """Make a run of all row numbers, in order, with none where it is free or in the batch."""
    idle, groups, section, workspace = step.idle, step.groups, step.table.rows, step.table.workspace
    used, dim, listing = section.used, step.table.dim, new(Listing)
    idle.keys, idle.rows = take_int64s(workspace, used), take_int64s(workspace, used)
    idle.count, idle.sources = used, take_int32s(workspace, used)
    idle.grads = take_floats(workspace, dim)
    listing.keys, listing.rows = take_int64s(workspace, used), take_int64s(workspace, used)
    if is_short(workspace):
        return
    for column in range(dim):
        idle.grads[column] = 0
    listing.index, listing.room, listing.high_hash = section.index, used, HASHES
    listing.low_key, listing.high_key = -MAX_INT64 - 1, MAX_INT64
    list_entries(crew, listing)
    share(crew, _clear, used, 4 * GRAIN, step)
    share(crew, _place, listing.found, GRAIN, step, listing)
    for part in range(groups.parts):
        for group in range(groups.starts[part], groups.starts[part] + groups.sizes[part]):
            if groups.rows[group] != ABSENT:
                idle.rows[groups.rows[group]] = ABSENT


@kernel
def update_idle(task: Task, step: StepPlan) -> None:
    idle, run = step.idle, new(GradientRun)
    use(task, step.table.rows, idle.keys, idle.rows, null(np.int64), 0)
    run.keys, run.rows = advance(idle.keys, task.first), advance(idle.rows, task.first)
    run.count, run.grads, run.sources = task.last - task.first, idle.grads, idle.sources
    run.is_cached = True
    call(step.update, step, run, task.worker)
