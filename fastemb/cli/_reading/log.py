"""A click log made of users' files."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

import fastemb
from fastemb.cli._errors import CommandError, require, shown
from fastemb.cli._reading import keys, values
from fastemb.cli._reading.cells import Cells
from fastemb.cli._reading.columns import (
    LABEL_NAMES,
    Choice,
    Positions,
    Schema,
    choose_schema,
    locate,
)
from fastemb.cli._reading.delimited import DelimitedFile
from fastemb.cli._reading.layout import Format, Hints
from fastemb.cli._reading.source import Source
from fastemb.cli._reading.text import read_chunks

_SECOND_HEADER = "repeats the header; remove it, or pass the files without joining them"


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a log."""

    keys: NDArray[np.int64]  # (rows, features)
    labels: NDArray[np.bool_]  # all False where the labels are not read

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.keys[rows], self.labels[rows])


class Log(Protocol):
    schema: Schema
    name: str
    notes: list[str]  # guesses that the user should hear of

    def count_rows(self) -> int: ...

    def blocks(self) -> Iterator[Block]: ...


class FileLog:
    """The rows of several files, in order. ``columns`` is what to resolve, or a model's schema."""

    def __init__(
        self, paths: Sequence[str], stated: Format, columns: Choice | Schema, *, labelled: bool
    ) -> None:
        if isinstance(columns, Choice):
            first = _open_source(paths[0], stated, _hints(columns.names(), None))
            hints = _hints(first.names or columns.names(), first.width)
        else:
            hints = _hints(columns.names or [], columns.width)
            first = _open_source(paths[0], stated, hints)
        self.sources = [first, *(_open_source(path, stated, hints) for path in paths[1:])]
        self.schema = self._resolve(columns) if isinstance(columns, Choice) else columns
        self.name = paths[0] if len(paths) == 1 else f"{len(paths)} files"
        self._decimal = stated.decimal
        self._positions = [locate(self.schema, s, needs_label=labelled) for s in self.sources]
        self.notes = list(self._guesses(columns, stated))

    def _guesses(self, columns: Choice | Schema, stated: Format) -> Iterator[str]:
        if isinstance(columns, Choice) and not columns.label and self.schema.names:
            name = self.schema.names[self.schema.label]
            if values.fold(name) not in map(values.fold, LABEL_NAMES):
                yield f"took {shown(name)} as the label; name another with --label"
        for source, positions in zip(self.sources, self._positions, strict=True):
            if source.title_lines:
                yield f"{source.path}: skipped {source.title_lines} title line(s)"
            if source.delimiter and stated.header is None and (doubt := self._header_doubt(source)):
                yield f"{source.path}: {doubt}"
            if positions.unknown:
                unknown = ", ".join(map(shown, positions.unknown[:10]))
                yield f"{source.path}: ignored columns new to the model: {unknown}"

    def _header_doubt(self, source: Source) -> str | None:
        if source.names and not self.schema.names:
            start = shown(source.names[0])
            return f"took the row that starts {start} as a header; if it is data, pass --no-header"
        numbers = list(map(str, range(source.width)))
        if not source.names and len(numbers) > 2 and source.sample[:1] == [numbers]:
            return f"took the row {','.join(numbers)} as data; if it is a header, pass --header"
        return None

    def _resolve(self, choice: Choice) -> Schema:
        """Return the schema that ``choice`` makes of the first file."""
        first = self.sources[0]
        # Without a header, a last column may be empty in one file and filled in the next.
        alike = self.sources if not first.names else [first]
        width = min(first.width, max(source.used_width() for source in alike))
        return choose_schema(first, width, choice)

    def count_rows(self) -> int:
        return sum(source.count_rows() for source in self.sources)

    def blocks(self) -> Iterator[Block]:
        for _, blocks in self._by_source():
            yield from blocks

    def first_blocks(self) -> Iterator[tuple[Source, Block]]:
        return ((source, next(blocks)) for source, blocks in self._by_source())

    def _by_source(self) -> Iterator[tuple[Source, Iterator[Block]]]:
        for source, positions in zip(self.sources, self._positions, strict=True):
            encode = _Encoder(source, self.schema, positions, self._decimal)
            yield source, map(encode, source.blocks())


def _hints(names: list[str], width: int | None) -> Hints:
    return Hints({values.fold(name) for name in names if not values.is_number(name)} - {""}, width)


def _open_source(path: str, stated: Format, hints: Hints) -> Source:
    mode = stat.S_IFIFO if path == "-" else os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise CommandError(f"{path} is a folder; name its files, as in {os.path.join(path, '*')}")
    if not stat.S_ISREG(mode):
        raise CommandError(f"{path} is a pipe or a device; save it to a file, as it is read twice")
    require("pyarrow", extra="cli", purpose="reading a file")
    if next(read_chunks(path), b"").startswith(b"PAR1\x15"):
        from fastemb.cli._reading.parquet import ParquetFile

        return ParquetFile(path)
    return DelimitedFile(path, stated, hints)


