"""The names of a table's rows: a span for each row number, in text that is only ever appended to.

A row that goes leaves its bytes behind, and `collecting` copies the rest once those add up.
"""

from collections.abc import Callable

import numpy as np

from fastemb._checks import Int64s
from fastemb._index import buckets
from fastemb._index.buckets import HashIndex
from fastemb._jit import (
    GRAIN,
    Action,
    BytePtr,
    Crew,
    Int64Ptr,
    Struct,
    Task,
    advance,
    cell,
    fetch_add,
    inline,
    kernel,
    move_bytes,
    prefetch,
    share,
    struct,
)
from fastemb._keys.names import (
    LENGTH_BITS,
    LENGTH_MASK,
    Named,
    Names,
    copy_names,
    length_of,
    text_size,
    unpack,
)
from fastemb._memory.region import Region
from fastemb._records.schema import ABSENT

_AHEAD = 16
_LEAST_WASTE = 1 << 16  # bytes that are worth a collection


@struct
class Naming(Struct):
    """Names for those of some keys that have a row. A row keeps one that it has, unless this
    `replaces` it, perhaps with none."""

    keys: Int64Ptr
    spans: Int64Ptr
    text: BytePtr
    count: int
    replaces: bool
    rows: Int64Ptr  # scratch


@struct
class RowNames(Struct):
    spans: Int64Ptr  # 0 for a row that has no name, or is free
    text: BytePtr
    used: int  # bytes of `text`
    wasted: int  # of those
    named: int  # rows
    name_rows: Callable[[Crew, "RowNames", HashIndex, int, Naming], None]

    def __init__(self) -> None:
        super().__init__(spans=Region(np.int64), text=Region(np.uint8))

    def read(self, spans: Int64s) -> Names:
        return unpack(spans, self.text.array)

    def of_rows(self, rows: Int64s) -> Names:
        """An ABSENT row has none."""
        spans = np.zeros(len(rows), np.int64)
        spans[rows != ABSENT] = self.spans.array[rows[rows != ABSENT]]
        return self.read(spans)

    def naming(self, named: Named, *, replaces: bool) -> Naming:
        """Make room for all of `named`, which costs nothing where it is not used."""
        self.text.reserve(self.used + text_size(named.spans))
        count = len(named.keys)
        return Naming(
            **named._asdict(), count=count, replaces=replaces, rows=np.empty(count, np.int64)
        )

    @property
    def is_wasteful(self) -> bool:
        return self.wasted > max(_LEAST_WASTE, 4 * self.named, self.used // 8)

    def collecting(self, spans: Int64s) -> list[Action]:
        """Return the actions that leave just these names, as those of the rows from 0 on."""
        size = text_size(spans)
        new_spans, text = Region(np.int64, len(self.spans)), Region(np.uint8, size)
        copy_names(spans, len(spans), self.text.array, new_spans.array, text.array)
        return self.setters(spans=new_spans, text=text, used=size, wasted=0)


@inline
def forget_names(names: RowNames, rows: Int64Ptr, first: int, last: int) -> None:
    wasted = named = 0
    for i in range(first, last):
        span, names.spans[rows[i]] = names.spans[rows[i]], 0
        wasted, named = wasted + length_of(span), named + (span != 0)
    fetch_add(cell(names, "wasted"), wasted)
    fetch_add(cell(names, "named"), -named)


@kernel
def _find_rows(task: Task, names: RowNames, index: HashIndex, naming: Naming) -> None:
    """Leave ABSENT for a key that has nothing to gain."""
    keys, rows = advance(naming.keys, task.first), advance(naming.rows, task.first)
    count = task.last - task.first
    buckets.find(index, keys, count, rows)
    if not naming.replaces:
        for i in range(count):
            prefetch(names.spans, rows[min(i + _AHEAD, count - 1)])
            if rows[i] != ABSENT and names.spans[rows[i]]:
                rows[i] = ABSENT


@kernel
def name_rows(crew: Crew, names: RowNames, index: HashIndex, size: int, naming: Naming) -> None:
    """Call in a change to a section of `size` keys that has already noted these rows as changed."""
    if names.named == size and not naming.replaces:
        return
    share(crew, _find_rows, naming.count, GRAIN, names, index, naming)
    for i in range(naming.count):
        row, span = naming.rows[i], naming.spans[i]
        if row == ABSENT:
            continue
        if naming.replaces:
            forget_names(names, naming.rows, i, i + 1)
        if span & LENGTH_MASK and not names.spans[row]:
            source = advance(naming.text, span >> LENGTH_BITS)
            move_bytes(advance(names.text, names.used), source, length_of(span))
            names.spans[row] = names.used << LENGTH_BITS | span & LENGTH_MASK
            names.used += length_of(span)
            names.named += 1
