"""A lookup, of one table or of many, as one native call: find a block of keys, then read it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._checks import MAX_INT64, Float32s, Int64s
from fastemb._jit import (
    BytePtr,
    Crew,
    Int64Ptr,
    Kernel,
    PythonOnly,
    Struct,
    Task,
    address_of,
    advance,
    call,
    cell,
    exchange,
    fetch_add,
    inline,
    item,
    kernel,
    move_bytes,
    on_stack,
    share,
    struct,
    struct_at,
    threads_for,
    work_of,
)
from fastemb._memory.region import zeros
from fastemb._records.batch import FEATURE_SIZE, READS_ZEROS, Batch, Feature, pack_head, pitch_of
from fastemb._records.first_values import first_values_kernel
from fastemb._records.formats import FLOAT32, RowFormat
from fastemb._records.gather import Field, gather_kernel, pool_kernel
from fastemb._records.schema import Records
from fastemb._records.widths import width_for

_BLOCK = 4096  # keys
_FEATURES = 256  # that are read in one phase
_EDGES = _FEATURES + 1
_UNIT = 1536  # cache lines that are worth a task


@struct
class Finder(Struct):
    """Finds keys' rows. A step usually follows a lookup of its keys, so it keeps the last result.

    It is made with an `index` and the `kernel` that searches such a one, which `link` compiles.
    """

    kernel: PythonOnly[Kernel]
    find: Callable[[Struct, Int64Ptr, int, Int64Ptr], int]  # returns how many keys are absent
    index: Struct
    keys: Int64Ptr
    rows: Int64Ptr
    capacity: int
    known: int  # how many of them hold; whatever changes the index sets this to 0
    is_taken: int  # by a lookup
    taken_by: int

    def link(self) -> None:
        if self.find is None:
            assert isinstance(
                self.index or Struct(), self.kernel.signature.parameters[0].definition
            )
            self.find = self.kernel

    def make_room(self, count: int) -> None:
        keys, rows = zeros(2 * count, np.int64).reshape(2, count)
        self.set(keys=keys, rows=rows, capacity=count, known=0)

    def rows_of(self, keys: Int64s) -> Int64s:
        self.link()
        rows = np.empty(keys.shape, np.int64)
        _find_rows.over(keys.size, threads_for(2 * keys.size), self, keys, rows)
        return rows


@kernel
def _find_rows(task: Task, finder: Finder, keys: Int64Ptr, rows: Int64Ptr) -> None:
    count = task.last - task.first
    call(finder.find, finder.index, advance(keys, task.first), count, advance(rows, task.first))


@kernel
def keys_are_rows(index: Struct, keys: Int64Ptr, count: int, rows: Int64Ptr) -> int:
    move_bytes(rows, keys, 8 * count)
    return 0


@struct
class Reader(Struct):
    """Reads one column of some records by key."""

    finder: Finder
    field: Field
    gather: Callable[[Field, Feature, Int64Ptr, int, int], None]  # a `gather_kernel`
    pool: Callable[[Field, Feature, Int64Ptr, int, int, int, int], int]  # a `pool_kernel`
    lookups: int
    misses: int
    format: PythonOnly[RowFormat]  # of the records
    unseen_format: PythonOnly[RowFormat]  # to which first values are rounded
    lines_a_key: PythonOnly[int]
    linked_below: PythonOnly[list[int]]  # keys in a call, without and with bags

    def __init__(
        self, finder: Finder, field: Field, format: RowFormat, unseen_format: RowFormat = FLOAT32
    ) -> None:
        super().__init__(finder=finder, field=field, format=format, unseen_format=unseen_format)
        self.set(lines_a_key=work_of(1, field.dim), linked_below=[0, 0])

    def link(self, keys: int, has_bags: bool) -> None:
        """Compile and link what a lookup of so many keys calls."""
        width, limit = width_for(keys, self.field.dim)
        self.link_finding()
        if has_bags:
            self.pool = pool_kernel(self.format, width)
        else:
            self.gather = gather_kernel(self.format, width)
        self.linked_below[has_bags] = limit

    def link_finding(self) -> None:
        """The same for finding keys, and for the first values of those that are absent."""
        self.finder.link()
        if (first := self.field.first_values) and first.write is None:
            first.write = first_values_kernel(self.unseen_format)

    def feature(self, batch: Batch, out: Float32s, pitch: int, reads_zeros: bool) -> bytes:
        """Get ready to read `batch`, and return it as a packed `Feature`."""
        has_bags = batch.offsets is not None
        if batch.size >= self.linked_below[has_bags]:
            self.link(batch.size, has_bags)
        flags = READS_ZEROS * reads_zeros
        return (
            pack_head(self.address, id(batch.keys), batch.size, id(out), pitch, flags, 0, 0)
            + batch.pooling
        )

    def compile_all(self) -> None:
        threads_for(MAX_INT64)
        Batch.of_bags(np.empty(0, np.int64), np.zeros(1, np.int64), None, "mean")
        look_up_features.on_structs  # noqa: B018
        for keys, has_bags in itertools.product((0, MAX_INT64), (False, True)):
            self.link(keys, has_bags)

    def count(self, lookups: int, misses: int) -> None:
        _count(self, lookups, misses)


@kernel
def _count(reader: Reader, lookups: int, misses: int) -> None:
    fetch_add(cell(reader, "lookups"), lookups)
    fetch_add(cell(reader, "misses"), misses)


@kernel
def _read_part(feature: Feature, position: int, first: int, last: int) -> None:
    """Read the keys, or the bags, from `first` up to `last`. The finder keeps the feature's keys
    and rows from `position` on, unless that is negative."""
    reader, offsets = struct_at(feature.table, Reader), feature.offsets
    finder, own_rows = reader.finder, on_stack(np.int64, _BLOCK)
    start, end = first, last
    if offsets:
        start, end = offsets[first] - offsets[0], offsets[last] - offsets[0]
    misses = 0
    while first < last:
        stop = min(start + _BLOCK, end)
        keys, rows = advance(feature.keys, start), own_rows
        if position >= 0:
            kept = advance(finder.keys, position + start)
            move_bytes(kept, keys, 8 * (stop - start))
            keys, rows = kept, advance(finder.rows, position + start)
        misses += call(finder.find, finder.index, keys, stop - start, rows)
        if offsets:
            first = call(reader.pool, reader.field, feature, rows, start, stop, first, last)
        else:
            call(reader.gather, reader.field, feature, rows, start, stop)
            first = stop
        start = stop
    if misses:
        fetch_add(cell(reader, "misses"), misses)


@kernel
def _read_units(
    task: Task, features: BytePtr, count: int, first_units: Int64Ptr, positions: Int64Ptr
) -> None:
    for number in range(count):
        feature, start = item(features, Feature, number), first_units[number]
        units = first_units[number + 1] - start
        first, last = max(task.first - start, 0), min(task.last - start, units)
        if first < last:
            items = feature.bags if feature.offsets else feature.count
            _read_part(feature, positions[number], items * first // units, items * last // units)


@inline
def _place_in_finder(finder: Finder, keys: int, lookup: int) -> int:
    """Lookups run together, and one of them at a time leaves its rows to the next step."""
    if finder.capacity and not exchange(cell(finder, "is_taken"), 1):
        finder.taken_by, finder.known = lookup, 0
    if finder.taken_by != lookup or finder.known + keys > finder.capacity:
        return -1
    finder.known += keys
    return finder.known - keys


@kernel
def look_up_features(crew: Crew, features: BytePtr, count: int) -> None:
    first_units, positions = on_stack(np.int64, _EDGES), on_stack(np.int64, _FEATURES)
    for first in range(0, count, _FEATURES):
        some, size = advance(features, first * FEATURE_SIZE), min(_FEATURES, count - first)
        first_units[0] = 0
        for number in range(size):
            feature = item(some, Feature, number)
            reader = struct_at(feature.table, Reader)
            fetch_add(cell(reader, "lookups"), feature.count)
            work = max(feature.count, feature.bags) * (2 + reader.field.dim // 16)
            first_units[number + 1] = first_units[number] + 1 + work // _UNIT
            positions[number] = _place_in_finder(reader.finder, feature.count, address_of(features))
        share(crew, _read_units, first_units[size], 1, some, size, first_units, positions)
    for number in range(count):
        finder = struct_at(item(features, Feature, number).table, Reader).finder
        if finder.taken_by == address_of(features):
            finder.taken_by = 0
            exchange(cell(finder, "is_taken"), 0)


def read(reads: Sequence[tuple[Reader, Batch, Float32s, int]], reads_zeros: bool) -> None:
    """Fill each result, whose rows are the given number of floats apart."""
    packed = [reader.feature(batch, out, pitch, reads_zeros) for reader, batch, out, pitch in reads]
    work = sum(batch.size * reader.lines_a_key for reader, batch, *_ in reads)
    look_up_features.on_structs(threads_for(work), b"".join(packed), len(packed))


def reader_by_row(records: Records, offset: int, dim: int, format: RowFormat) -> Reader:
    """Return a reader whose keys are row numbers, each of which must be in `records`."""
    field = Field(records=records, offset=offset, dim=dim)
    return Reader(Finder(kernel=keys_are_rows), field, format)


def decode(rows: NDArray[np.uint8], dim: int, format: RowFormat) -> NDArray[Any]:
    """Return a matrix of stored rows as float32, or of an int64 slot as that."""
    if format.as_is:
        return rows.view(format.as_is)
    out = np.empty((len(rows), dim), np.float32)
    places = Batch(np.arange(len(rows)), (len(rows),))
    read_array(np.ascontiguousarray(rows), dim, format, places, out)
    return out


def read_array(
    rows: NDArray[Any], dim: int, format: RowFormat, batch: Batch, out: Float32s
) -> None:
    """Look up `batch`, whose keys are places in the C-ordered matrix `rows`."""
    records = Records(data=rows, stride=rows.shape[1] * rows.itemsize)
    read([(reader_by_row(records, 0, dim, format), batch, out, pitch_of(out))], False)
