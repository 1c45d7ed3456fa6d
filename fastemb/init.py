"""Initializers. A row's first value depends on the table's seed, the key and the column alone."""

import dataclasses as _dataclasses

import numpy as _np

from fastemb import _checks
from fastemb._records import first_values as _kernel

__all__ = ["Constant", "Normal", "TruncatedNormal", "Uniform"]


class _Initializer:
    def _first_values(self, seed: int) -> _kernel.FirstValues:
        raise NotImplementedError

    def _check(self, name: str, **limits: float) -> None:
        vars(self)[name] = _checks.check_real(name, getattr(self, name), infinite=False, **limits)


def _draws(
    kind: int, offset: float, scale: float, ceiling: float, seed: int
) -> _kernel.FirstValues:
    return _kernel.FirstValues(
        distribution=kind, offset=offset, scale=scale, ceiling=ceiling, seed=seed
    )


@_dataclasses.dataclass(frozen=True)
class Constant(_Initializer):
    """Every column starts at `value`.

    Parameters
    ----------
    value : float

    Examples
    --------
    >>> from fastemb import Table
    >>> Table(2, initializer=Constant(0.5)).lookup(7).tolist()
    [0.5, 0.5]
    """

    value: float

    def __post_init__(self) -> None:
        self._check("value")

    def _first_values(self, seed: int) -> _kernel.FirstValues:
        return _draws(_kernel.CONSTANT, self.value, 0, self.value, seed)


@_dataclasses.dataclass(frozen=True)
class Uniform(_Initializer):
    """Uniform from `low` up to, but not including, `high`.

    Parameters
    ----------
    low, high : float

    Examples
    --------
    >>> from fastemb import Table
    >>> row = Table(1000, initializer=Uniform(-1, 1)).lookup(7)
    >>> bool(-1 <= row.min() < row.max() < 1)
    True
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        self._check("low")
        self._check("high", low=self.low)
        _checks.check_real("high - low", self.high - self.low)

    def _first_values(self, seed: int) -> _kernel.FirstValues:
        ceiling = float(_np.nextafter(_np.float32(self.high), _np.float32(self.low)))
        return _draws(_kernel.UNIFORM, self.low, self.high - self.low, ceiling, seed)


@_dataclasses.dataclass(frozen=True)
class _Bell(_Initializer):
    mean: float
    std: float

    def __post_init__(self) -> None:
        self._check("mean")
        self._check("std", low=0)
        _checks.check_real("abs(mean) + 6 * std", abs(self.mean) + 6 * self.std)


@_dataclasses.dataclass(frozen=True)
class Normal(_Bell):
    """Normal. With 24 random bits a value, it reaches 5.4 `std` from `mean`.

    Parameters
    ----------
    mean, std : float

    Examples
    --------
    >>> from fastemb import Table
    >>> row = Table(10_000, initializer=Normal(0, 0.1)).lookup(7)
    >>> round(row.std().item(), 2)
    0.1
    """

    def _first_values(self, seed: int) -> _kernel.FirstValues:
        return _draws(_kernel.NORMAL, self.mean, self.std, _np.inf, seed)


@_dataclasses.dataclass(frozen=True)
class TruncatedNormal(_Bell):
    """Normal, kept within two `std` of `mean`; as in TensorFlow, `std` is that before the cut.

    Parameters
    ----------
    mean, std : float

    Examples
    --------
    >>> from fastemb import Table
    >>> row = Table(10_000, initializer=TruncatedNormal(0, 0.1)).lookup(7)
    >>> round(row.max().item(), 2)
    0.2
    """

    def _first_values(self, seed: int) -> _kernel.FirstValues:
        return _draws(_kernel.TRUNCATED_NORMAL, self.mean, self.std, _np.inf, seed)
