"""Hand out a part's gradients as *runs*, which one flat loop can apply.

The first run has the keys that came once. The second has the others, whose terms are added, just
before, in a buffer that stays in the cache. Terms that go one by one make runs of their own.
"""

import functools

import numpy as np

from fastemb._checks import MAX_INT64
from fastemb._grouping.groups import SUM_BLOCK, Groups, group_hot_part
from fastemb._grouping.parts import Parts, cut_batch
from fastemb._jit import (
    Crew,
    FloatPtr,
    Int32Ptr,
    Int64Ptr,
    Kernel,
    Pointer,
    Struct,
    Task,
    advance,
    call,
    cast,
    inline,
    kernel,
    null,
    prefetch_span,
    share,
    struct,
)
from fastemb._jit.cpu import FLUSHING_MODE, IEEE_MODE, set_float_mode
from fastemb._jit.lanes import LANES, fill, load, store
from fastemb._memory.workspace import Workspace, is_short, take_floats
from fastemb._records.schema import rows_ahead
from fastemb._records.widths import width_for

_CACHED_FLOATS = 1 << 17  # so few gradients are in the cache without a prefetch
_TERMS_A_RUN = 256
_ONE = np.float32(1)


@struct
class GradientRun(Struct):
    """Key `i` has the gradient in row ``sources[i]`` of `grads`, times ``scales[i]``."""

    count: int
    keys: Int64Ptr
    rows: Int64Ptr
    occurrences: Int64Ptr
    grads: FloatPtr
    pitch: int
    sources: Int32Ptr
    scales: FloatPtr  # null if all are 1
    is_cached: bool  # the gradients need no prefetch


@inline
def padded(dim: int) -> int:
    return dim + LANES - 1 & -LANES


@functools.cache
def term_adder(fixed_dim: int) -> Kernel:
    def add_terms(groups: Groups, first: int, last: int, sums: FloatPtr) -> None:
        """Add each term to its block, whose row of `sums` is `padded`."""
        joined, targets = groups.joined, groups.targets
        sources, scales = groups.sources, groups.scales
        grads, pitch, dim = joined.grads, joined.pitch, fixed_dim if fixed_dim else joined.dim
        ahead, span = rows_ahead(4 * dim), padded(dim)
        far_until = first if joined.gradient_rows * dim <= _CACHED_FLOATS else last
        for i in range(first, min(first + ahead, far_until)):
            prefetch_span(grads, sources[i] * pitch, dim, True)  # they rarely begin a line
        for i in range(first, last):
            if i + ahead < far_until:
                prefetch_span(grads, sources[i + ahead] * pitch, dim, True)
            term, total = advance(grads, sources[i] * pitch), advance(sums, targets[i] * span)
            scale = scales[i] if scales else _ONE
            for column in range(0, dim, LANES):
                added = load(total, column, span) + load(term, column, dim) * scale
                store(total, column, span, added)

    return Kernel(add_terms, variant=str(fixed_dim))


@inline
def _clear(sums: Pointer, floats: int) -> None:
    for column in range(0, floats, LANES):
        store(sums, column, column + LANES, fill(-0.0))  # the one value that changes no other


@inline
def _add_blocks(blocks: FloatPtr, count: int, span: int) -> None:
    for column in range(0, span, LANES):
        total = fill(-0.0)
        for block in range(count):
            total = total + load(advance(blocks, block * span), column, column + LANES)
        store(blocks, column, column + LANES, total)


@kernel
def _sum_hot_blocks(task: Task, groups: Groups, part: int, sums: FloatPtr) -> None:
    start, span = groups.starts[part], padded(groups.joined.dim)
    _clear(advance(sums, task.first * span), (task.last - task.first) * span)
    last = min(start + task.last * SUM_BLOCK, groups.starts[part + 1])
    call(groups.add_terms, groups, start + task.first * SUM_BLOCK, last, sums)


@inline
def _blocks_in(groups: Groups, part: int) -> int:
    has_terms = groups.sizes[part] > groups.singles[part]
    return groups.blocks[groups.starts[part] + groups.sizes[part]] if has_terms else 0


