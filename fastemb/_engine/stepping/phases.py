"""A step, of one table or of many, as one native call.

It has two halves. `_plan` groups the batch and works out all that the step will need, but changes
nothing. If any table lacks something, the call returns to Python, which provides it and resumes
it. Otherwise `_commit` follows for every table, and cannot fail.
"""

import numpy as np

from fastemb._checks import MAX_INT64
from fastemb._engine.section import (
    Section,
    add,
    give_names,
    lacks_room,
    must_wait_for_save,
    refile,
    use,
)
from fastemb._engine.state import (
    HAS_BAD_GRADIENT,
    HAS_FAILED_ROWS,
    HAS_OVERFLOWED,
    HAS_SPARE_WORKSPACE,
    IS_PAST_LAST_STEP,
    NEEDS_ROOM,
    NEEDS_SAVE_TO_END,
    NEEDS_WORKSPACE,
    StepPlan,
    scratch_floats,
)
from fastemb._grouping.groups import group
from fastemb._grouping.joining import join
from fastemb._grouping.runs import prepare_sums
from fastemb._index.eviction import scratch_words
from fastemb._jit import (
    GRAIN,
    BytePtr,
    Crew,
    Task,
    advance,
    call,
    cell,
    fetch_add,
    inline,
    item,
    kernel,
    most_work_alone,
    new,
    null,
    share,
    struct_at,
)
from fastemb._jit.cpu import FLUSHING_MODE, IEEE_MODE, set_float_mode
from fastemb._memory.workspace import is_short, take_floats, take_int64s
from fastemb._records.batch import FEATURE_SIZE, Feature
from fastemb._records.schema import ABSENT

_LEAST_VICTIMS = 256  # that there is room to find at a time
_SPARE_BYTES, _PATIENCE = 1 << 20, 128  # steps for which a workspace may be far too large
_MOST_KEPT_BYTES = 512 << 20


@kernel
def _list_absent(task: Task, step: StepPlan) -> None:
    groups, keys, rows, numbers = step.groups, step.new.keys, step.groups.rows, step.new_groups
    for part in range(task.first, task.last):
        number, count = groups.starts[part], 0
        for i in range(number, number + groups.sizes[part]):
            count += rows[i] == ABSENT
        place = fetch_add(cell(step.new, "size"), count)
        stop = place + count
        while place < stop:
            keys[place], numbers[place] = groups.keys[number], number
            place += rows[number] == ABSENT
            number += 1


@kernel
def _plan(crew: Crew, step: StepPlan, features: BytePtr) -> int:
    table, groups, fresh = step.table, step.groups, step.new
    workspace, finder = table.workspace, table.reader.finder
    workspace.used = 0
    if table.step == MAX_INT64:
        return IS_PAST_LAST_STEP
    if step.parts:
        if not join(crew, groups.joined, features, finder, workspace, table.check_finite):
            return NEEDS_WORKSPACE
        if groups.joined.has_bad_gradient:
            return HAS_BAD_GRADIENT
        if not group(crew, groups, step.parts, finder, workspace):
            return NEEDS_WORKSPACE
        prepare_sums(crew, groups, workspace)
    finder.known = fresh.size = step.leaving.size = step.counted.size = step.newcomers.size = 0

    step.scratch = take_floats(workspace, (crew.helpers + 1) * scratch_floats(table))
    if table.rows.usage:
        step.most_victims = max(groups.starts[groups.parts], _LEAST_VICTIMS)
        step.victims = take_int64s(workspace, scratch_words(step.most_victims))
    if groups.absent:
        fresh.keys = groups.spare if groups.spare else take_int64s(workspace, 2 * groups.absent)
        fresh.rows = advance(fresh.keys, groups.absent)
        fresh.counts = take_int64s(workspace, groups.absent) if table.waiting else null(np.int64)
        step.new_groups = take_int64s(workspace, groups.absent)
        if is_short(workspace):
            return NEEDS_WORKSPACE
        share(crew, _list_absent, groups.parts, 2, step)
        if table.waiting:
            call(step.plan_admission, crew, step)
    if step.plan_idle:
        call(step.plan_idle, crew, step)
    return NEEDS_WORKSPACE if is_short(workspace) else 0


@inline
def _needs_of(section: Section, step: StepPlan, adding: int, changing: int) -> int:
    if section.aside and section.order:
        changing += call(step.count_victims, section, step, adding)
    waits = must_wait_for_save(section, changing)
    return NEEDS_ROOM * lacks_room(section, adding) | NEEDS_SAVE_TO_END * waits


@kernel
def _needs(step: StepPlan) -> int:
    table, groups, changing = step.table, step.groups, 0
    if table.rows.aside:
        for part in range(groups.parts):
            changing += groups.sizes[part]
    changing = table.rows.size if step.plan_idle else changing - groups.absent
    needs = _needs_of(table.rows, step, step.new.size, changing)
    if table.waiting:
        changing = step.leaving.size + step.counted.size
        needs |= _needs_of(table.waiting, step, step.newcomers.size, changing)
    return needs


