"""Each query's best rows so far: a heap with the worst on top, kept in the result itself.

All threads share a query's heap, and take turns at it. Few rows get that far, since a row must
first reach the query's `threshold`. Scores and keys order all rows, so the order in which they
arrive does not matter.
"""

from fastemb._jit import (
    FloatPtr,
    Int64Ptr,
    Pointer,
    Struct,
    Task,
    advance,
    exchange,
    inline,
    kernel,
    struct,
)
from fastemb._jit.cpu import pause
from fastemb._jit.pointers import watch


@struct
class Heaps(Struct):
    k: int
    keys: Int64Ptr
    scores: FloatPtr
    counts: Int64Ptr
    thresholds: FloatPtr  # the worst score in a full heap; it only rises, so a stale one is safe
    locks: Int64Ptr
    excluded: Int64Ptr  # each query's keys in order, or null
    excluded_offsets: Int64Ptr


@inline
def _is_worse(score: float, key: int, other_score: float, other_key: int) -> bool:
    return (score < other_score) | ((score == other_score) & (key > other_key))


@inline
def _push(scores: Pointer, keys: Pointer, size: int, score: float, key: int) -> None:
    place = size
    while place:
        parent = place - 1 >> 1
        if not _is_worse(score, key, scores[parent], keys[parent]):
            break
        scores[place], keys[place] = scores[parent], keys[parent]
        place = parent
    scores[place], keys[place] = score, key


@inline
def _replace_worst(scores: Pointer, keys: Pointer, size: int, score: float, key: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += _is_worse(scores[child + 1], keys[child + 1], scores[child], keys[child])
        if not _is_worse(scores[child], keys[child], score, key):
            break
        scores[place], keys[place] = scores[child], keys[child]
        place = child
    scores[place], keys[place] = score, key


@inline
def _is_excluded(heaps: Heaps, query: int, key: int) -> bool:
    if not heaps.excluded_offsets:
        return False
    low, high = heaps.excluded_offsets[query], heaps.excluded_offsets[query + 1]
    while low < high:
        middle = low + high >> 1
        if heaps.excluded[middle] == key:
            return True
        low, high = (middle + 1, high) if heaps.excluded[middle] < key else (low, middle)
    return False


@kernel
def offer(heaps: Heaps, query: int, scores: FloatPtr, keys: Int64Ptr, count: int) -> None:
    """Keep those of these rows that are among the query's best. A NaN never is."""
    k, lock = heaps.k, advance(heaps.locks, query)
    best_scores, best_keys = advance(heaps.scores, query * k), advance(heaps.keys, query * k)
    while exchange(lock, 1):
        while watch(lock):
            pause()
    size = heaps.counts[query]
    for i in range(count):
        score, key = scores[i], keys[i]
        if size < k:
            if score == score and not _is_excluded(heaps, query, key):
                _push(best_scores, best_keys, size, score, key)
                size += 1
        elif _is_worse(best_scores[0], best_keys[0], score, key):  # noqa: SIM102
            if not _is_excluded(heaps, query, key):
                _replace_worst(best_scores, best_keys, k, score, key)
    heaps.counts[query] = size
    if size == k:
        heaps.thresholds[query] = best_scores[0]
    exchange(lock, 0)


@kernel
def sort_best_first(task: Task, heaps: Heaps) -> None:
    for query in range(task.first, task.last):
        scores, keys = advance(heaps.scores, query * heaps.k), advance(heaps.keys, query * heaps.k)
        for last in range(heaps.counts[query] - 1, 0, -1):
            score, key = scores[last], keys[last]
            scores[last], keys[last] = scores[0], keys[0]
            _replace_worst(scores, keys, last, score, key)
