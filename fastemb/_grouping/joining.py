"""Join the features of one step into one batch, with private keys and checked gradients."""

from collections.abc import Callable

import numpy as np

from fastemb._grouping.finite import check_gradients
from fastemb._jit import (
    GRAIN,
    BytePtr,
    Crew,
    FloatPtr,
    Int32Ptr,
    Int64Ptr,
    Struct,
    Task,
    advance,
    call,
    cell,
    item,
    kernel,
    move_bytes,
    null,
    share,
    struct,
)
from fastemb._memory.workspace import Workspace, is_short, take_floats, take_int32s, take_int64s
from fastemb._records.batch import CHECKED, DISTINCT, Feature
from fastemb._records.reading import Finder


@struct
class Joined(Struct):
    """A batch by position. Its keys and their rows are in the finder."""

    count: int
    dim: int
    grads: FloatPtr
    pitch: int
    gradient_rows: int
    sources: Int32Ptr  # each position's row of `grads`; null if that is the position itself
    scales: FloatPtr  # null if all are 1
    occurrences: Int64Ptr  # for each row of `grads`; null if all are 1
    is_distinct: bool  # then there are occurrences, and neither sources nor scales
    has_bad_gradient: int
    spread: Callable[[Task, "Joined", Feature, int, int], None]  # for bags, and for siblings


@kernel
def _locate(task: Task, finder: Finder, keys: Int64Ptr, position: int) -> None:
    """Copy keys and find them, unless the last lookup did. Later phases read the copy, so a caller
    who changes the keys meanwhile cannot corrupt anything."""
    first, count = position + task.first, task.last - task.first
    given, copy = advance(keys, task.first), advance(finder.keys, first)
    difference = int(first + count > finder.known)
    if not difference:
        for i in range(count):
            difference |= given[i] ^ copy[i]
    if difference:
        move_bytes(copy, given, 8 * count)
        call(finder.find, finder.index, copy, count, advance(finder.rows, first))


@kernel
def spread(task: Task, joined: Joined, feature: Feature, position: int, first_row: int) -> None:
    """Give the keys of some rows of gradients their source, and move what has to lie together."""
    offsets, sources, dim = feature.offsets, advance(joined.sources, position), joined.dim
    origin = offsets[0] if offsets else 0
    if joined.sources:
        for row in range(task.first, task.last):
            start, stop = (offsets[row], offsets[row + 1]) if offsets else (row, row + 1)
            for i in range(start - origin, stop - origin):
                sources[i] = first_row + row
    if feature.siblings == 1:
        return
    for row in range(task.first, task.last):
        target = advance(joined.grads, (first_row + row) * dim)
        move_bytes(target, advance(feature.values, row * feature.pitch), 4 * dim)
        if joined.occurrences:
            joined.occurrences[first_row + row] = (
                feature.occurrences[row] if feature.occurrences else 1
            )
        start, stop = (offsets[row], offsets[row + 1]) if offsets else (row, row + 1)
        if joined.scales:
            for i in range(start - origin, stop - origin):
                joined.scales[position + i] = feature.scales[i] if feature.scales else 1


@kernel
def join(
    crew: Crew, joined: Joined, features: BytePtr, finder: Finder, workspace: Workspace, check: int
) -> int:
    """Fill `joined` from a feature and its siblings. Return whether there was room for it."""
    head, dim = item(features, Feature, 0), joined.dim
    count = rows = 0
    has_bags = has_scales = has_occurrences = False
    for number in range(head.siblings):
        feature = item(features, Feature, number)
        count += feature.count
        rows += feature.bags if feature.offsets else feature.count
        has_bags |= bool(feature.offsets)
        has_scales |= bool(feature.scales)
        has_occurrences |= bool(feature.occurrences)
    joined.count, joined.gradient_rows, joined.has_bad_gradient = count, rows, 0
    joined.is_distinct = head.siblings == 1 and (head.flags & DISTINCT) != 0
    joined.grads, joined.pitch = head.values, head.pitch
    joined.scales, joined.occurrences = head.scales, head.occurrences
    joined.sources = take_int32s(workspace, count) if has_bags else null(np.int32)
    if head.siblings > 1:
        joined.grads, joined.pitch = take_floats(workspace, rows * dim), dim
        if has_scales:
            joined.scales = take_floats(workspace, count)
        if has_occurrences:
            joined.occurrences = take_int64s(workspace, rows)
    if is_short(workspace) or count > finder.capacity:
        return 0
    position = first_row = 0
    for number in range(head.siblings):
        feature = item(features, Feature, number)
        own_rows = feature.bags if feature.offsets else feature.count
        share(crew, _locate, feature.count, GRAIN, finder, feature.keys, position)
        if has_bags or head.siblings > 1:
            grain = 1 + GRAIN * own_rows // (feature.count + 1)
            share(crew, joined.spread, own_rows, grain, joined, feature, position, first_row)
        if check and not feature.flags & CHECKED:
            check_gradients(crew, feature, dim, cell(joined, "has_bad_gradient"))
        position += feature.count
        first_row += own_rows
    finder.known = 0  # grouping overwrites them
    return 1
