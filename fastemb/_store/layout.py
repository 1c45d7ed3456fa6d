"""How a record is laid out: the row, then its slots, side by side to share a page."""

from collections.abc import Sequence

import numpy as np

from fastemb._kernels.half import FLOAT32
from fastemb._kernels.records import Field


class Layout:
    def __init__(self, dim: int, format: int, slots: Sequence[tuple[str, int, float]]) -> None:
        """`slots` gives each one's name, width and first value."""
        self.row_size = 4 * dim if format == FLOAT32 else (2 * dim + 3) & -4
        widths = np.array([width for _, width, _ in slots], np.int64)
        self.fresh_slots = np.repeat(np.array([fill for *_, fill in slots], np.float32), widths)
        self.stride = self.row_size + self.fresh_slots.nbytes
        self.row = Field(self.stride, 0, dim, format)
        self.slots: dict[str, Field] = {}
        offset = self.row_size
        for name, width, _ in slots:
            self.slots[name] = Field(self.stride, offset, width, FLOAT32)
            offset += 4 * width

    def fresh_slot(self, name: str) -> np.ndarray:
        start = (self.slots[name].offset - self.row_size) // 4
        return self.fresh_slots[start : start + self.slots[name].width]
