"""Which rows go at the end of a step. Among equals, the smaller key goes first."""

from dataclasses import dataclass

from fastemb._checks import check_int
from fastemb._kernels.usage import COUNT, LAST_STEP
from fastemb._store.store import Limits


@dataclass(frozen=True)
class _RowLimit:
    max_rows: int

    def __post_init__(self) -> None:
        vars(self).update(max_rows=check_int("max_rows", self.max_rows, low=1))


@dataclass(frozen=True)
class LRU(_RowLimit):
    """Keep at most `max_rows`, evicting the rows whose last update is oldest."""

    def _limits(self) -> Limits:
        return Limits(max_rows=self.max_rows, score=LAST_STEP)


@dataclass(frozen=True)
class LFU(_RowLimit):
    """Keep at most `max_rows`, evicting the rows whose keys occurred least often in updates."""

    def _limits(self) -> Limits:
        return Limits(max_rows=self.max_rows, score=COUNT)


@dataclass(frozen=True)
class TTL:
    """Evict a row once `steps` steps in a row have not updated it."""

    steps: int

    def __post_init__(self) -> None:
        vars(self).update(steps=check_int("steps", self.steps, low=1))

    def _limits(self) -> Limits:
        return Limits(max_age=self.steps, score=LAST_STEP)
