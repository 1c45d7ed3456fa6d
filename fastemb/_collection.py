"""Many tables in one call."""

import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from fastemb._bags import Ids, as_batch
from fastemb._checks import Float32s, check_real
from fastemb._gradients import Given, check_gradients, take_step
from fastemb._kernels.strands import assign_threads, run_strands
from fastemb._kernels.threads import Team, work_of
from fastemb._store.turns import Turn, wait_to_read
from fastemb._table import Table
from fastemb.init import Constant


class Collection:
    """Named tables, and the features that read them.

    Parameters
    ----------
    tables : mapping of name to Table
    features : mapping of feature name to table name, or None
        Several features may share a table. By default each table is its own feature.

    Examples
    --------
    >>> from fastemb import init, optim
    >>> items = Table(1, optimizer=optim.SGD(1.0), initializer=init.Constant(0))
    >>> model = Collection({"items": items}, features={"seen": "items", "shown": "items"})
    >>> model.apply_gradients({"seen": [1], "shown": [1]}, {"seen": [[1]], "shown": [[10]]})
    >>> model.lookup({"seen": [1]})["seen"].tolist(), items.step
    ([[-11.0]], 1)
    """

    def __init__(
        self, tables: Mapping[str, Table], *, features: Mapping[str, str] | None = None
    ) -> None:
        self._tables = _named("tables", tables, Table)
        own = {name: name for name in self._tables}
        self._features: dict[str, str] = (
            own if features is None else _named("features", features, str)
        )
        for feature, name in self._features.items():
            if name not in self._tables:
                raise ValueError(
                    f"features[{feature!r}] names the table {name!r}, but tables has {list(own)}"
                )
        _check_distinct(self._tables)

    @property
    def tables(self) -> Mapping[str, Table]:
        return MappingProxyType(self._tables)

    @property
    def features(self) -> Mapping[str, str]:
        """The name of each feature's table."""
        return MappingProxyType(self._features)

    def lookup(self, batch: Mapping[str, Ids]) -> dict[str, Float32s]:
        """Look up each feature in `batch`, all between the same two steps."""
        reads = [
            (feature, self._tables[self._features[feature]], as_batch(f"batch[{feature!r}]", ids))
            for feature, ids in check_features("batch", batch, self._features).items()
        ]
        with (turn := Turn()):
            wait_to_read(turn, *[table._store.queue for _, table, _ in reads])
            with Team(sum(work_of(len(ids.keys), table.dim) for _, table, ids in reads)) as threads:
                assigned = assign_threads([len(ids.keys) for *_, ids in reads], threads)
                found = {
                    feature: table._read(ids, "init", None, own)
                    for (feature, table, ids), own in zip(reads, assigned, strict=True)
                }
                run_strands(assigned, threads)
                return found

    def apply_gradients(
        self,
        batch: Mapping[str, Ids],
        grads: Mapping[str, ArrayLike],
        *,
        learning_rate: float | None = None,
    ) -> None:
        """Take one step of each table that a feature in `batch` reads.

        `grads` has the same features as `batch`. All are checked before any table changes.
        """
        dims = {name: table.dim for name, table in self._tables.items()}
        parts = gradients_by_table(batch, grads, self._features, dims)
        if learning_rate is not None:
            learning_rate = check_real("learning_rate", learning_rate, low=0)
        take_step([(self._tables[name], given) for name, given in parts.items()], learning_rate)

    def __repr__(self) -> str:
        return f"<fastemb.Collection of {self._tables}>"


def check_features(name: str, given: Any, features: Mapping[str, str]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must map feature names to arrays, got {type(given).__name__}")
    for feature in given:
        if feature not in features:
            raise KeyError(
                f"{name} has the unknown feature {feature!r}; there are {list(features)}"
            )
    return given


def gradients_by_table(
    batch: Any, grads: Any, features: Mapping[str, str], dims: Mapping[str, int]
) -> dict[str, list[Given]]:
    """Check each feature's gradients. They join in the order of `features`, not that of `batch`."""
    check_features("batch", batch, features)
    check_features("grads", grads, features)
    parts: dict[str, list[Given]] = {}
    for feature, table in features.items():
        if (feature in batch) != (feature in grads):
            has, lacks = ("batch", "grads") if feature in batch else ("grads", "batch")
            raise ValueError(f"{has} has the feature {feature!r}, but {lacks} does not")
        if feature in batch:
            names = f"batch[{feature!r}]", f"grads[{feature!r}]"
            given = check_gradients(batch[feature], grads[feature], dims[table], names)
            parts.setdefault(table, []).append(given)
    return parts


def _named(name: str, mapping: Any, kind: type) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{name} must be a mapping from names, got {type(mapping).__name__}")
    if not mapping:
        raise ValueError(f"{name} must not be empty")
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise TypeError(f"{name} must have strings as names, got {key!r}")
        if not isinstance(value, kind):
            raise TypeError(f"{name}[{key!r}] must be a {kind.__name__}, got {value!r}")
    return dict(mapping)


def _check_distinct(tables: dict[str, Table]) -> None:
    owners: dict[int, str] = {}
    seeds: dict[int, list[str]] = {}
    for name, table in tables.items():
        if (first := owners.setdefault(id(table), name)) != name:
            raise ValueError(
                f"tables has one table as both {first!r} and {name!r}; share it through features="
            )
        if not isinstance(table._options.initializer, Constant):
            seeds.setdefault(table._options.seed, []).append(name)
    for seed, names in seeds.items():
        if len(names) > 1:
            warnings.warn(
                f"the tables {names} have the same seed, {seed}, so a key starts with the same "
                "values in each; give them different seeds",
                stacklevel=3,
            )