@kernel
def _create(task: Task, step: StepPlan) -> None:
    table, fresh = step.table, step.new
    for i in range(task.first, task.last):
        step.groups.rows[step.new_groups[i]] = fresh.rows[i]
    if step.create:
        slots = table.rows.records.stride - table.slots_offset
        call(
            step.create, task, table.reader.field, fresh.keys, fresh.rows, table.fresh_slots, slots
        )


@kernel
def _write_parts(task: Task, step: StepPlan) -> None:
    groups, section, some = step.groups, step.table.rows, new(Task)
    for part in range(task.first, task.last):
        if groups.sizes[part]:
            if section.usage or section.changes:
                some.first = groups.starts[part]
                some.last = groups.starts[part] + groups.sizes[part]
                use(
                    some, section, groups.keys, groups.rows, groups.occurrences, step.table.step + 1
                )
            call(step.write, step, groups, part, task.worker)


@kernel
def _commit(crew: Crew, step: StepPlan) -> int:
    table, groups, section = step.table, step.groups, step.table.rows
    if table.waiting:
        call(step.admit, crew, step)
    if step.new.size:
        add(crew, section, step.new, table.step + 1)
        share(crew, _create, step.new.size, 1 + 8 * GRAIN // (16 + table.dim), step)
        table.admitted += step.new.size

    # Moments that decay for long turn subnormal and stick there, which triples a step's time.
    set_float_mode(FLUSHING_MODE)
    table.has_overflowed, table.failed = False, 0
    share(crew, _write_parts, groups.parts, 2, step)
    if step.update_idle:
        share(crew, step.update_idle, step.idle.count, GRAIN, step)
    set_float_mode(IEEE_MODE)
    table.step += 1
    give_names(crew, section, step.naming)

    if section.order:
        for part in range(groups.parts):
            refile(section, advance(groups.rows, groups.starts[part]), groups.sizes[part])
        table.evicted += call(step.evict, crew, section, step)
    if table.waiting:
        call(step.evict, crew, table.waiting, step)

    is_small = table.workspace.size > 8 * table.workspace.used + _SPARE_BYTES
    table.small_steps = table.small_steps + 1 if is_small else 0
    has_spare = table.small_steps > _PATIENCE or table.workspace.used > _MOST_KEPT_BYTES
    return (
        HAS_FAILED_ROWS * (table.failed > 0)
        | HAS_OVERFLOWED * (table.has_overflowed and table.check_finite)
        | HAS_SPARE_WORKSPACE * has_spare
    )


@inline
def _step_of(features: BytePtr, number: int) -> StepPlan:
    return struct_at(item(features, Feature, number).table, StepPlan)


@inline
def _is_head(features: BytePtr, number: int) -> bool:
    """Say whether a feature is the first of its table's."""
    table = item(features, Feature, number).table
    return number == 0 or table != item(features, Feature, number - 1).table


@kernel
def _do_half(crew: Crew, features: BytePtr, commits: int) -> None:
    """Plan or commit the table of the first feature."""
    step = _step_of(features, 0)
    if commits:
        step.status = _commit(crew, step)
        return
    if step.planned_threads <= crew.helpers:  # a plan outlasts the growth of the table
        step.status = _plan(crew, step, features)
        step.planned_threads = 0 if step.status else crew.helpers + 1
    if step.planned_threads:
        step.status = _needs(step)


@kernel
def do_small_tables(task: Task, features: BytePtr, most_work: int, commits: int) -> None:
    for number in range(task.first, task.last):
        if _is_head(features, number) and _step_of(features, number).work <= most_work:
            _do_half(new(Crew), advance(features, number * FEATURE_SIZE), commits)


@kernel
def resume_steps(crew: Crew, features: BytePtr, count: int) -> int:
    """Go on with what `take_steps` began, and return the tables' statuses, joined."""
    most_work = total = status = 0
    if item(features, Feature, 0).siblings < count:
        for number in range(count):
            total += _step_of(features, number).work * _is_head(features, number)
        most_work = most_work_alone(total, crew.helpers + 1)
    for commits in range(2):
        if most_work:
            share(
                crew, _step_of(features, 0).do_small_tables, count, 1, features, most_work, commits
            )
        for number in range(count):
            if _is_head(features, number):
                if _step_of(features, number).work > most_work:
                    _do_half(crew, advance(features, number * FEATURE_SIZE), commits)
                status |= _step_of(features, number).status
        if status:
            break
    return status


@kernel
def take_steps(crew: Crew, features: BytePtr, count: int) -> int:
    for number in range(count):
        step, keys = _step_of(features, number), item(features, Feature, number).count
        if _is_head(features, number):
            step.planned_threads, step.work = 0, 1
            keys += step.table.rows.used if step.plan_idle else 0
        step.work += keys * (2 + step.table.dim // 16)
    return resume_steps(crew, features, count)
