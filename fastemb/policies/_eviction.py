"""Which rows go at the end of a step. Among equals, the smaller key goes first."""

from dataclasses import dataclass

from fastemb._checks import check_int
from fastemb._index.eviction import Order
from fastemb._records.schema import COUNT, LAST_STEP


@dataclass(frozen=True)
class _RowLimit:
    max_rows: int

    def __post_init__(self) -> None:
        vars(self).update(max_rows=check_int("max_rows", self.max_rows, low=1))


@dataclass(frozen=True)
class LRU(_RowLimit):
    """Keep at most `max_rows`, evicting the rows whose last update is oldest.

    Parameters
    ----------
    max_rows : int

    Examples
    --------
    >>> from fastemb import Table, optim
    >>> table = Table(1, optimizer=optim.SGD(0.1), eviction=LRU(2))
    >>> for key in 7, 7, 8, 9:
    ...     table.apply_gradients([key], [[1]])
    >>> table.keys().tolist()
    [8, 9]
    """

    def _order(self) -> Order:
        return Order.by(LAST_STEP, max_rows=self.max_rows)


@dataclass(frozen=True)
class LFU(_RowLimit):
    """Keep at most `max_rows`, evicting the rows whose keys occurred least often in updates.

    Parameters
    ----------
    max_rows : int

    Examples
    --------
    >>> from fastemb import Table, optim
    >>> table = Table(1, optimizer=optim.SGD(0.1), eviction=LFU(2))
    >>> for key in 7, 7, 8, 9:
    ...     table.apply_gradients([key], [[1]])
    >>> table.keys().tolist()
    [7, 9]
    """

    def _order(self) -> Order:
        return Order.by(COUNT, max_rows=self.max_rows)


@dataclass(frozen=True)
class TTL:
    """Evict a row once `steps` steps in a row have not updated it.

    Parameters
    ----------
    steps : int

    Examples
    --------
    >>> from fastemb import Table, optim
    >>> table = Table(1, optimizer=optim.SGD(0.1), eviction=TTL(2))
    >>> for key in 7, 8, 8:
    ...     table.apply_gradients([key], [[1]])
    >>> table.keys().tolist()
    [8]
    """

    steps: int

    def __post_init__(self) -> None:
        vars(self).update(steps=check_int("steps", self.steps, low=1))

    def _order(self) -> Order:
        return Order.by(LAST_STEP, max_age=self.steps)
