"""The comparisons: who meets whom, on what work, and with which target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from .._data import DISTRIBUTIONS
from .._targets import Target
from ._contender import Contender
from ._fastemb import Fastemb, FastembCollection, FastembInTorchLoop
from ._floor import Floor
from ._tfra import Tfra
from ._torch import Fbgemm, Pytorch
from ._workload import Cell

NARROW = 16
GRID = tuple(Cell(distribution, bag) for distribution in DISTRIBUTIONS for bag in (1, 16))
_FBGEMM_PACKAGE = "fbgemm-gpu-cpu"
UNPOOLED = tuple(cell for cell in GRID if cell.bag == 1)


@dataclass(frozen=True)
class Side:
    """One side of a comparison. In each cell its fastest setting counts."""

    name: str
    host: str
    settings: dict[str, Callable[..., Contender]]
    dim_multiple: int = 1
    needs: str = "numba"  # a package


@dataclass(frozen=True)
class Rival:
    """A side that fastemb is set against, and the targets for the ratio."""

    side: Side
    mean: Target | None = None
    every_cell: Target | None = None
    narrow: Target | None = None  # the mean at the width NARROW
    overhead: bool = False  # the ratio is fastemb's time over the rival's, not the reverse


@dataclass(frozen=True)
class Suite:
    title: str
    optimizer: str
    rivals: tuple[Rival, ...]
    ours: Side = field(default_factory=lambda: _ours(Fastemb))
    cells: tuple[Cell, ...] = GRID
    dims: tuple[int, ...] = (NARROW, 64, 128)
    keys: tuple[int, ...] = (131_072,)  # a step, for each table
    tables: int = 1


def _ours(make: Callable[..., Contender], name: str = "fastemb", host: str = "local") -> Side:
    return Side(name, host, {"": make})


def _fbgemm(settings: dict[str, dict[str, int]], train: bool = True) -> Side:
    makers = {name: partial(Fbgemm, train=train, **options) for name, options in settings.items()}
    return Side("FBGEMM", "torch", makers, dim_multiple=4, needs=_FBGEMM_PACKAGE)


def _and_from_keys(rival: Rival) -> tuple[Rival, Rival]:
    """Return a rival that is handed row numbers, and the same one when it must find them."""
    side = rival.side
    settings = {name: partial(make, from_keys=True) for name, make in side.settings.items()}
    name = f"{side.name}-from-keys"
    return rival, Rival(replace(side, name=name, settings=settings, needs=_FBGEMM_PACKAGE))


def _baseline(*, narrow: float, mean: float = 1) -> Rival:
    """The targets are over version 0.1.0."""
    side = _ours(Fastemb, "baseline", "baseline")
    return Rival(side, Target(at_least=mean), Target(at_least=1), Target(at_least=narrow))


_SPLITS = {"1 table": {"split": 1}, "8 tables": {"split": 8}}
_THREADS = {"all threads": {}, "1 thread": {"threads": 1}}
_FBGEMM = _fbgemm(_SPLITS)
_PYTORCH = Side("PyTorch", "torch", {"": Pytorch}, needs="torch")
_TFRA = Side("TFRA", "tfra", {"": Tfra}, needs="tensorflow-recommenders-addons")


def _small_steps(title: str, *, pause: float, at_least: float) -> Suite:
    return Suite(
        title,
        "adagrad",
        _and_from_keys(Rival(_fbgemm(_THREADS), every_cell=Target(at_least=at_least))),
        cells=tuple(Cell(name, pause=pause) for name in DISTRIBUTIONS),
        dims=(16,),
        keys=(256,),
    )


SUITES = {
    "rowwise": Suite(
        "Row-wise Adagrad step",
        "rowwise",
        (
            *_and_from_keys(Rival(_FBGEMM, Target(at_least=1.7), Target(at_least=1.2))),
            _baseline(narrow=1.4, mean=1.2),
        ),
    ),
    "sgd": Suite(
        "SGD step",
        "sgd",
        (
            *_and_from_keys(Rival(_FBGEMM, Target(at_least=2.5), Target(at_least=1.3))),
            _baseline(narrow=1.25),
        ),
    ),
    "adagrad": Suite(
        "Adagrad step",
        "adagrad",
        (
            *_and_from_keys(Rival(_FBGEMM, Target(at_least=6), Target(at_least=3))),
            Rival(_PYTORCH),
            _baseline(narrow=1.25),
        ),
    ),
    "adam": Suite(
        "Adam step",
        "adam",
        (*_and_from_keys(Rival(_PYTORCH, Target(at_least=10))), _baseline(narrow=1.25)),
    ),
    "tfra": Suite(
        "Adam step, bags of 1",
        "adam",
        (Rival(_TFRA, Target(at_least=10)),),
        cells=UNPOOLED,
    ),
    "lookup": Suite(
        "Lookup alone",
        "adagrad",
        _and_from_keys(
            Rival(_fbgemm(_SPLITS, train=False), Target(at_least=1.7), Target(at_least=1))
        ),
        ours=_ours(partial(Fastemb, train=False)),
    ),
    "floor": Suite(
        "Adagrad step, check_finite=False",
        "adagrad",
        (
            Rival(
                Side("floor", "local", {"": Floor}, 16),
                Target(at_most=1.6),
                Target(at_most=2.8),
                overhead=True,
            ),
        ),
        ours=_ours(partial(Fastemb, check_finite=False)),
    ),
    "collection": Suite(
        "Collection of 26 tables",
        "adagrad",
        _and_from_keys(Rival(_fbgemm({"": {}}), Target(at_least=4.5))),
        ours=_ours(FastembCollection),
        cells=UNPOOLED,
        dims=(16,),
        keys=(2048,),
        tables=26,
    ),
    "small": _small_steps("Small steps, back to back", pause=0, at_least=8),
    "small-apart": _small_steps("Small steps, 5 ms apart", pause=0.005, at_least=5),
    "torch-loop": Suite(
        "Steps inside a PyTorch loop",
        "adagrad",
        (Rival(_ours(Fastemb, "steps alone"), every_cell=Target(at_most=1.3), overhead=True),),
        ours=_ours(FastembInTorchLoop, host="torch"),
        cells=UNPOOLED,
        dims=(16,),
        keys=(16_384, 131_072),
    ),
}
