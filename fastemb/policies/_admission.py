"""When a key gets a row."""

from dataclasses import KW_ONLY, dataclass

from fastemb._checks import check_int
from fastemb._index.buckets import MAX_ROWS


@dataclass(frozen=True)
class MinCount:
    """Give a key a row in the step that brings its occurrences to `n`.

    Until then it reads its first value and its gradients are dropped. Counts are exact for up to
    `max_keys` waiting keys. A step that leaves more forgets those seen longest ago, among equals
    the smaller key; a forgotten key counts from zero again.

    Parameters
    ----------
    n : int
        Occurrences in steps, repeats within one step included.
    max_keys : int
        The most keys that may wait.

    Examples
    --------
    >>> from fastemb import Table, optim
    >>> table = Table(1, optimizer=optim.SGD(0.1), admission=MinCount(2))
    >>> for key in 7, 8, 7:
    ...     table.apply_gradients([key], [[1]])
    >>> table.keys().tolist()
    [7]
    """

    n: int
    _: KW_ONLY
    max_keys: int = 4_000_000

    def __post_init__(self) -> None:
        vars(self).update(
            n=check_int("n", self.n, low=1),
            max_keys=check_int("max_keys", self.max_keys, low=1, high=MAX_ROWS),
        )
