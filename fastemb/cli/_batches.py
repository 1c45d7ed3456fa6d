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

# The bias is a row of the model's table, since a second table would double the calls in a step.
# Eviction takes the smaller of equally old keys, so the largest key, in every batch, stays.
BIAS_KEY = 2**63 - 1
SCORING_ROWS = 1024
_AHEAD = 4
_SCATTER = np.uint64(0x9E3779B97F4A7C15)
_u = np.uint64
T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Rows whose cells are ``keys[positions]``. The first key is the bias's."""

    keys: NDArray[np.int64]
    positions: NDArray[np.uint32]  # (rows, features)
    labels: NDArray[np.bool_]


class Batcher:
    """Hands out the rows of ``blocks`` in batches, which may span blocks and files."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._rest: Block | None = None

    def take(self, size: int, *, rows: int | None = None, merge: bool) -> Iterator[list[Batch]]:
        """Yield the next ``rows`` rows, or all that are left, a few batches at a time.

        With ``merge``, a batch lists each of its keys once. Most keys of a click log repeat, so
        this takes work off the thread that trains.
        """
        left = np.iinfo(np.int64).max if rows is None else rows
        while left and (block := self._gather(min(size, left))):
            count = left if len(block) >= left else len(block) // size * size or len(block)
            self._rest = block[count:]
            left -= count
            yield _as_batches(block[:count], size, merge)

    def _gather(self, rows: int) -> Block | None:
        """Join blocks until they hold ``rows`` rows or the log ends."""
        parts = [self._rest] if self._rest else []
        have, self._rest = sum(map(len, parts)), None
        while have < rows and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            have += len(block)
        if not have:
            return None
        keys = np.concatenate([part.keys for part in parts])
        return Block(keys, np.concatenate([part.labels for part in parts]))


def _as_batches(block: Block, size: int, merge: bool) -> list[Batch]:
    cuts = [*range(0, len(block), size), len(block)]
    cells = cuts[1] * block.keys.shape[1]
    keys = np.empty(block.keys.size + len(cuts), np.int64)
    positions, ends = np.empty(block.keys.shape, np.uint32), np.zeros(len(cuts), np.int64)
    bits = (2 * cells).bit_length() if merge else 0
    _list_keys(block.keys.ravel(), cells, bits, keys, positions.ravel(), ends)
    return [
        Batch(keys[first:last], positions[start:end], block.labels[start:end])
        for (start, end), (first, last) in zip(pairwise(cuts), pairwise(ends.tolist()), strict=True)
    ]


@jit
def _list_keys(
    cells: Any, batch_cells: int, bits: int, keys: Any, positions: Any, ends: Any
) -> None:
    """List each batch's keys in ``keys``, up to its entry of ``ends``.

    Unless ``bits`` is 0, a hash table of ``2**bits`` slots merges the repeats.
    """
    seen = np.empty(1 << bits, np.uint32)  # a key's position, or 0
    mask, shift = _u(len(seen) - 1), _u(64 - bits)
    for batch in range(len(ends) - 1):
        seen[:] = 0
        listed, count = keys[ends[batch] :], 1
        listed[0] = BIAS_KEY
        for cell in range(batch * batch_cells, min((batch + 1) * batch_cells, len(cells))):
            key, position = cells[_u(cell)], count
            # Listing the key first makes a free slot look like a match, so new and repeated keys
            # share one path and only a collision branches.
            listed[_u(count)] = key
            if bits:
                slot = _u(key) * _SCATTER >> shift
                while True:
                    position = seen[slot] + (seen[slot] == 0) * count
                    if listed[_u(position)] == key:
                        break
                    slot = (slot + _u(1)) & mask
                seen[slot] = position
            positions[_u(cell)] = position
            count += position == count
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
