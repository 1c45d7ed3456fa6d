"""Time lookups of int8 serving tables beside torch's `embedding_bag_byte_rowwise_offsets`.

torch is given row numbers, or else keys that it maps to them. The sides take turns in one process,
and must give the same sums. On row numbers torch runs with int32 and with int64; the faster counts.
"""

import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fastemb

from .._command_line import parse
from .._data import scramble
from .._targets import Target, markdown_table
from .._turns import median_seconds
from .__main__ import _cell_name
from ._row_numbers import RowNumbers
from ._suites import GRID, SUITES
from ._workload import Batch, Shape, make_batches

MEAN, MAPPED = Target(at_least=1), Target(at_most=1.4)
TABLES = ("loaded", "mapped")


def _quantized(shape: Shape, path: Path) -> tuple[dict[str, fastemb.Table], Any]:
    """Return the same rows as serving tables, and as torch's packed weight."""
    import torch

    table = fastemb.Table(shape.dim, capacity=shape.rows)
    packed = torch.empty(shape.rows, shape.dim + 8, dtype=torch.uint8)
    for rows in np.array_split(np.arange(shape.rows), 1 + shape.rows // 32_768):
        table.assign(scramble(rows), values := shape.first_values(rows))
        piece = torch.ops.quantized.embedding_bag_byte_prepack(torch.from_numpy(values))
        packed[rows[0] : rows[-1] + 1] = piece
    fastemb.save(table, path, serving="int8")
    return {kind: fastemb.load(path, mmap=kind == "mapped") for kind in TABLES}, packed


def _fastemb_side(table: fastemb.Table, batches: list[Batch], bag: int) -> Callable:
    keys, offsets = itertools.cycle([scramble(batch.rows) for batch in batches]), batches[0].offsets
    # A user builds Bags for every batch, so their checks are timed.
    return lambda: table.lookup(fastemb.Bags(next(keys), offsets) if bag > 1 else next(keys))


def _torch_side(packed: Any, batches: list[Batch], dtype: str) -> Callable:
    import torch

    rows = itertools.cycle([torch.tensor(batch.rows.astype(dtype)) for batch in batches])
    offsets = torch.tensor(batches[0].offsets.astype(dtype))
    pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    return lambda: pool(packed, next(rows), offsets, include_last_offset=True)


def _torch_from_keys(packed: Any, batches: list[Batch], mapping: RowNumbers) -> Callable:
    import torch

    keys = itertools.cycle([mapping.keys_of(batch.rows) for batch in batches])
    offsets = torch.tensor(batches[0].offsets)
    pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    return lambda: pool(packed, mapping(next(keys)), offsets, include_last_offset=True)


def measure(shape: Shape, repeats: int, path: Path) -> Iterator[list[float]]:
    """For each cell of the grid, yield torch's seconds, those from keys, and each table's."""
    tables, packed = _quantized(shape, path)
    mapping = RowNumbers(shape.rows, shape.rows)
    for cell in GRID:
        batches = make_batches(shape, cell)
        ours = {kind: _fastemb_side(table, batches, cell.bag) for kind, table in tables.items()}
        peers = {dtype: _torch_side(packed, batches, dtype) for dtype in ("int32", "int64")}
        expected = peers["int64"]().numpy()
        others = ours | {"from keys": _torch_from_keys(packed, batches, mapping)}
        for call in others.values():
            np.testing.assert_allclose(call(), expected, atol=1e-5)
        seconds = median_seconds(others | peers, repeats)
        yield [min(seconds[name] for name in peers), *(seconds[n] for n in ("from keys", *TABLES))]


def main() -> None:
    suite = SUITES["lookup"]
    options = parse(
        __doc__, dims=list(suite.dims), rows=2_000_000, keys=suite.keys[0], repeats=5, small=False
    )
    if options.small:
        options.dims, options.rows, options.keys, options.repeats = [16], 20_000, 2048, 1
    if options.keys % 16:
        sys.exit("--keys must be a multiple of 16")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch too
    lines, times, mapping_costs = [], [], []
    for dim in options.dims:
        with tempfile.TemporaryDirectory() as folder:
            shape = Shape("sgd", dim, options.rows, options.keys)
            measured = measure(shape, options.repeats, Path(folder) / "int8")
            for cell, seconds in zip(GRID, measured, strict=True):
                times.append(seconds)
                mapping_costs += [seconds[-1] / seconds[-2]] * (cell.bag > 1)
                lines.append([str(dim), _cell_name(cell), *(f"{s * 1e3:.2f}" for s in seconds)])
    print(f"### int8 lookup, ms: {options.keys:,} keys in {options.rows:,} rows\n")
    print(markdown_table(["dim", "Keys-bag", "torch", "From keys", "Loaded", "Mapped"], lines))
    print()
    peer, from_keys, *ours = np.transpose(times)
    for kind, own in zip(TABLES, ours, strict=True):
        mean, keyed = (statistics.geometric_mean(theirs / own) for theirs in (peer, from_keys))
        verdict = f"{MEAN}: {MEAN.verdict(mean)}"
        print(f"Geometric mean, {kind}: {mean:.2f}x ({verdict}); {keyed:.2f}x from keys")
    worst = max(mapping_costs)
    print(f"Pooled, mapped over loaded, at worst: {worst:.2f}x ({MAPPED}: {MAPPED.verdict(worst)})")


if __name__ == "__main__":
    main()
