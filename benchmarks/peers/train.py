"""Time `fastemb train` beside the same model in PyTorch, on a generated Criteo-shaped file.

Each time is a whole process: imports, reading, one epoch and the held-out scores. PyTorch runs in
two styles, each at the thread count that was faster on a short file. All must agree on the result.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ._torch_train import STYLES

_TARGET = 5
_PROBE_ROWS = 40_000
_TOLERANCE = 0.003  # the first values are random, and differ between the libraries


def _run(module: str, *arguments: object) -> dict[str, Any]:
    """Run a module in a new process. Return the JSON it prints, with its time and peak memory."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(output or "{}") | {"seconds": seconds, "peak": peak}


def _fastemb(factors: int, *arguments: object) -> dict[str, Any]:
    flags = ("--label", 0, "--numeric", "1-13", "--factors", factors, "--json")
    return _run("fastemb", "train", *arguments, *flags)


def _torch(factors: int, path: Path, style: str, threads: int) -> dict[str, Any]:
    return _run("benchmarks.peers._torch_train", path, style, threads, factors)


def _generate(folder: Path, rows: int) -> Path:
    path = folder.resolve() / f"clicks-{rows}.tsv"
    if not path.exists():
        _run("benchmarks.peers._click_log", path.with_suffix(".part"), rows)
        path.with_suffix(".part").rename(path)
    return path


def _best_threads(factors: int, probe: Path, style: str) -> int:
    counts = {1, os.cpu_count() or 1}
    return min(counts, key=lambda n: _torch(factors, probe, style, n)["loop_seconds"])


def _compare(options: argparse.Namespace, folder: Path) -> None:
    factors = options.factors
    probe, path = _generate(folder, min(_PROBE_ROWS, options.rows)), _generate(folder, options.rows)
    _fastemb(factors, probe)  # fills the compile cache
    threads = {s: options.threads or _best_threads(factors, probe, s) for s in options.styles}
    runs: dict[str, list[dict[str, Any]]] = {}
    for _ in range(options.repeats):
        runs.setdefault("fastemb train", []).append(_fastemb(factors, path))
        for style, count in threads.items():
            name = f"PyTorch, {style}, {count} thread{'s' * (count > 1)}"
            runs.setdefault(name, []).append(_torch(factors, path, style, count))

    seconds = {name: statistics.median(r["seconds"] for r in each) for name, each in runs.items()}
    ours = runs["fastemb train"][0]
    print(f"{options.rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB, {factors} factors\n")
    print("| Contender | Seconds | Times fastemb's | Peak MB | Keys | AUC | Log loss |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (run, *_) in runs.items():
        print(
            f"| {name} | {seconds[name]:.1f} | {seconds[name] / seconds['fastemb train']:.2f} "
            f"| {run['peak'] / 1e6:,.0f} | {run['keys']:,} | {run['auc']:.5f} "
            f"| {run['log_loss']:.5f} |"
        )
        gap = max(abs(run[figure] - ours[figure]) for figure in ("auc", "log_loss"))
        if run["keys"] != ours["keys"] or gap > _TOLERANCE:
            sys.exit(f"{name} did not compute the same model")
    ratio = min(list(seconds.values())[1:]) / seconds["fastemb train"]
    verdict = "met" if ratio >= _TARGET else "missed"
    print(f"\n{ratio:.2f}x the fastest PyTorch; the target of {_TARGET}x is {verdict}.")

    # The file twice, with the same rows trained on: the same keys, and six times the held-out rows.
    longer = _fastemb(factors, path, path, "--holdout", 0.6)
    extra_rows = longer["holdout_rows"] - ours["holdout_rows"]
    print(
        f"The table takes {ours['nbytes'] / 1e6:,.0f} MB. {extra_rows:,} more held-out rows move "
        f"the peak by {(longer['peak'] - ours['peak']) / extra_rows:.1f} bytes a row."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.train", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=5_000_000, help="default: %(default)s")
    add("--factors", type=int, default=8, help="default: %(default)s")
    add("--repeats", type=int, default=1, help="turns for each contender (default: %(default)s)")
    add("--styles", nargs="+", choices=STYLES, default=list(STYLES), help="default: both")
    add("--threads", type=int, help="PyTorch's threads (default: whichever is faster)")
    add("--folder", type=Path, help="keep and reuse the generated files here")
    options = parser.parse_args()
    if options.rows < 1000 or options.repeats < 1:
        parser.error("--rows must be at least 1000, and --repeats at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        _compare(options, folder)


if __name__ == "__main__":
    main()
