"""CSV and TSV files."""

from collections.abc import Iterator

import numpy as np

from fastemb.cli._errors import CommandError
from fastemb.cli._reading.cells import OPEN_QUOTE, STRAY_QUOTE, Cells, count_plain_rows, split
from fastemb.cli._reading.layout import Format, Hints, guess_layout
from fastemb.cli._reading.source import Source
from fastemb.cli._reading.text import LINE_LIMIT, MAX_LINE_BYTES, BadLine, read_lines

_SAMPLE_BYTES = 1 << 16
_SAMPLE_LINES = 20
_QUOTE_ADVICE = "if quotes are ordinary characters in this file, pass --no-quotes"


class DelimitedFile(Source):
    delimiter: str

    def __init__(self, path: str, stated: Format, hints: Hints) -> None:
        self.path, self._stated = path, stated
        first_line = (stated.skip_lines or 0) + 1
        layout = guess_layout(path, self._read_start(first_line), first_line, stated, hints)
        self.delimiter, self._data_line = layout.delimiter, layout.data_line
        self.width, self.names, self.sample = layout.width, layout.names, layout.sample
        self.title_lines = layout.title_lines
        if not self.sample and not any(True for _ in self.blocks()):
            raise CommandError(f"{path} has no rows" + (" below its header" if self.names else ""))

    def blocks(self) -> Iterator[Cells]:
        for cells in self._walk(counting=False):
            if isinstance(cells, Cells) and len(cells):
                yield cells

    def count_rows(self) -> int:
        parts = self._walk(counting=True)
        return sum(part if isinstance(part, int) else len(part) for part in parts)

    def _walk(self, *, counting: bool) -> Iterator[Cells | int]:
        """Yield each block's cells, or, when counting, its number of rows if that is quicker."""
        line, unfinished = self._data_line, b""
        try:
            for block in self._read_from(line):
                block = unfinished + block
                if counting and (rows := count_plain_rows(block, self.delimiter)):
                    line += rows
                    yield rows
                    continue
                result = split(block, self.delimiter, quotes=self._stated.quotes, first_line=line)
                line, unfinished = result.next_line, block[result.used :]
                self._check_widths(result.cells)
                yield result.cells
                if result.status == STRAY_QUOTE:
                    cause = f"text follows a closing quote; {_QUOTE_ADVICE}"
                    raise self.error(line, cause + self._title_advice(line))
                if result.status == OPEN_QUOTE and len(unfinished) > MAX_LINE_BYTES:
                    raise self.error(line, f"a quote stays open past {LINE_LIMIT}; {_QUOTE_ADVICE}")
        except BadLine as cause:
            raise self.error(line + unfinished.count(b"\n"), str(cause)) from cause
        if unfinished:
            raise self.error(line, f"a quote is never closed; {_QUOTE_ADVICE}")

    def _check_widths(self, cells: Cells) -> None:
        for row in np.flatnonzero(cells.widths != self.width)[:1]:
            line, found = int(cells.lines[row]), int(cells.widths[row])
            others = "the header has" if self.names else "other rows have"
            cause = f"{found} cell{'s' * (found != 1)}, but {others} {self.width}"
            raise self.error(line, cause + self._title_advice(line))

    def _title_advice(self, line: int) -> str:
        if self.width == 1:
            return "; pass --skip-lines if the lines above are titles, or else --delimiter"
        is_first = line == self._data_line and not self.names
        return "; if this line is a title, pass --skip-lines" if is_first else ""

    def _read_from(self, line: int) -> Iterator[bytes]:
        skip = line - 1
        try:
            for block in read_lines(self.path, self._stated.encoding):
                if skip:
                    *skipped, block = block.split(b"\n", skip)
                    skip -= len(skipped)
                if block:
                    yield block
        except BadLine as cause:
            if skip:
                raise self.error(line - skip, str(cause)) from cause
            raise

    def _read_start(self, line: int) -> bytes:
        """Return enough lines to guess from."""
        start = b""
        try:
            for block in self._read_from(line):
                start += block
                if not start.strip(b"\n \t,;") and len(start) <= MAX_LINE_BYTES:
                    continue
                if start.count(b"\n") >= _SAMPLE_LINES or len(start) > MAX_LINE_BYTES:
                    break
        except BadLine as cause:
            raise self.error(line + start.count(b"\n"), str(cause)) from cause
        short = start[: start.rfind(b"\n", 0, _SAMPLE_BYTES) + 1]
        return short if len(short.split()) >= _SAMPLE_LINES <= short.count(b"\n") else start
