"""Held-out AUC and log loss, in four bytes a row."""

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 16


class HeldOut:
    """Collects logits in one array: clicks from the front, the others from the back."""

    def __init__(self, rows: int) -> None:
        self._logits = np.empty(rows, np.float32)
        self._loss = 0.0
        self.clicks = self.others = 0

    def add(self, logits: NDArray[np.float32], labels: NDArray[np.bool_]) -> None:
        clicks, others = logits[labels], logits[~labels]
        end = len(self._logits) - self.others
        self._logits[self.clicks : self.clicks + len(clicks)] = clicks
        self._logits[end - len(others) : end] = others
        self.clicks += len(clicks)
        self.others += len(others)
        self._loss += float(np.logaddexp(0, np.where(labels, -logits, logits)).sum(dtype=float))

    def log_loss(self) -> float:
        return self._loss / len(self._logits)

    def auc(self) -> float:
        """Return how often a click outranks another row, with ties counting half."""
        clicks, others = self._logits[: self.clicks], self._logits[self.clicks :]
        clicks.sort()
        others.sort()
        twice_wins = 0
        for start in range(0, len(clicks), _CHUNK):
            chunk = clicks[start : start + _CHUNK]
            twice_wins += int(others.searchsorted(chunk).sum())
            twice_wins += int(others.searchsorted(chunk, side="right").sum())
        return twice_wins / (2 * self.clicks * self.others)
