"""Group a batch and sum the gradients of its repeated keys.

A key's gradients are added in batch order, in blocks of SUM_BLOCK of its own occurrences, and then
the blocks' sums in order. That depends on nothing else in the batch, and lets threads share a key.
A group's source stays a row of the gradients if its key occurs once, and otherwise becomes ``~s``
for row `s` of the sums.
"""

from collections.abc import Callable

from fastemb._kernels.group import Groups, find_repeats, keep_firsts
from fastemb._kernels.lanes import LANES, fill, load, store
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.partition import NO_ROW, row_at, set_source, source_at
from fastemb._kernels.pointers import Pointer, advance, fetch_add, inline, prefetch_floats
from fastemb._kernels.records import rows_ahead
from fastemb._kernels.widths import by_width

SUM_BLOCK = 256


def sums_needed(count: int, twins: int) -> int:
    """Return the most rows of sums that a batch of `count` keys can use."""
    return count // 2 + twins


@inline
def gradient_of(groups: Groups, entry: int, grads: Pointer, sums: Pointer, dim: int) -> Pointer:
    source = source_at(groups.entries, entry)
    return advance(grads if source >= 0 else sums, (source ^ (source >> 63)) * dim)


@inline
def copy_gradient(target: Pointer, groups: Groups, entry: int, gradient: Pointer, dim: int) -> None:
    scale = fill(groups.scales[entry] if groups.has_scales else 1)
    for column in range(0, dim, LANES):
        store(target, column, dim, load(gradient, column, dim) * scale)


@inline
def _add_gradient(total: Pointer, groups: Groups, entry: int, grads: Pointer, dim: int) -> None:
    gradient = advance(grads, source_at(groups.entries, entry) * dim)
    scale = fill(groups.scales[entry] if groups.has_scales else 1)
    for column in range(0, dim, LANES):
        store(total, column, dim, load(total, column, dim) + load(gradient, column, dim) * scale)


@inline
def _add_row(total: Pointer, term: Pointer, dim: int) -> None:
    for column in range(0, dim, LANES):
        store(total, column, dim, load(total, column, dim) + load(term, column, dim))


@inline
def _clear(total: Pointer, dim: int) -> None:
    for column in range(0, dim, LANES):
        store(total, column, dim, fill(-0.0))  # the one value that adding leaves every other as is


@inline
def _blocks_in(groups: Groups, part: int) -> int:
    return (groups.part_starts[part + 1] - groups.part_starts[part] + SUM_BLOCK - 1) // SUM_BLOCK


