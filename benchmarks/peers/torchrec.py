"""Time forward, backward and step of EmbeddingBagCollection beside TorchRec's fused CPU module.

All sides use Adagrad and take turns in short bursts in one process. A time is the median over the
bursts, and every side's rows are checked afterwards. TorchRec gets its faster thread count.
"""

import os
import sys
from functools import partial

from .._command_line import parse
from .._targets import Target, markdown_table
from .._turns import medians
from ._workload import Cell, Shape
from .dlrm import TABLES

SPEEDUP, CLIPPING_COST = Target(at_least=3), Target(at_most=1.4)
HEADER = ["Cell", "TorchRec, ms", "fastemb, ms", "Speed-up", "From keys", "Clipped, over not"]


def measure(shape: Shape, bag: int, repeats: int) -> dict[str, dict[str, float]]:
    """Return the seconds of each side's step, for each distribution of keys."""
    from ._torchrec_sides import FastembBags, FusedTorchrec, FusedTorchrecFromKeys

    sides = {
        "TorchRec": FusedTorchrec(shape),
        "fastemb": FastembBags(shape),
        "TorchRec on one thread": FusedTorchrec(shape, threads=1),
        "from keys": FusedTorchrecFromKeys(shape),
        "from keys on one thread": FusedTorchrecFromKeys(shape, threads=1),
        "clipped": FastembBags(shape, clips=True),
    }
    seconds = {}
    for distribution in "zipf", "uniform":
        for side in sides.values():
            side.load(Cell(distribution, bag))
        bursts = {name: partial(side.burst, 0.05, 4) for name, side in sides.items()}
        seconds[distribution] = medians(bursts, repeats)
        for side in sides.values():
            side.check()
    return seconds


def main() -> None:
    options = parse(__doc__, dims=[16, 64], rows=2_000_000, batch_size=2048, bag=1, repeats=9)
    if any(dim % 4 for dim in options.dims) or options.rows < 1000:
        sys.exit("FBGEMM needs --dims that are multiples of 4, and --rows at least 1000")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, the peer's best setting
    rows, keys = options.rows - options.rows % TABLES, options.batch_size * options.bag * TABLES
    lines, speedups, costs = [], [], []
    for dim in options.dims:
        shape = Shape("adagrad", dim, rows, keys, TABLES)
        for distribution, step in measure(shape, options.bag, options.repeats).items():
            theirs, ours = min(step["TorchRec"], step["TorchRec on one thread"]), step["fastemb"]
            speedups.append(theirs / ours)
            costs.append(step["clipped"] / ours)
            times = [f"{seconds * 1e3:.2f}" for seconds in (theirs, ours)]
            keyed = min(step["from keys"], step["from keys on one thread"]) / ours
            ratios = [f"{ratio:.2f}x" for ratio in (speedups[-1], keyed, costs[-1])]
            lines.append([f"dim {dim}, {distribution}", *times, *ratios])
    print(f"### {TABLES} tables, {options.batch_size} samples, bags of {options.bag}\n")
    print(markdown_table(HEADER, lines), end="\n\n")
    print(f"Speed-up in every cell {SPEEDUP}: {SPEEDUP.verdict(min(speedups))}")
    print(f"A clipped step's time {CLIPPING_COST}: {CLIPPING_COST.verdict(max(costs))}")


if __name__ == "__main__":
    main()
