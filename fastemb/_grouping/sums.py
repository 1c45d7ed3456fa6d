"""Sum gradients by key outside any step, to the same bits as a step does, and measure the sums.

A step that is given such sums does not group them again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._grouping.distinct import check_batch_size
from fastemb._grouping.groups import Groups, group
from fastemb._grouping.joining import Joined, join, spread
from fastemb._grouping.parts import Parts
from fastemb._grouping.runs import GradientRun, count_runs, link_grouping, prepare_sums, take_run
from fastemb._jit import (
    BytePtr,
    Crew,
    FloatPtr,
    Int64Ptr,
    Struct,
    Task,
    advance,
    kernel,
    most_work_alone,
    move_bytes,
    new,
    prefetch_span,
    share,
    struct,
    struct_at,
    threads_for,
    work_of,
)
from fastemb._jit.cpu import FLUSHING_MODE, IEEE_MODE, set_float_mode
from fastemb._jit.lanes import LANES, load, store
from fastemb._memory.buffers import Buffers
from fastemb._memory.workspace import Workspace, is_short, take_int64s
from fastemb._records.batch import DISTINCT, FEATURE_SIZE, MAX_BATCH, Batch, Gradients
from fastemb._records.reading import Finder, keys_are_rows
from fastemb._records.schema import rows_ahead
from fastemb._records.widths import width_for

_FIRST_FEATURE, _FIRST_ROW, _SIZE = range(_JOB_WORDS := 3)
_MOST_KEPT = 256 << 20  # bytes
_ONE = np.float32(1)


class Sums(NamedTuple):
    keys: Int64s  # distinct, in no order
    grads: Float32s
    occurrences: Int64s

    def as_gradients(self) -> Gradients:
        batch = Batch(self.keys, self.keys.shape)
        return Gradients(
            "grads", batch, self.grads, self.grads.shape[1], self.occurrences, DISTINCT
        )


@struct
class _SumScratch(Struct):
    """Serves one table at a time."""

    groups: Groups
    parts: Parts
    finder: Finder
    workspace: Workspace
    before: Int64Ptr  # the groups before each part
    keys: Int64Ptr  # this and those below are the table's results
    occurrences: Int64Ptr
    grads: FloatPtr

    def __init__(self, dim: int, keys: int) -> None:
        finder = Finder(kernel=keys_are_rows)  # with no table, any numbers do
        groups = Groups(joined=Joined(dim=dim, spread=spread))
        super().__init__(groups=groups, parts=Parts(), finder=finder, workspace=Workspace())
        finder.link()
        link_grouping(groups, self.parts, keys)

    def grow(self, keys: int) -> None:
        if keys > self.finder.capacity:
            self.finder.make_room(keys + keys // 8)
        self.workspace.grow(keys)


@kernel
def _sum_parts(task: Task, scratch: _SumScratch) -> None:
    groups, run = scratch.groups, new(GradientRun)
    dim = groups.joined.dim
    ahead = rows_ahead(4 * dim)
    for part in range(task.first, task.last):
        place = scratch.before[part]
        for number in range(count_runs(groups, part)):
            take_run(run, groups, part, number, task.worker)
            count, grads, pitch, sources, scales = (
                run.count,
                run.grads,
                run.pitch,
                run.sources,
                run.scales,
            )
            move_bytes(advance(scratch.keys, place), run.keys, 8 * count)
            move_bytes(advance(scratch.occurrences, place), run.occurrences, 8 * count)
            out = advance(scratch.grads, place * dim)
            for i in range(count):
                prefetch_span(grads, sources[min(i + ahead, count - 1)] * pitch, dim, True)
                given, scale = advance(grads, sources[i] * pitch), scales[i] if scales else _ONE
                for column in range(0, dim, LANES):
                    store(advance(out, i * dim), column, dim, load(given, column, dim) * scale)
            place += count


@kernel
def _sum_table(crew: Crew, scratch: _SumScratch, features: BytePtr) -> int:
    """Return the number of distinct keys, or -1 if the scratch is short."""
    groups, finder, workspace = scratch.groups, scratch.finder, scratch.workspace
    workspace.used = 0
    if not join(crew, groups.joined, features, finder, workspace, 0):
        return -1
    if not group(crew, groups, scratch.parts, finder, workspace):
        return -1
    prepare_sums(crew, groups, workspace)
    scratch.before = before = take_int64s(workspace, groups.parts + 1)
    if is_short(workspace):
        return -1
    before[0] = 0
    for part in range(groups.parts):
        before[part + 1] = before[part] + groups.sizes[part]
    set_float_mode(FLUSHING_MODE)  # as in a step
    share(crew, _sum_parts, groups.parts, 2, scratch)
    set_float_mode(IEEE_MODE)
    return before[groups.parts]


@kernel
def _do_jobs(
    task: Task,
    crew: Crew,
    scratches: Int64Ptr,
    features: BytePtr,
    jobs: Int64Ptr,
    found: Int64Ptr,
    grads: FloatPtr,
) -> None:
    """`found` has room for each job's keys, and after them for their occurrences."""
    scratch = struct_at(scratches[task.worker], _SumScratch)
    for number in range(task.first, task.last):
        job = advance(jobs, number * _JOB_WORDS)
        first, room = job[_FIRST_ROW], job[_JOB_WORDS + _FIRST_ROW] - job[_FIRST_ROW]
        scratch.keys, scratch.occurrences = (
            advance(found, 2 * first),
            advance(found, 2 * first + room),
        )
        scratch.grads = advance(grads, first * scratch.groups.joined.dim)
        if job[_SIZE] < 0:
            job[_SIZE] = _sum_table(
                crew, scratch, advance(features, job[_FIRST_FEATURE] * FEATURE_SIZE)
            )