@by_width(per_worker=True)
def group_and_sum(fixed_dim: int, format: int) -> Callable[..., None]:
    def body(
        task: int,
        worker: int,
        parts: int,
        twin_tasks: int,
        groups: Groups,
        multiplier: int,
        scratch: Pointer,
        scratch_words: int,
        any_dim: int,
        grads: Pointer,
        is_cached: bool,
        sums: Pointer,
        sums_used: Pointer,
    ) -> None:
        """Tasks past `parts` sum the twins' blocks, which take the first rows of `sums`."""
        dim = fixed_dim if fixed_dim else any_dim
        ahead = 2**31 if is_cached else rows_ahead(4 * dim)
        twin_blocks = 0
        for twin in range(parts, 2 * parts if twin_tasks else 0):
            twin_blocks += _blocks_in(groups, twin)

        if task >= parts:
            first_block, last_block = share(task - parts, twin_tasks, twin_blocks)
            twin, blocks_before = parts, 0
            for block in range(first_block, last_block):
                while block >= blocks_before + _blocks_in(groups, twin):
                    blocks_before += _blocks_in(groups, twin)
                    twin += 1
                start = groups.part_starts[twin] + (block - blocks_before) * SUM_BLOCK
                total, end = advance(sums, block * dim), groups.part_starts[2 * parts]
                _clear(total, dim)
                for i in range(start, min(start + SUM_BLOCK, groups.part_starts[twin + 1])):
                    if i + ahead < end:
                        prefetch_floats(grads, source_at(groups.entries, i + ahead) * dim, dim)
                    _add_gradient(total, groups, i, grads, dim)
            return

        start = groups.part_starts[task]
        size = groups.part_starts[task + 1] - start
        entries, counts = advance(groups.entries, 2 * start), advance(groups.counts, start)
        own = advance(scratch, worker * scratch_words)
        first_of, firsts, repeats, repeated = find_repeats(entries, counts, size, multiplier, own)

        # A key of several blocks has a second row, for the block being summed.
        summed, keys_summed, second_rows = advance(own, 3 * (size + 1)), 0, 0
        for j in range(repeated):
            first = first_of[repeats[j]]
            seen = counts[first]
            counts[first], counts[repeats[j]] = seen + 1, seen
            summed[keys_summed] = first
            keys_summed += seen == 1
            second_rows += seen == SUM_BLOCK
        place = twin_blocks + fetch_add(sums_used, keys_summed + second_rows)
        for j in range(keys_summed):
            if j + ahead < keys_summed:
                prefetch_floats(grads, source_at(entries, summed[j + ahead]) * dim, dim)
            first = start + summed[j]
            gradient = advance(grads, source_at(groups.entries, first) * dim)
            copy_gradient(advance(sums, place * dim), groups, first, gradient, dim)
            set_source(groups.entries, first, ~place)
            if groups.has_scales:
                groups.scales[first] = 1
            place += 1 + (groups.counts[first] > SUM_BLOCK)

        for j in range(repeated):
            if j + ahead < repeated:
                prefetch_floats(grads, source_at(entries, repeats[j + ahead]) * dim, dim)
            seen = counts[repeats[j]]
            total = advance(sums, ~source_at(entries, first_of[repeats[j]]) * dim)
            if seen & (SUM_BLOCK - 1) == 0:
                if seen > SUM_BLOCK:
                    _add_row(total, advance(total, dim), dim)
                _clear(advance(total, dim), dim)
            block = advance(total, dim if seen >= SUM_BLOCK else 0)
            _add_gradient(block, groups, start + repeats[j], grads, dim)
        for j in range(keys_summed if second_rows else 0):
            if counts[summed[j]] > SUM_BLOCK:
                total = advance(sums, ~source_at(entries, summed[j]) * dim)
                _add_row(total, advance(total, dim), dim)
        keep_firsts(groups, task, firsts, size - repeated)

    return body


@kernel
def finish_twins(task: int, parts: int, groups: Groups, dim: int, sums: Pointer) -> None:
    """Add up each twin's blocks, and make it one group."""
    place = 0
    for twin in range(parts, 2 * parts):
        start, blocks = groups.part_starts[twin], _blocks_in(groups, twin)
        groups.part_groups[twin] = blocks > 0
        groups.part_absent[twin] = blocks > 0 and row_at(groups.entries, start) == NO_ROW
        if blocks:
            for block in range(place + 1, place + blocks):
                _add_row(advance(sums, place * dim), advance(sums, block * dim), dim)
            set_source(groups.entries, start, ~place)
            groups.counts[start] = groups.part_starts[twin + 1] - start
            if groups.has_scales:
                groups.scales[start] = 1
            place += blocks


@kernel
def collect_sums(
    task: int,
    tasks: int,
    groups: Groups,
    numbers: Pointer,
    count: int,
    dim: int,
    grads: Pointer,
    sums: Pointer,
    out: Pointer,
) -> None:
    """Write the gradient of each group in `numbers`."""
    first, last = share(task, tasks, count)
    ahead = rows_ahead(4 * dim)
    for i in range(first, last):
        if i + ahead < last:
            prefetch_floats(gradient_of(groups, numbers[i + ahead], grads, sums, dim), 0, dim)
        gradient = gradient_of(groups, numbers[i], grads, sums, dim)
        copy_gradient(advance(out, i * dim), groups, numbers[i], gradient, dim)
