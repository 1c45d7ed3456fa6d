"""Splits delimited text into cells, packed as Arrow packs a string column."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from fastemb.cli._jit import jit

_LANES = 16
_TAB, _NEWLINE, _SPACE, _QUOTE, _MINUS, _POINT, _ZERO, _NINE = b'\t\n "-.09'
COMPLETE, OPEN_QUOTE, STRAY_QUOTE = range(3)
_u = np.uint64  # an unsigned index spares Numba's test for a negative one


@dataclass(frozen=True)
class Cells:
    """The rows of a block, without blank rows, quotes, or spaces around cells."""

    text: NDArray[np.uint8]
    offsets: NDArray[np.int64]  # cell i is text[offsets[i]:offsets[i + 1]]
    widths: NDArray[np.int64]  # cells in each row
    lines: NDArray[np.int64]  # where each row starts in its file, from 1

    def __len__(self) -> int:
        return len(self.widths)

    def cell(self, index: int) -> str:
        start, end = self.offsets[index : index + 2]
        return self.text[start:end].tobytes().decode(errors="replace")

    def rows(self, limit: int) -> list[list[str]]:
        """Return the first rows as Python strings."""
        ends = [0, *np.cumsum(self.widths[:limit]).tolist()]
        offsets = self.offsets[: ends[-1] + 1].tolist()
        text = self.text[: offsets[-1]].tobytes()
        cells = [text[start:end].decode(errors="replace") for start, end in pairwise(offsets)]
        return [cells[start:end] for start, end in pairwise(ends)]


@dataclass(frozen=True)
class Split:
    """The complete rows of a block, and why splitting stopped."""

    cells: Cells
    status: int
    used: int  # bytes before the row at which it stopped
    next_line: int


def split(block: bytes, delimiter: str, *, quotes: bool = True, first_line: int = 1) -> Split:
    """Split ``block``, which is empty or ends in a line feed."""
    data = np.frombuffer(block + bytes(_LANES + 1), np.uint8)
    text = np.empty(len(data), np.uint8)
    line_feeds, marks, _ = _survey(data, ord(delimiter))  # cheaper than oversized arrays
    offsets = np.empty(line_feeds + marks + 1, np.int64)
    widths, lines = np.empty((2, line_feeds), np.int64)
    status, used, next_line, rows, count = _split(
        data, ord(delimiter), _QUOTE if quotes else -1, first_line, text, offsets, widths, lines
    )
    return Split(
        Cells(text, offsets[: count + 1], widths[:rows], lines[:rows]), status, used, next_line
    )


def count_plain_rows(block: bytes, delimiter: str) -> int:
    """Return the number of lines if each is sure to be one row, and otherwise 0."""
    line_feeds, _, may_be_blank = _survey(np.frombuffer(block, np.uint8), ord(delimiter))
    return 0 if may_be_blank or b'"' in block else line_feeds + 1


@jit
def _survey(data: Any, delimiter: int) -> tuple[int, int, bool]:
    """Count line feeds and delimiters before the last byte, and see if a line may be blank."""
    mark = np.uint8(delimiter)
    line_feeds = marks = 0
    doubt = np.uint8((data[0] <= _SPACE) | (data[0] == mark))
    for start in range(0, len(data) - 1, 1 << 15):
        some_feeds = some_marks = np.uint16(0)  # narrow sums take more bytes to a vector
        for at in range(start, min(start + (1 << 15), len(data) - 1)):
            is_feed, following = np.uint8(data[_u(at)] == _NEWLINE), data[_u(at + 1)]
            some_feeds = np.uint16(some_feeds + is_feed)
            some_marks = np.uint16(some_marks + (data[_u(at)] == mark))
            doubt = np.uint8(doubt | is_feed & ((following <= _SPACE) | (following == mark)))
        line_feeds += int(some_feeds)
        marks += int(some_marks)
    return line_feeds, marks, doubt != 0


@intrinsic
def _copy_lanes(_: Any, data: Any, at: Any, text: Any, out: Any, delimiter: Any) -> Any:
    """Copy 16 bytes, and count those before the first that may need care, with no branch.

    Those are the delimiter and the bytes up to ".", among them line feed, space and quote.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, mask = ir.VectorType(ir.IntType(8), _LANES), ir.IntType(_LANES)

        def address(array: int) -> Any:
            start = context.make_array(signature.args[array])(context, builder, args[array]).data
            return builder.bitcast(builder.gep(start, [args[array + 1]]), vector.as_pointer())

        lanes = builder.load(address(0), align=1)
        builder.store(lanes, address(2), align=1)
        first = builder.insert_element(
            vector(ir.Undefined), builder.trunc(args[4], vector.element), ir.IntType(32)(0)
        )
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _LANES)(None))
        stops = builder.or_(
            builder.icmp_unsigned("==", lanes, spread),
            builder.icmp_unsigned("<=", lanes, vector([_POINT] * _LANES)),
        )
        length = builder.cttz(builder.bitcast(stops, mask), ir.IntType(1)(0))
        return builder.zext(length, ir.IntType(64))

    return types.int64(data, types.int64, text, types.int64, types.int64), generate


