"""Keep candidates for eviction in order of (score, key).

A candidate is three numbers: score, key and row. It is stale once the row's usage differs.
"""

from typing import NamedTuple

from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import Pointer, advance, fetch_add, inline, prefetch
from fastemb._kernels.usage import AHEAD, COUNT, FREE, KEY, USAGE_FIELDS

CANDIDATE_FIELDS = 3
HEAD, RUN_SIZE, HEAP_SIZE, TAKEN = range(4)
_BLOCK = 4096


class Queue(NamedTuple):
    run: Pointer  # sorted candidates from the last scan
    heap: Pointer  # a binary heap of those that came since
    sizes: Pointer  # indexed by HEAD, RUN_SIZE, HEAP_SIZE and TAKEN


class Bound(NamedTuple):
    """The last place in the order that the candidates cover."""

    field: int  # which usage field is the score
    score: int
    key: int


@inline
def _is_covered(entry: Pointer, bound: Bound) -> bool:
    score = entry[bound.field]
    within = (score < bound.score) | ((score == bound.score) & (entry[KEY] <= bound.key))
    return within & (entry[COUNT] != FREE)


@inline
def _before(score: int, key: int, candidate: Pointer) -> bool:
    return (score < candidate[0]) | ((score == candidate[0]) & (key < candidate[1]))


@inline
def _at(candidates: Pointer, place: int) -> Pointer:
    return advance(candidates, place * CANDIDATE_FIELDS)


@inline
def _put(candidate: Pointer, score: int, key: int, row: int) -> None:
    candidate[0], candidate[1], candidate[2] = score, key, row


@inline
def _sift_up(heap: Pointer, place: int, score: int, key: int, row: int) -> None:
    while place and _before(score, key, _at(heap, (place - 1) >> 1)):
        parent = _at(heap, (place - 1) >> 1)
        _put(_at(heap, place), parent[0], parent[1], parent[2])
        place = (place - 1) >> 1
    _put(_at(heap, place), score, key, row)


@inline
def _drop_top(heap: Pointer, size: int) -> None:
    """Sink the hole to a leaf with no test against the last entry, then put that entry there."""
    last = _at(heap, size - 1)
    score, key, row = last[0], last[1], last[2]
    place = 0
    while 2 * place + 2 < size:
        right = _at(heap, 2 * place + 2)
        child = 2 * place + 1 + _before(right[0], right[1], _at(heap, 2 * place + 1))
        smaller = _at(heap, child)
        _put(_at(heap, place), smaller[0], smaller[1], smaller[2])
        place = child
    _sift_up(heap, place, score, key, row)


@kernel
def list_covered(
    task: int, tasks: int, usage: Pointer, used: int, bound: Bound, out: Pointer, found: Pointer
) -> None:
    """List, in no order, the rows within `bound`; ``found[0]`` counts them."""
    first, last = share(task, tasks, used)
    for start in range(first, last, _BLOCK):
        stop = min(start + _BLOCK, last)
        count = 0
        for row in range(start, stop):
            count += _is_covered(advance(usage, row * USAGE_FIELDS), bound)
        place = fetch_add(found, count)
        end = place + count
        for row in range(start, stop):
            if place == end:
                break
            out[place] = row
            place += _is_covered(advance(usage, row * USAGE_FIELDS), bound)


@kernel
def offer(task: int, queue: Queue, usage: Pointer, bound: Bound, rows: Pointer, count: int) -> None:
    """Add those of the changed `rows` that are within `bound`. The heap has room for them all."""
    size = queue.sizes[HEAP_SIZE]
    for i in range(count):
        if i + AHEAD < count:
            prefetch(usage, rows[i + AHEAD] * USAGE_FIELDS + COUNT)
        entry = advance(usage, rows[i] * USAGE_FIELDS)
        if _is_covered(entry, bound):
            _sift_up(queue.heap, size, entry[bound.field], entry[KEY], rows[i])
            size += 1
    queue.sizes[HEAP_SIZE] = size


@kernel
def take(
    task: int,
    queue: Queue,
    usage: Pointer,
    field: int,
    highest_score: int,
    wanted: int,
    keys: Pointer,
    rows: Pointer,
) -> None:
    """Take up to `wanted` live candidates in order, none with a score above `highest_score`."""
    head, heap_size, taken = queue.sizes[HEAD], queue.sizes[HEAP_SIZE], 0
    run_size = queue.sizes[RUN_SIZE]
    while taken < wanted and (head < run_size or heap_size):
        top = queue.heap
        from_heap = head == run_size or (
            heap_size > 0 and _before(top[0], top[1], _at(queue.run, head))
        )
        candidate = top if from_heap else _at(queue.run, head)
        score, key, row = candidate[0], candidate[1], candidate[2]
        if score > highest_score:
            break
        if from_heap:
            _drop_top(queue.heap, heap_size)
            heap_size -= 1
        else:
            if head + AHEAD < run_size:
                coming = _at(queue.run, head + AHEAD)[2] * USAGE_FIELDS
                prefetch(usage, coming)
                prefetch(usage, coming + USAGE_FIELDS - 1)
            head += 1
        entry = advance(usage, row * USAGE_FIELDS)
        is_live = entry[COUNT] != FREE and entry[KEY] == key and entry[field] == score
        # A row offered twice with one score comes out twice in a row.
        if is_live and not (taken and rows[taken - 1] == row):
            keys[taken], rows[taken] = key, row
            taken += 1
    queue.sizes[HEAD], queue.sizes[HEAP_SIZE], queue.sizes[TAKEN] = head, heap_size, taken