class _Encoder:
    """Turns one file's cells into blocks. Python sees only the distinct unusual cells."""

    def __init__(
        self, source: Source, schema: Schema, positions: Positions, decimal: str | None
    ) -> None:
        self._source, self._schema = source, schema
        self._label = label = positions.label
        self._label_name = source.names[label] if source.names and label is not None else None
        self._columns = np.array(positions.features)
        self._is_numeric = np.isin(schema.features, schema.numeric)
        numeric = self._columns[self._is_numeric]
        first_cells = [[row[column] for row in source.sample] for column in numeric]
        self._marks = decimal or values.guess_decimal_marks(first_cells, source.delimiter)
        self._salts = keys.column_salts(len(schema.features))
        self._memo = keys.new_memo()
        self._negative: tuple[int, str] | None = None  # how this file spells "no click"

    def __call__(self, cells: Cells) -> Block:
        hashes = _hash_cells(cells).reshape(len(cells), -1)
        if self._label is None and self._source.names:
            self._refuse_second_header(cells, hashes, self._source.names)
        labels = np.zeros(len(cells), bool)
        if self._label is not None:
            labels = self._read_labels(cells, hashes, self._label)
        codes = np.empty((len(cells), len(self._columns)), np.int64)
        takes_points = "," not in self._marks
        columns = (self._columns, self._is_numeric)
        if keys.fill_codes(
            cells.text, cells.offsets, hashes, *columns, takes_points, self._memo, codes
        ):
            self._read_unusual_numbers(cells, hashes, codes)
        codes += self._salts
        return Block(codes, labels)

    def _refuse_second_header(
        self, cells: Cells, hashes: NDArray[np.int64], names: list[str]
    ) -> None:
        """Joined files keep their headers, which would otherwise be scored as rows."""
        if len(names) < 2:
            return
        # The first cell may carry a byte-order mark.
        rest = fastemb.hash_keys(names[1:])
        first = {names[0], "\ufeff" + names[0], f'\ufeff"{names[0]}"'}
        alike = np.flatnonzero(hashes[:, 1] == rest[0])
        for row in alike[(hashes[alike, 1:] == rest).all(axis=1)]:
            if cells.cell(row * len(names)) in first:
                raise self._source.error(int(cells.lines[row]), _SECOND_HEADER)

    def _read_labels(self, cells: Cells, hashes: NDArray[np.int64], column: int) -> NDArray:
        spellings = hashes[:, column].copy()
        labels, unread = np.zeros(len(cells), bool), np.ones(len(cells), bool)
        while unread.any():
            row = int(unread.argmax())
            text = cells.cell(row * self._source.width + column)
            same = spellings == spellings[row]
            if self._is_click(text, int(cells.lines[row])):
                labels |= same
            unread &= ~same
        return labels

    def _is_click(self, text: str, line: int) -> bool:
        label = values.parse_label(text)
        where = f"the label ({self._schema.describe(self._schema.label)})"
        if label is None:
            if text and text.removeprefix("\ufeff") == self._label_name:
                raise self._source.error(line, _SECOND_HEADER)
            found = shown(text) if text else "empty"
            may_be_header = not self._source.names and any(
                text in r for r in self._source.sample[:1]
            )
            advice = "; if this is a header, pass --header" if text and may_be_header else ""
            raise self._source.error(line, f"{where} is {found}, not {values.LABEL_FORMS}{advice}")
        if label < 1:
            self._negative = self._negative or (label, text)
            if label != self._negative[0]:
                earlier = shown(self._negative[1])
                cause = f"{where} has a third value, {shown(text)}, beside {earlier} and '1'"
                raise self._source.error(line, cause)
        return label == 1

    def _read_unusual_numbers(
        self, cells: Cells, hashes: NDArray[np.int64], codes: NDArray[np.int64]
    ) -> None:
        rows, features = np.nonzero((codes == keys.UNPARSED) & self._is_numeric)
        columns = self._columns[features]
        _, firsts, which = np.unique(hashes[rows, columns], return_index=True, return_inverse=True)
        found = np.empty(len(firsts), np.int64)
        for distinct in np.argsort(firsts):  # in file order, to report the first bad cell
            at = firsts[distinct]
            text = cells.cell(rows[at] * self._source.width + columns[at])
            try:
                number = values.parse_number(text, self._marks)
            except ValueError as cause:
                column = self._schema.describe(self._schema.features[features[at]])
                line = int(cells.lines[rows[at]])
                raise self._source.error(line, f"{shown(text)} in {column} {cause}") from cause
            found[distinct] = keys.number_code(number)
        codes[rows, features] = found[which]


def _hash_cells(cells: Cells) -> NDArray[np.int64]:
    import pyarrow as pa

    buffers = [None, pa.py_buffer(cells.offsets), pa.py_buffer(cells.text)]
    count = len(cells.offsets) - 1
    return fastemb.hash_keys(pa.Array.from_buffers(pa.large_binary(), count, buffers))
