"""Targets, and the Markdown tables that set measurements beside them."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    """A bound on a measurement, from below, from above or both."""

    at_least: float | None = None
    at_most: float | None = None

    def verdict(self, value: float) -> str:
        high_enough = self.at_least is None or value >= self.at_least
        low_enough = self.at_most is None or value <= self.at_most
        return "met" if high_enough and low_enough else "MISSED"

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return ", ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)


def tracked(unit: str, *, at_most: float | None = None) -> Callable[[Callable], Callable]:
    """Give a ``track_`` benchmark its unit and target. asv takes lower as better.

    asv knows nothing of targets, so the verdict goes to stderr, which ``asv run -e`` shows.
    """
    target = None if at_most is None else Target(at_most=at_most)

    def label(benchmark: Callable) -> Callable:
        @functools.wraps(benchmark)
        def measure(*arguments: Any) -> float:
            value = benchmark(*arguments)
            verdict = f" (target: {target}, {target.verdict(value)})" if target else ""
            print(f"{value:.3g} {unit}{verdict}", file=sys.stderr)
            return value

        measure.unit = unit  # type: ignore[attr-defined]
        return measure

    return label


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table whose columns also line up in a terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