@kernel
def share_hot_keys(crew: Crew, groups: Groups, workspace: Workspace) -> None:
    """Sum on all threads the blocks of each hot key that is too much for one."""
    span = padded(groups.joined.dim)
    grain = 1 + 64 // span
    too_many, used = max(1, groups.joined.count // (4 * (crew.helpers + 1) * SUM_BLOCK)), 0
    for part in range(1, groups.parts, 2):
        if _blocks_in(groups, part) > too_many:
            groups.summed[part] = used
            used += _blocks_in(groups, part)
    groups.sums = take_floats(workspace, used * span)
    set_float_mode(FLUSHING_MODE)
    for part in range(1, groups.parts, 2):
        if groups.summed[part] >= 0 and not is_short(workspace):
            sums = advance(groups.sums, groups.summed[part] * span)
            share(crew, _sum_hot_blocks, _blocks_in(groups, part), grain, groups, part, sums)
    set_float_mode(IEEE_MODE)


@inline
def prepare_sums(crew: Crew, groups: Groups, workspace: Workspace) -> None:
    """Call between grouping and `take_run`, and then see whether the workspace is short."""
    if groups.share_hot_keys and crew.helpers and not groups.one_by_one:
        call(groups.share_hot_keys, crew, groups, workspace)
    most = 0
    for part in range(groups.parts):
        most = max(most, _blocks_in(groups, part) if groups.summed[part] < 0 else 0)
    floats = 4 * _TERMS_A_RUN if groups.one_by_one else most * padded(groups.joined.dim)
    groups.buffer_size = floats + LANES  # against false sharing
    groups.buffers = take_floats(workspace, (crew.helpers + 1) * groups.buffer_size)


def link_grouping(groups: Groups, parts: Parts, keys: int) -> None:
    """Link what a batch of so many keys calls, up to the size that `width_for` gives."""
    width, limit = width_for(keys, groups.joined.dim)
    groups.add_terms = term_adder(width)
    if limit == MAX_INT64:  # a small batch is one part
        groups.set(group_hot_part=group_hot_part, share_hot_keys=share_hot_keys)
        parts.cut = cut_batch


@inline
def count_runs(groups: Groups, part: int) -> int:
    terms = groups.starts[part + 1] - groups.starts[part] - groups.singles[part]
    return 1 + (-(-terms // _TERMS_A_RUN) if groups.one_by_one else int(terms > 0))


@kernel
def take_run(run: GradientRun, groups: Groups, part: int, number: int, worker: int) -> None:
    """Fill `run`, which holds until this thread takes another. Each may be taken only once."""
    joined, first, stop = groups.joined, groups.starts[part], groups.starts[part + 1]
    last, terms = first + groups.sizes[part], first + groups.singles[part]
    buffer = advance(groups.buffers, worker * groups.buffer_size)
    if number:
        first = terms + (number - 1) * _TERMS_A_RUN
    run.keys, run.rows = advance(groups.keys, first), advance(groups.rows, first)
    run.occurrences = advance(groups.occurrences, first)
    run.count, run.sources = terms - first, advance(groups.sources, first)
    run.scales = advance(groups.scales, first) if groups.scales else null(np.float32)
    run.grads, run.pitch = joined.grads, joined.pitch
    run.is_cached = joined.gradient_rows * joined.dim <= _CACHED_FLOATS
    if number and groups.one_by_one:
        run.count, run.keys = min(_TERMS_A_RUN, stop - first), cast(buffer, np.int64)
        run.rows = advance(run.keys, _TERMS_A_RUN)
        for i in range(run.count):
            group = groups.targets[first + i]
            run.keys[i], run.rows[i] = groups.keys[group], groups.rows[group]
    elif number:
        span, blocks = padded(joined.dim), groups.blocks
        run.count, run.sources, run.scales = last - first, advance(blocks, first), null(np.float32)
        if groups.summed[part] >= 0:
            buffer = advance(groups.sums, groups.summed[part] * span)
        else:
            _clear(buffer, blocks[last] * span)
            call(groups.add_terms, groups, terms, stop, buffer)
        for group in range(first, last):
            count = blocks[group + 1] - blocks[group]
            if count > 1:
                _add_blocks(advance(buffer, blocks[group] * span), count, span)
        run.grads, run.pitch, run.is_cached = buffer, span, True
