"""Shuffles a log of any length in bounded memory.

Each window of rows is shuffled and written to a temporary file in small pieces. The pieces are read
back so that every new window draws evenly on all the old ones, and each is shuffled again.
"""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from fastemb._clicks.examples import Examples, regroup

WINDOW_KEYS = 1 << 20
_PIECES = 256  # of a window


def shuffled(blocks: Iterable[Examples], rng: np.random.Generator) -> Iterator[Examples]:
    windows = _shuffled_windows(blocks, rng)
    if (first := next(windows, None)) is None:
        return
    if first.size < WINDOW_KEYS:  # the whole log
        yield first
        return
    with tempfile.TemporaryFile() as file:
        offsets, turns = [], []
        for window in itertools.chain([first], windows):
            pieces = min(_PIECES, len(window))
            edges = np.arange(pieces + 1) * len(window) // pieces
            offsets.append(np.empty(pieces, np.int64))
            for piece, (start, end) in enumerate(itertools.pairwise(edges)):
                offsets[-1][piece] = file.tell()
                pickle.dump(window[start:end], file, pickle.HIGHEST_PROTOCOL)
            turns.append((np.arange(pieces) + rng.random(pieces)) / pieces)

        def read_back() -> Iterator[Examples]:
            for offset in np.concatenate(offsets)[np.concatenate(turns).argsort()]:
                file.seek(offset)
                yield pickle.load(file)

        yield from _shuffled_windows(read_back(), rng)


def _shuffled_windows(blocks: Iterable[Examples], rng: np.random.Generator) -> Iterator[Examples]:
    return (each.reordered(rng.permutation(len(each))) for each in regroup(blocks, WINDOW_KEYS))
