"""Ratios, verdicts, Markdown tables and the chart, all from the measured medians."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from .._targets import markdown_table
from ._suites import NARROW, SUITES, Rival


@dataclass(frozen=True)
class Result:
    """One cell: seconds a step, by side and setting."""

    suite: str
    dim: int
    rows: int
    keys: int
    distribution: str
    bag: int
    pause: float
    seconds: dict[str, dict[str, float]]

    @property
    def label(self) -> str:
        parts = [f"dim {self.dim}", self.distribution]
        parts += [f"bags of {self.bag}"] * (self.bag > 1)
        parts += [f"{self.keys:,} keys"] * (self.keys != SUITES["adagrad"].keys[0])
        parts += [f"{self.pause * 1e3:g} ms apart"] * (self.pause > 0)
        return ", ".join(parts)

    def best(self, side: str) -> float:
        return min(self.seconds[side].values())

    def ratio(self, rival: Rival) -> float:
        speed_up = self.best(rival.side.name) / self.best("fastemb")
        return 1 / speed_up if rival.overhead else speed_up


@dataclass(frozen=True)
class Summary:
    """fastemb against one rival, over a suite's cells."""

    suite: str
    comparison: str
    overhead: bool
    ratios: list[float]
    mean: float
    worst: float
    verdicts: dict[str, str]


def _comparison(rival: Rival) -> str:
    return f"time over {rival.side.name}" if rival.overhead else f"faster than {rival.side.name}"


def summarize(results: list[Result]) -> list[Summary]:
    summaries = []
    for name, suite in SUITES.items():
        for rival in suite.rivals:
            cells = [r for r in results if r.suite == name and rival.side.name in r.seconds]
            if ratios := [cell.ratio(rival) for cell in cells]:
                mean, worst = geometric_mean(ratios), (max if rival.overhead else min)(ratios)
                checks = [("mean", rival.mean, mean), ("every cell", rival.every_cell, worst)]
                if narrow := [cell.ratio(rival) for cell in cells if cell.dim == NARROW]:
                    got = geometric_mean(narrow)
                    checks.append((f"dim {NARROW} ({got:.2f}x)", rival.narrow, got))
                verdicts = {f"{of} {goal}": goal.verdict(got) for of, goal, got in checks if goal}
                summaries.append(
                    Summary(name, _comparison(rival), rival.overhead, ratios, mean, worst, verdicts)
                )
    return summaries


def summary_table(results: list[Result]) -> str:
    rows = [
        [
            SUITES[summary.suite].title,
            summary.comparison,
            str(len(summary.ratios)),
            f"{summary.mean:.2f}x",
            f"{summary.worst:.2f}x",
            "; ".join(f"{target}: {verdict}" for target, verdict in summary.verdicts.items()),
        ]
        for summary in summarize(results)
    ]
    return markdown_table(["Work", "Ratio", "Cells", "Geometric mean", "Worst", "Target"], rows)


def _milliseconds(result: Result, side: str) -> str:
    setting = min(result.seconds[side], key=result.seconds[side].get)
    value = result.best(side) * 1e3
    return f"{value:.{3 if value < 1 else 2}f}" + (f" ({setting})" if setting else "")


def suite_table(results: list[Result]) -> str:
    """Return the cells of one suite, under its title."""
    suite = SUITES[results[0].suite]
    header = ["Cell", "fastemb, ms"]
    rows = [[result.label, _milliseconds(result, "fastemb")] for result in results]
    for rival in suite.rivals:
        name = rival.side.name
        if not any(name in result.seconds for result in results):
            continue
        header += [f"{name}, ms", _comparison(rival)]
        for row, result in zip(rows, results, strict=True):
            ran = name in result.seconds
            row += [_milliseconds(result, name), f"{result.ratio(rival):.2f}x"] if ran else ["", ""]
    return f"### {suite.title}\n\n{markdown_table(header, rows)}\n"


def draw_chart(results: list[Result], path: Path) -> None:
    """Draw each speed-up over another library: a bar for the mean and a dot for each cell."""
    from matplotlib.figure import Figure

    shown = [s for s in summarize(results) if not s.overhead and "thread" not in s.comparison]
    figure = Figure(figsize=(8, 1.1 + 0.45 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for y, summary in enumerate(shown):
        axes.barh(y, summary.mean - 1, left=1, height=0.6, color="#9ecae1")
        axes.plot(summary.ratios, [y] * len(summary.ratios), "o", color="#08519c", markersize=3.5)
        place = axes.get_yaxis_transform()
        axes.text(1.01, y, f"{summary.mean:.1f}x", transform=place, va="center", weight="bold")
    axes.set_yticks(range(len(shown)), [f"{SUITES[s.suite].title}\n{s.comparison}" for s in shown])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("fastemb's speed over the peer's (bar: geometric mean; dots: cells)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0, labelsize=9)
    figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
