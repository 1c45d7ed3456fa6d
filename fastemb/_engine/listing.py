"""List a section's keys with their row numbers, a piece at a time, for a search."""

import numpy as np

from fastemb._engine.section import Section
from fastemb._index.inversion import fill_with_keys
from fastemb._keys.mixing import HASHES
from fastemb._search.search import PIECE, Pieces

_WINDOW = 3 << 20  # rows whose keys are held at once
_MOST_WINDOWS = 4


def pieces_of(section: Section) -> Pieces:
    """Rows are read up to twice as fast in the order in which they lie. But each window of them
    costs a pass over the whole index, so the largest tables go by hash."""
    fits = section.used <= _MOST_WINDOWS * _WINDOW
    return _in_row_order(section) if fits else _in_hash_order(section)


def backwards(pieces: Pieces) -> Pieces:
    """Rows that are read forwards make the CPU prefetch the slots after them, to no purpose."""
    for keys, rows in pieces:
        yield keys[::-1].copy(), rows[::-1].copy()


def _in_row_order(section: Section) -> Pieces:
    room = np.empty(min(section.used, _WINDOW), np.int64)
    for first in range(0, section.used, _WINDOW):
        window = room[: section.used - first]
        fill_with_keys(section.index, first, window)
        is_held = _held_rows(section, first, len(window))
        for start in range(0, len(window), PIECE):
            keys = window[start : start + PIECE]
            rows = np.arange(first + start, first + start + len(keys))
            kept = slice(None) if is_held is None else is_held[start : start + PIECE]
            yield keys[kept], rows[kept]


def _held_rows(section: Section, first: int, count: int) -> np.ndarray | None:
    """Say which of the rows from `first` on are not free, or return None for all."""
    free = section.free.array[: section.used - section.size]
    if not len(free):
        return None
    is_held = np.ones(count, np.bool_)
    for start in range(0, len(free), PIECE):
        places = free[start : start + PIECE].astype(np.int64) - first
        is_held[places[(places >= 0) & (places < count)]] = False
    return is_held


def _in_hash_order(section: Section) -> Pieces:
    count = -(-section.size // PIECE)
    for number in range(count):
        hashes = HASHES * number // count, HASHES * (number + 1) // count
        yield section.index.entries(PIECE + PIECE // 16, hashes)
