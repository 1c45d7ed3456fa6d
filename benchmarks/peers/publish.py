"""Draw docs/speed.svg, and rewrite the manual's tables of speeds, from docs/speed.csv.

A page gets a group's table between the comments ``<!-- speed: GROUP -->`` and ``<!-- end -->``.
The group "headline" is the rows so marked, without their commands.
"""

import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from .._command_line import parse

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
_TABLE = re.compile(r"(<!-- speed: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_FASTER, _SLOWER, _INK = "#2b6cb0", "#c2410c", "#1f2933"


class Speed(NamedTuple):
    """A row of speed.csv."""

    ratio: str  # the peer's time over fastemb's; one that is not a number is left off the chart
    from_keys: str  # the same if the peer must map keys to row numbers; empty if it takes keys
    name: str
    peer: str
    group: str
    headline: str
    command: str

    @property
    def value(self) -> float | None:
        return float(self.ratio) if re.fullmatch(r"\d+(\.\d+)?", self.ratio) else None

    @property
    def label(self) -> str:
        return self.ratio if self.value is None else f"{self.ratio}x" + ", slower" * self.is_loss

    @property
    def is_loss(self) -> bool:
        return self.value is not None and self.value < 1


def read_speeds() -> list[Speed]:
    with (ROOT / "docs/speed.csv").open(newline="") as file:
        return [Speed(**row) for row in csv.DictReader(file)]


def _table(speeds: list[Speed], group: str) -> str:
    chosen = [s for s in speeds if (s.headline if group == "headline" else s.group == group)]
    lines = [
        ["Work", "Beside", "fastemb's speed", "If the peer maps keys", "Command"],
        ["---", "---", "--:", "--:", "---"],
    ]
    for speed in chosen:
        label = f"**{speed.label}**" if speed.is_loss else speed.label
        from_keys = speed.from_keys and f"{speed.from_keys}x"
        lines.append([speed.name, speed.peer, label, from_keys, f"`{speed.command}`"])
    columns = 4 if group == "headline" else 5
    return "".join(f"| {' | '.join(line[:columns])} |\n" for line in lines)


def with_tables(page: str, speeds: list[Speed]) -> str:
    return _TABLE.sub(lambda found: f"{found[1]}\n{_table(speeds, found[2])}\n{found[3]}", page)


def draw_chart(speeds: list[Speed], path: Path) -> None:
    """Draw a bar for each speed, from the line at which fastemb and the peer are level."""
    import matplotlib
    from matplotlib.figure import Figure

    shown = [speed for speed in speeds if speed.value]
    height = 0.7 + 0.25 * (len(shown) + 1.3 * len({speed.group for speed in shown}))
    figure = Figure(figsize=(8.6, height))
    axes = figure.add_axes((0.5, 0.55 / height, 0.48, 1 - 0.6 / height))
    margin = matplotlib.transforms.blended_transform_factory(figure.transFigure, axes.transData)
    style = {"va": "center", "fontsize": 9, "color": _INK}
    y = 0.0
    for group, members in itertools.groupby(shown, lambda speed: speed.group):
        axes.text(0.015, y, group, transform=margin, weight="bold", **style)
        for speed in members:
            y += 1
            color = _SLOWER if speed.is_loss else _FASTER
            axes.text(0.03, y, speed.name, transform=margin, **style)
            axes.text(0.36, y, speed.peer, transform=margin, **style)
            axes.barh(y, speed.value - 1, left=1, height=0.7, color=color)
            axes.text(1.06 * max(speed.value, 1), y, speed.label, **style | {"color": color})
        y += 1.3
    values = [speed.value for speed in shown]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(0.8, *values) / 1.1, 1.7 * max(2, *values)), ylim=(y - 0.6, -0.7), yticks=[])
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("fastemb's speed over the peer's", fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastemb"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parse(__doc__)
    speeds = read_speeds()
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), speeds))
    draw_chart(speeds, ROOT / "docs/speed.svg")


if __name__ == "__main__":
    main()
