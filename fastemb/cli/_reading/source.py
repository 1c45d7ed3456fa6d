"""What the rest of the reader needs from a file, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from fastemb.cli._errors import CommandError, line_error
from fastemb.cli._reading.cells import Cells


class Source(ABC):
    """A table of text cells that can be read any number of times."""

    path: str
    width: int
    names: list[str] | None
    sample: list[list[str]]  # the first rows
    unit = "line"
    title_lines = 0
    delimiter: str | None = None

    @abstractmethod
    def blocks(self) -> Iterator[Cells]:
        """Yield all rows, each ``width`` cells wide."""

    @abstractmethod
    def count_rows(self) -> int:
        """Return how many rows ``blocks`` yields, faster than by reading them."""

    def unreadable(self, column: int) -> str | None:
        """Return the type of a column that cannot be read as text."""
        return None

    def error(self, line: int, cause: str) -> CommandError:
        return line_error(self.path, line, cause, self.unit)

    def used_width(self) -> int:
        """Return the width without the unnamed, empty columns that trailing delimiters make."""
        used = max((i + 1 for i, name in enumerate(self.names or ()) if name), default=0)
        for cells in self.blocks() if used < self.width else ():
            filled = np.diff(cells.offsets).reshape(-1, self.width).any(axis=0)
            used = max(used, int(np.flatnonzero(filled)[-1]) + 1)
            if used == self.width:
                break
        return used
