"""Parquet files. They are read as the CSV they would make, so both give the same keys."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fastemb.cli._errors import CommandError
from fastemb.cli._reading.cells import Cells, split
from fastemb.cli._reading.layout import MAX_COLUMNS
from fastemb.cli._reading.source import Source
from fastemb.cli._reading.text import read_chunks

MAGIC = b"PAR1"
_BLOCK_CELLS = 1 << 18


class ParquetFile(Source):
    unit = "row"

    def __init__(self, path: str) -> None:
        self.path = path
        with self._open() as file:
            # pandas stores an unnamed index as a column.
            self._fields = [f for f in file.schema_arrow if not f.name.startswith("__index_level_")]
        self.names = [field.name.strip() for field in self._fields]
        self.width = len(self._fields)
        if self.width > MAX_COLUMNS:
            raise CommandError(
                f"{path} has {self.width:,} columns, above the limit of {MAX_COLUMNS:,}"
            )
        first = next(self.blocks(), None)
        if first is None:
            raise CommandError(f"{path} has no rows")
        self.sample = first.rows(10)

    def unreadable(self, column: int) -> str | None:
        kind = self._fields[column].type
        return str(kind) if pa.types.is_nested(getattr(kind, "storage_type", kind)) else None

    def blocks(self) -> Iterator[Cells]:
        row = 1
        with self._open() as file:
            for batch in file.iter_batches(_BLOCK_CELLS // max(self.width, 1), use_threads=False):
                cells = self._as_cells(batch, row)
                row += len(batch)
                if len(cells):
                    yield cells

    def count_rows(self) -> int:
        with self._open() as file:
            # No row is blank if some integer or boolean column is never null.
            for field in self._fields:
                if pa.types.is_integer(field.type) or pa.types.is_boolean(field.type):
                    batches = file.iter_batches(columns=[field.name])
                    if not any(batch.column(0).null_count for batch in batches):
                        return int(file.metadata.num_rows)
        return sum(map(len, self.blocks()))

    def _as_cells(self, batch: Any, first_row: int) -> Cells:
        stored = [c for c, n in zip(batch, batch.schema.names, strict=True) if "__index_l" not in n]
        columns = [
            pa.nulls(len(batch), pa.string()) if self.unreadable(position) else _as_text(column)
            for position, column in enumerate(stored)
        ]
        sink = pa.BufferOutputStream()
        table = pa.table(columns, names=self.names)
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))
        result = split(sink.getvalue().to_pybytes(), ",", first_line=0)
        cells, rows = result.cells, result.cells.lines
        if result.next_line > len(batch):  # cells hold line feeds, so lines are not rows
            texts = (pc.cast(column, pa.string()) for column in columns)
            spans = 1 + sum(np.asarray(pc.count_substring(t, "\n").fill_null(0)) for t in texts)
            rows = np.searchsorted(np.cumsum(spans), rows, side="right")
        return Cells(cells.text, cells.offsets, cells.widths, rows + first_row)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with contextlib.ExitStack() as stack:
                file: Any = stack.enter_context(open(self.path, "rb"))
                if file.read(4) != MAGIC:  # compressed as a whole, but Parquet needs to seek
                    file = stack.enter_context(tempfile.TemporaryFile())
                    file.writelines(read_chunks(self.path))
                yield pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise CommandError(f"{self.path} cannot be read as Parquet: {error}") from error


def _as_text(column: Any) -> Any:
    """Return a column that Arrow's CSV writer spells as people do."""
    column = getattr(column, "storage", column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_floating(kind):
        # An integer column with gaps is stored as floats: write 10000000000, not 1e+10.
        exact = pc.cast(column, pa.float64())
        whole = pc.and_(pc.equal(exact, pc.floor(exact)), pc.less(pc.abs(exact), 2.0**63))
        digits = pc.cast(pc.cast(exact, pa.int64(), safe=False), pa.string())
        text = pc.if_else(whole, digits, pc.cast(column, pa.string()))
        return pc.if_else(pc.is_nan(exact), pa.scalar(None, pa.string()), text)
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        # Arrow pads the seconds to the column's unit, which differs between writers.
        return pc.replace_substring_regex(pc.cast(column, pa.string()), r"\.0+\b", "")
    if "binary" in str(kind):
        return pc.cast(column, pa.binary()).view(pa.string())
    return column if pa.types.is_integer(kind) else pc.cast(column, pa.string())
