"""The learning curve of ``--plot``."""

import os

from fastemb.cli._errors import CommandError, require

_POINTS = 60


class Curve:
    """Log loss against rows trained on, in a bounded number of points."""

    def __init__(self, total_rows: int) -> None:
        self.training: list[tuple[int, float]] = []
        self.held_out: list[tuple[int, float]] = []
        self._total_rows, self._rows = total_rows, 0
        self._window_rows, self._window_loss = 0, 0.0

    def add_batch(self, rows: int, loss: float) -> None:
        self._rows += rows
        self._window_rows += rows
        self._window_loss += loss
        if self._rows * _POINTS >= self._total_rows * (len(self.training) + 1):
            self.training.append((self._rows, self._window_loss / self._window_rows))
            self._window_rows, self._window_loss = 0, 0.0

    def add_held_out(self, log_loss: float) -> None:
        self.held_out.append((self._rows, log_loss))


def check_plot(path: str) -> None:
    """Refuse now what would fail after training."""
    backend = require("matplotlib.backend_bases", extra="plot", purpose="--plot")
    formats = sorted(set(backend.FigureCanvasBase.get_supported_filetypes()) - {"pgf"})
    if os.path.splitext(path)[1][1:].lower() not in formats:
        raise CommandError(f"--plot {path}: the name must end in one of .{', .'.join(formats)}")
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK | os.X_OK):
        raise CommandError(f"--plot {path}: cannot write a file there")


def draw(curve: Curve, path: str, title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve.training, strict=True), label="training rows, before their update")
    if curve.held_out:
        axes.plot(*zip(*curve.held_out, strict=True), "o--", label="held-out rows, after an epoch")
    axes.set(title=title, xlabel="rows trained on", ylabel="log loss")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path)
