"""Drive a search in bounded memory: one group of queries over one piece of rows at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._jit import LINE, threads_for, work_of
from fastemb._jit.lanes import LANES
from fastemb._records.batch import Batch
from fastemb._records.formats import RowFormat
from fastemb._records.reading import Finder
from fastemb._records.schema import ABSENT, Records
from fastemb._records.widths import width_for
from fastemb._search.heaps import Heaps, sort_best_first
from fastemb._search.neighbors import Neighbors, no_neighbors
from fastemb._search.panels import TILE, Scan, decode_kernel, scan_rows
from fastemb._search.sieve import Sieve, sieve_kernel

METRICS = ("dot", "cosine")
PIECE = 1 << 17
"""About how many rows to list at a time."""

Pieces = Iterator[tuple[Int64s, Int64s]]
"""Keys with their row numbers, in any order, and each key once."""

_MOST_QUERIES, _MOST_QUERY_VALUES = 170 * TILE, 1 << 20  # in a group
_MOST_PANEL_VALUES = 4 << 20  # of all threads
_TASK_WORK = 4096  # cache lines


class Search(NamedTuple):
    """The checked arguments of `Table.top_k`."""

    queries: Float32s  # finite, and C-ordered of shape (queries, dim)
    k: int
    metric: str
    exclude: Batch | None  # a bag for each query
    among: Int64s | None  # flat, in any order, with any repeats


def find_neighbors(
    search: Search, records: Records, format: RowFormat, pieces: Callable[[], Pieces]
) -> Neighbors:
    """Search the rows that `pieces` lists. They must not change meanwhile."""
    count, dim = search.queries.shape
    found = no_neighbors(count, search.k)
    group = min(_MOST_QUERIES, _MOST_QUERY_VALUES // dim // TILE * TILE)
    for first in range(0, count if search.k else 0, group):
        last = min(first + group, count)
        heaps = _heaps_in(found, first, last, search.exclude)
        _search_group(search.queries[first:last], search.metric, heaps, records, format, pieces())
    return found


def compile_search(format: RowFormat, dim: int) -> None:
    sort_best_first.symbol()
    for rows in (0, PIECE):
        for kernel_for in (decode_kernel, sieve_kernel):
            kernel_for(format, width_for(rows, dim)[0]).symbol()


def pieces_among(finder: Finder, ordered: Int64s) -> Pieces:
    """List those of some sorted keys that have rows, without their repeats."""
    for start in range(0, len(ordered), PIECE):
        keys = ordered[start : start + PIECE]
        rows = finder.rows_of(keys)
        kept = rows != ABSENT
        kept[1:] &= keys[1:] != keys[:-1]
        kept[0] &= start == 0 or keys[0] != ordered[start - 1]
        yield keys[kept], rows[kept]


def _heaps_in(found: Neighbors, first: int, last: int, exclude: Batch | None) -> Heaps:
    heaps = Heaps(
        k=found.keys.shape[1],
        keys=found.keys[first:last],
        scores=found.scores[first:last],
        counts=found.counts[first:last],
        thresholds=np.full(last - first, -np.inf, np.float32),
        locks=np.zeros(last - first, np.int64),
    )
    if exclude is not None:
        bags: Any = exclude.some_bags(first, last)
        keys, offsets = bags.keys.copy(), bags.offsets - bags.offsets[0]
        for start, stop in itertools.pairwise(offsets.tolist()):
            keys[start:stop].sort()
        heaps.set(excluded=keys, excluded_offsets=offsets)
    return heaps


def _as_tiles(queries: Float32s, is_cosine: bool) -> Float32s:
    count, dim = queries.shape
    padded = np.zeros((count + -count % TILE, dim), np.float32)
    if is_cosine:
        norms = np.sqrt(np.square(queries, dtype=np.float64).sum(axis=1, keepdims=True))
        with np.errstate(under="ignore"):
            padded[:count] = queries / np.where(norms > 0, norms, 1)
    else:
        padded[:count] = queries
    return np.ascontiguousarray(padded.reshape(-1, TILE, dim).transpose(0, 2, 1))


def _search_group(
    queries: Float32s,
    metric: str,
    heaps: Heaps,
    records: Records,
    format: RowFormat,
    pieces: Pieces,
) -> None:
    count, dim = queries.shape
    scan = Scan(
        records=records,
        dim=dim,
        is_cosine=metric == "cosine",
        queries=count,
        tiles=_as_tiles(queries, metric == "cosine"),
        panel_size=-(-dim // LANES) * LANES * LANES,
        heaps=heaps,
    )
    sieve = Sieve(scan, scan.tiles[0, :, 0].copy()) if count == 1 else None
    row_work = work_of(1 + count // TILE, dim)
    grain = max(LANES, _TASK_WORK // row_work)
    for keys, rows in pieces:
        threads = min(threads_for(len(keys) * row_work), _MOST_PANEL_VALUES // scan.panel_size)
        _reserve_panels(scan, threads)
        width, _ = width_for(len(keys), dim)
        scan.decode = decode_kernel(format, width).address
        if sieve:
            sieve_kernel(format, width).over(len(keys), threads, sieve, keys, rows, grain=grain)
        else:
            scan_rows.over(len(keys), threads, scan, keys, rows, grain=grain)
    sort_best_first.over(count, threads_for(8 * int(heaps.counts.sum())), heaps, grain=1)


def _reserve_panels(scan: Scan, threads: int) -> None:
    if scan.panels is None or len(scan.panels) < threads * scan.panel_size:
        room = np.empty(threads * scan.panel_size + LANES, np.float32)
        scan.panels = room[-room.ctypes.data % LINE // 4 :]
