"""Cuts a log into batches, on another thread, while the model works on earlier ones."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastemb.cli._jit import jit
from fastemb.cli._reading.log import Block

SCORING_ROWS = 1024
_AHEAD = 4
_SCATTER = np.uint64(0x9E3779B97F4A7C15)
_u = np.uint64
T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Rows whose cells are ``keys[positions]``."""

    keys: NDArray[np.int64]
    positions: NDArray[np.uint32]  # (rows, features)
    labels: NDArray[np.bool_]


class Batcher:
    """Hands out the rows of ``blocks`` in batches, which may span blocks and files."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._held: list[Block] = []

    def take(self, size: int, *, rows: int | None = None, merge: bool) -> Iterator[list[Batch]]:
        """Yield the next ``rows`` rows, or all that are left, a few batches at a time.

        With ``merge``, a batch lists each of its keys once. Most keys of a click log repeat, so
        this takes work off the thread that trains.
        """
        left = np.iinfo(np.int64).max if rows is None else rows
        while left and (block := self._gather(min(size, left))) is not None:
            count = left if len(block) >= left else len(block) // size * size or len(block)
            self._held = [block[count:]]
            left -= count
            yield _as_batches(block[:count], size, merge)

    def _gather(self, rows: int) -> Block | None:
        """Join blocks until they hold ``rows`` rows or the log ends."""
        have = sum(map(len, self._held))
        while have < rows and (block := next(self._blocks, None)) is not None:
            self._held.append(block)
            have += len(block)
        if not have:
            return None
        keys = np.concatenate([block.keys for block in self._held])
        return Block(keys, np.concatenate([block.labels for block in self._held]))


def _as_batches(block: Block, size: int, merge: bool) -> list[Batch]:
    cuts = [*range(0, len(block), size), len(block)]
    cells = cuts[1] * block.keys.shape[1]
    if merge:
        keys, positions = np.empty(block.keys.size, np.int64), np.empty(block.keys.size, np.uint32)
        ends = np.zeros(len(cuts), np.int64)
        _merge_repeats(block.keys.ravel(), cells, (2 * cells).bit_length(), keys, positions, ends)
    else:
        keys, positions = block.keys.ravel(), np.arange(block.keys.size, dtype=np.uint32) % cells
        ends = np.array(cuts) * block.keys.shape[1]
    by_row = positions.reshape(block.keys.shape)
    return [
        Batch(keys[first:last], by_row[start:end], block.labels[start:end])
        for (start, end), (first, last) in zip(pairwise(cuts), pairwise(ends.tolist()), strict=True)
    ]


@jit
def _merge_repeats(
    cells: Any, batch_cells: int, bits: int, keys: Any, positions: Any, ends: Any
) -> None:
    """List each batch's distinct keys in ``keys``, up to its entry of ``ends``."""
    seen = np.empty(1 << bits, np.uint32)  # 1 + a key's position, or 0
    mask, shift = _u(len(seen) - 1), _u(64 - bits)
    for batch in range(len(ends) - 1):
        seen[:] = 0
        listed, count = keys[ends[batch] :], 0
        for cell in range(batch * batch_cells, min((batch + 1) * batch_cells, len(cells))):
            key = cells[_u(cell)]
            slot = _u(key) * _SCATTER >> shift
            # Listing the key first makes a free slot look like a match, so new and repeated keys
            # share one path and only a collision branches.
            listed[_u(count)] = key
            while True:
                entry = np.int64(seen[slot])
                is_new = int(entry == 0)
                position = entry - 1 + is_new * (count + 1)
                if listed[_u(position)] == key:
                    break
                slot = (slot + _u(1)) & mask
            seen[slot] = position + 1
            positions[_u(cell)] = position
            count += is_new
        ends[batch + 1] = ends[batch] + count


@contextlib.contextmanager
def read_ahead(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator over ``items``, which another thread keeps a few items ahead."""
    worker = ThreadPoolExecutor(1, thread_name_prefix="fastemb-reader")

    def results() -> Generator[T, None, None]:
        coming = deque(worker.submit(next, items, None) for _ in range(_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(worker.submit(next, items, None))
            yield item

    try:
        yield results()
    finally:
        worker.shutdown(cancel_futures=True)
