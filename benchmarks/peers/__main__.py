"""Time fastemb beside FBGEMM, PyTorch, TFRA and the memory floor, and print Markdown tables.

A step is a lookup and then an update. Contenders take turns in short bursts, a cell's time is the
median over its bursts, and every contender's rows are checked against one plain model.
"""

import argparse
import contextlib
import itertools
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numba

import fastemb

from .._command_line import Some, parse
from .._turns import medians
from . import _report
from ._hosts import ChildHost, Host
from ._report import Result
from ._suites import GRID, SUITES, Side
from ._workload import Cell, Shape

Hosts = dict[str, Host | ChildHost]

_BURST_SECONDS = 0.08
_PACKAGES = {
    "local": ("numba", "numpy"),
    "baseline": (),
    "torch": ("torch", "fbgemm-gpu-cpu"),
    "tfra": ("tensorflow-recommenders-addons", "tensorflow"),
}


def _cell_name(cell: Cell) -> str:
    return f"{cell.distribution}-{cell.bag}"


def _parse_options() -> argparse.Namespace:
    rivals = sorted({rival.side.name for suite in SUITES.values() for rival in suite.rivals})
    options = parse(
        __doc__,
        suites=Some(SUITES),
        dims=[],
        cells=Some(map(_cell_name, GRID), ()),
        rows=2_000_000,
        batch_size=0,
        repeats=5,
        skip=Some(rivals, ()),
        tfra=Path,
        baseline=Path,
        json=Path,
        chart=Path,
        replay=Path,
    )
    if not options.tfra and "FASTEMB_BENCH_TFRA" in os.environ:
        options.tfra = Path(os.environ["FASTEMB_BENCH_TFRA"])
    if options.batch_size and options.batch_size % 128:
        sys.exit("--batch-size must be a multiple of 128, to fill 8 tables with bags of 16")
    if options.rows < 1000:
        sys.exit("--rows must be at least 1000")
    if options.tfra and not (options.tfra / "bin" / "python").exists():
        sys.exit(f"--tfra: {options.tfra} has no bin/python")
    if options.baseline and not (options.baseline / "fastemb" / "__init__.py").exists():
        sys.exit(f"--baseline: {options.baseline} is not a checkout of fastemb")
    if not options.baseline:
        options.skip = [*options.skip, "baseline"]
    return options


def _start_hosts(tfra: Path | None, baseline: Path | None) -> Hosts:
    hosts = {"local": Host(), "torch": ChildHost(sys.executable, {"THP_MEM_ALLOC_ENABLE": "1"})}
    if baseline:
        hosts["baseline"] = ChildHost(sys.executable, {}, baseline.absolute())
    if tfra:
        settings = {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
        hosts["tfra"] = ChildHost(str(tfra.absolute() / "bin" / "python"), settings)
    return hosts


def _describe_machine(hosts: Hosts) -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    machine = {
        "CPU": model[1] if model else platform.machine(),
        "threads": str(numba.config.NUMBA_NUM_THREADS),
        "Python": platform.python_version(),
        "fastemb": fastemb.__version__,
    }
    for name, host in hosts.items():
        machine |= host.call("versions", _PACKAGES[name])
    return machine


def _can_run(side: Side, dim: int, machine: dict[str, str]) -> bool:
    if side.needs not in machine:
        reason = f"{side.needs} is not installed" + " (see --tfra)" * (side.host == "tfra")
    elif dim % side.dim_multiple:
        reason = f"it needs a multiple of {side.dim_multiple}"
    else:
        return True
    print(f"Skipping {side.name} at dim {dim}: {reason}.", file=sys.stderr)
    return False


def _measure(
    shape: Shape, cells: list[Cell], sides: list[Side], hosts: Hosts, repeats: int
) -> Iterator[tuple[Cell, dict[str, dict[str, float]]]]:
    """Build every setting of every side once, then interleave them on each cell."""
    entries = {}
    for side in sides:
        for setting, make in side.settings.items():
            entries[side.name, setting] = hosts[side.host]
            hosts[side.host].call("create", (side.name, setting), make, shape)
    for cell in cells:
        for name, host in entries.items():
            host.call("ask", name, "load", cell)
        bursts = {
            name: partial(host.call, "ask", name, "burst", _BURST_SECONDS, 2)
            for name, host in entries.items()
        }
        times = medians(bursts, repeats)
        seconds = {side.name: {} for side in sides}
        for name, host in entries.items():
            host.call("ask", name, "check")
            seconds[name[0]][name[1]] = times[name]
        yield cell, seconds
    for host in hosts.values():
        host.call("clear")


def _run_suite(
    name: str, options: argparse.Namespace, hosts: Hosts, machine: dict[str, str]
) -> Iterator[Result]:
    suite = SUITES[name]
    cells = [cell for cell in suite.cells if not options.cells or _cell_name(cell) in options.cells]
    rivals = [rival.side for rival in suite.rivals if rival.side.name not in options.skip]
    rows = options.rows - options.rows % (8 * suite.tables)
    sizes = [options.batch_size] if options.batch_size else suite.keys
    for dim, keys in itertools.product(options.dims or suite.dims, sizes):
        sides = [side for side in rivals if _can_run(side, dim, machine)]
        if not (cells and sides and _can_run(suite.ours, dim, machine)):
            continue
        shape = Shape(suite.optimizer, dim, rows, keys * suite.tables, suite.tables)
        for cell, seconds in _measure(shape, cells, [suite.ours, *sides], hosts, options.repeats):
            yield Result(name, dim, rows, keys, **asdict(cell), seconds=seconds)


def _run(options: argparse.Namespace) -> tuple[dict[str, str], list[Result]]:
    results = []
    with contextlib.ExitStack() as stack:
        hosts = _start_hosts(options.tfra, options.baseline)
        for host in hosts.values():
            stack.callback(host.close)
        machine = _describe_machine(hosts)
        for name in options.suites:
            if cells := list(_run_suite(name, options, hosts, machine)):
                print(_report.suite_table(cells), flush=True)
                results += cells
    return machine, results


def _replay(path: Path) -> tuple[dict[str, str], list[Result]]:
    saved = json.loads(path.read_text())
    results = [Result(**result) for result in saved["results"]]
    for _, cells in itertools.groupby(results, lambda result: result.suite):
        print(_report.suite_table(list(cells)))
    return saved["machine"], results


def main() -> None:
    options = _parse_options()
    machine, results = _replay(options.replay) if options.replay else _run(options)
    if not results:
        sys.exit("Nothing was measured: no chosen cell has a rival that can run.")
    print(f"### Summary\n\n{_report.summary_table(results)}\n")
    print("; ".join(f"{name} {value}" for name, value in machine.items()))
    if options.json:
        lists = {"results": results, "summary": _report.summarize(results)}
        report = {"machine": machine} | {key: [*map(asdict, items)] for key, items in lists.items()}
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.chart:
        _report.draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