@register_jitable
def _is_padding(byte: int, delimiter: int) -> bool:
    return byte <= _SPACE and (byte == _SPACE or byte == _TAB) and byte != delimiter  # noqa: SIM109


@register_jitable(_nrt=False)
def _tidy_end(text: Any, start: int, end: int) -> int:
    """Drop trailing spaces, and the ".0" that a float column gives to whole numbers."""
    while end > start and _is_padding(text[end - 1], -1):
        end -= 1
    if end - start < 3 or text[end - 2] != _POINT or text[end - 1] != _ZERO:
        return end
    for at in range(start + (text[start] == _MINUS), end - 2):
        if not _ZERO <= text[at] <= _NINE:
            return end
    return end - 2


@jit
def _split(
    data: Any,
    delimiter: int,
    quote: int,
    line: int,
    text: Any,
    offsets: Any,
    widths: Any,
    lines: Any,
) -> tuple[int, int, int, int, int]:
    size = len(data) - _LANES - 1
    at = out = count = rows = 0
    offsets[0] = 0
    while at < size:
        row_at, row_out, row_count, row_line = at, out, count, line
        while True:
            length = _copy_lanes(data, at, text, out, delimiter)
            while data[_u(at + length)] == delimiter:  # the usual cell: short, and nothing to tidy
                at += length + 1
                out += length
                count += 1
                offsets[_u(count)] = out
                length = _copy_lanes(data, at, text, out, delimiter)
            while _is_padding(data[_u(at)], delimiter):
                at += 1
            start = out
            if data[_u(at)] == quote:
                at += 1
                while data[_u(at)] != quote or data[_u(at + 1)] == quote:
                    if at >= size:
                        return OPEN_QUOTE, row_at, row_line, rows, row_count
                    byte = data[_u(at)]
                    at += 2 if byte == quote else 1
                    line += byte == _NEWLINE
                    if out > start or not _is_padding(byte, -1):
                        text[_u(out)] = byte
                        out += 1
                at += 1
                while _is_padding(data[_u(at)], delimiter):
                    at += 1
                if data[_u(at)] != delimiter and data[_u(at)] != _NEWLINE:
                    return STRAY_QUOTE, row_at, row_line, rows, row_count
            else:
                while data[_u(at)] != delimiter and data[_u(at)] != _NEWLINE:
                    length = max(_copy_lanes(data, at, text, out, delimiter), 1)
                    at += length
                    out += length
            out = _tidy_end(text, start, out)
            count += 1
            offsets[_u(count)] = out
            at += 1
            if data[_u(at - 1)] == _NEWLINE:
                break
        line += 1
        if out == row_out:
            count = row_count
        else:
            widths[rows], lines[rows] = count - row_count, row_line
            rows += 1
    return COMPLETE, size, line, rows, count
