"""Rows of text cells, which is what every format is read as."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from fastemb._jit import Pointer, array_kernel, data_of, inline

SAMPLE_ROWS = 100
PADDING = bytes(8)  # ends every text, so that kernels may read a whole word at any cell

_SAMPLE_CELLS = 20_000
_TAB, _SPACE, _MINUS, _POINT, _ZERO, _NINE = b"\t -.09"


@dataclass(frozen=True)
class Cells:
    """A block of rows. A cell is ``text[starts[row, column]:ends[row, column]]``."""

    text: NDArray[np.uint8]
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]
    lines: NDArray[np.int64]  # where each row starts in its file, from 1

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "Cells":
        return Cells(self.text, self.starts[rows], self.ends[rows], self.lines[rows])

    def cell(self, row: int, column: int) -> str:
        return decode(self.text, self.starts[row, column], self.ends[row, column])

    def sample(self) -> list[list[str]]:
        """Return the first rows as Python strings."""
        width = self.starts.shape[1]
        rows = range(min(len(self), sample_size(width)))
        return [[self.cell(row, column) for column in range(width)] for row in rows]

    def as_written(self, column: int) -> list[str]:
        """Return a column's cells, with the ".0" that `tidy` cut off."""
        text, ends = self.text.tobytes(), self.ends[:, column]
        ends = ends + 2 * ((self.text[ends] == _POINT) & (self.text[ends + 1] == _ZERO))
        spans = zip(self.starts[:, column].tolist(), ends.tolist(), strict=True)
        return [text[start:end].decode(errors="replace") for start, end in spans]

    def with_constants(self, constants: list[str]) -> "Cells":
        """Add columns that hold one value each."""
        tails = [constant.encode(errors="surrogateescape") + PADDING for constant in constants]
        edges = np.cumsum([len(self.text), *map(len, tails)], dtype=np.int32)
        return Cells(
            np.append(self.text, np.frombuffer(b"".join(tails), np.uint8)),
            np.hstack([self.starts, np.tile(edges[:-1], (len(self), 1))]),
            np.hstack([self.ends, np.tile(edges[1:] - len(PADDING), (len(self), 1))]),
            self.lines,
        )


def sample_size(width: int) -> int:
    return min(SAMPLE_ROWS, max(10, _SAMPLE_CELLS // max(width, 1)))


def padded(block: Any) -> NDArray[np.uint8]:
    """Return a writable copy of some bytes, with `PADDING` after them."""
    return np.frombuffer(bytearray().join((block, PADDING)), np.uint8)


def decode(text: NDArray[np.uint8], start: int, end: int) -> str:
    return text[start:end].tobytes().decode(errors="replace")


@inline
def is_space(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@inline
def is_digit(byte: int) -> bool:
    return (byte >= _ZERO) & (byte <= _NINE)


@inline
def skip_spaces(text: Pointer, at: int, end: int) -> int:
    while at < end and is_space(text[at]):
        at += 1
    return at


@inline
def find(text: Pointer, at: int, end: int, byte: int) -> int:
    """Return the place of the first `byte`, or `end`."""
    while at < end and text[at] != byte:
        at += 1
    return at


@inline
def tidy(text: Pointer, start: int, end: int) -> tuple[int, int]:
    """Drop the spaces around a cell, and the ".0" that a float column gives to whole numbers."""
    # One test passes nearly every cell. Tests of its length would often be mispredicted.
    first, last, before_last = text[start], text[max(end - 1, 0)], text[max(end - 2, 0)]
    if ((start == end) | (min(first, last) > _SPACE)) & (before_last != _POINT):
        return start, end
    start = skip_spaces(text, start, end)
    while end > start and is_space(text[end - 1]):
        end -= 1
    if end - start < 3 or text[end - 2] != _POINT or text[end - 1] != _ZERO:
        return start, end
    for at in range(start + (text[start] == _MINUS), end - 2):
        if not is_digit(text[at]):
            return start, end
    return start, end - 2


@array_kernel
def tidy_all(text: Any, starts: Any, ends: Any) -> None:
    for cell in range(len(starts)):
        starts[cell], ends[cell] = tidy(data_of(text), int64(starts[cell]), int64(ends[cell]))