@kernel
def _sum_tables(
    crew: Crew,
    count: int,
    scratches: Int64Ptr,
    features: BytePtr,
    jobs: Int64Ptr,
    found: Int64Ptr,
    grads: FloatPtr,
) -> None:
    """The threads share one table, or take whole ones of several."""
    across, within = (crew, new(Crew)) if count > 1 else (new(Crew), crew)
    share(across, _do_jobs, count, 1, within, scratches, features, jobs, found, grads)


class Summer:
    """Keeps the memory of one call for the next. Any thread may use it."""

    def __init__(self) -> None:
        self._buffers = Buffers()
        self._idle: dict[tuple[int, int], list[_SumScratch]] = {}  # by dim, and the kernels' width

    def sum_by_key(self, tables: Sequence[tuple[Sequence[Gradients], int]]) -> list[Sums]:
        """For each (parts, dim), join the parts in order and sum them."""
        counts = [sum(part.batch.size for part in parts) for parts, _ in tables]
        works = [work_of(count, dim) for count, (_, dim) in zip(counts, tables, strict=True)]
        most_work = most_work_alone(sum(works), threads_for(sum(works)))
        calls: dict[tuple[int, int], list[int]] = {}
        sums = {}
        for number, (parts, dim) in enumerate(tables):
            check_batch_size(counts[number])
            if parts:
                calls.setdefault((dim, number if works[number] > most_work else -1), []).append(
                    number
                )
            else:
                sums[number] = Sums(
                    np.empty(0, np.int64), np.empty((0, dim), np.float32), np.empty(0, np.int64)
                )
        for (dim, _), numbers in calls.items():
            own = self._sum([tables[n][0] for n in numbers], [counts[n] for n in numbers], dim)
            sums.update(zip(numbers, own, strict=True))
        return [sums[number] for number in range(len(tables))]

    @staticmethod
    def compile_all(dim: int) -> None:
        for keys in 0, MAX_BATCH:
            _SumScratch(dim, keys)
        _sum_tables.symbol()

    def _sum(self, tables: list[Sequence[Gradients]], counts: list[int], dim: int) -> list[Sums]:
        total, most = sum(counts), max(counts)
        threads, kind = threads_for(work_of(total, dim)), (dim, width_for(most, dim)[0])
        scratches = self._idle.pop(kind, [])
        while len(scratches) < (threads if len(tables) > 1 else 1):
            scratches.append(_SumScratch(dim, most))
        addresses = np.array([scratch.address for scratch in scratches])
        packed = b"".join([part.packed(0, len(parts)) for parts in tables for part in parts])
        jobs = np.full((len(tables) + 1, _JOB_WORDS), -1)
        jobs[:, _FIRST_FEATURE] = np.cumsum([0, *map(len, tables)])
        jobs[:, _FIRST_ROW] = np.cumsum([0, *counts])
        found = self._buffers.empty((2 * total,), np.int64)
        grads = self._buffers.empty((total, dim), np.float32)
        arguments = addresses, np.frombuffer(packed, np.uint8), jobs, found, grads
        while True:
            _sum_tables(threads, len(tables), *arguments)
            if jobs[:-1, _SIZE].min() >= 0:
                break
            for scratch in scratches:
                scratch.grow(most)
        if sum(scratch.workspace.used for scratch in scratches) <= _MOST_KEPT:
            self._idle[kind] = scratches
        return [
            Sums(found[2 * row :][:size], grads[row : row + size], found[2 * row + room :][:size])
            for (_, row, size), room in zip(jobs.tolist(), counts, strict=False)
        ]
