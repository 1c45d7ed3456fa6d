"""Move the rows and slots of a section between records and a buffer with a block for each."""

import itertools
from collections.abc import Sequence

import numpy as np

from fastemb._checkpoint.format.checksum import Bytes
from fastemb._checkpoint.format.spec import Column
from fastemb._checks import Int64s
from fastemb._kernels.columns import transpose
from fastemb._kernels.launch import Call
from fastemb._store.layout import Layout


class Blocks:
    """`count` entries of each of a record's `columns`, side by side in `buffer`."""

    def __init__(self, columns: Sequence[Column], count: int, buffer: Bytes) -> None:
        sizes = [column.size for column in columns]
        edges = [count * edge for edge in itertools.accumulate(sizes, initial=0)]
        self.count, self._buffer, self._sizes, self._starts = count, buffer, sizes, edges[:-1]
        views = [buffer[start:stop] for start, stop in itertools.pairwise(edges)]
        self.items = list(zip(columns, views, strict=True))

    @staticmethod
    def size(columns: Sequence[Column], count: int) -> int:
        return count * sum(column.size for column in columns)

    def plan_copy(self, records: Bytes, layout: Layout, rows: Int64s, *, store: bool) -> Call:
        """Plan to fill the blocks from `rows`, or to `store` them there, bit for bit."""
        offsets = [field.offset for field in (layout.row, *layout.slots.values())]
        spans = np.array(list(zip(offsets, self._sizes, self._starts, strict=True)), np.int64)
        source = (records, layout.stride, rows, len(rows))
        return transpose.bind(1, 1, *source, spans.reshape(-1), len(spans), self._buffer, store)
