"""Many tables in one call."""

from __future__ import annotations  # keeps the signatures in help() readable

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from fastemb._checks import Float32s, check_real
from fastemb._engine.backend import InProcess, Read
from fastemb._engine.locking import locked
from fastemb._keys import combine_keys, hash_keys
from fastemb._lazy import cached_property
from fastemb._records.batch import Gradients
from fastemb._tables.bags import Bags
from fastemb._tables.block import Block
from fastemb._tables.borrowing import Borrowing
from fastemb._tables.inputs import as_batch, as_gradients, check_features
from fastemb._tables.table import Table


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

    def lookup(self, batch: Mapping[str, ArrayLike | Bags]) -> dict[str, Float32s]:
        """Look up each feature in `batch`, all between the same two steps.

        Parameters
        ----------
        batch : mapping of feature name to ids or Bags

        Examples
        --------
        >>> Collection({"users": Table(4)}).lookup({"users": [7, 8]})["users"].shape
        (2, 4)
        """
        reads = self._reads(batch)
        return dict(zip(batch, reads[0][0].look_up(reads, "init") if reads else (), strict=True))

    def _reads(self, batch: Any) -> list[Read]:
        reads: list[Read] = []
        routes = self._routes
        for feature, ids in check_features("batch", batch, self._features).items():
            table, dim, takes_text, name, _ = routes[feature]
            reads.append((table._backend, as_batch(name, ids, takes_text), None, dim))
        return reads

    @cached_property
    def _routes(self) -> dict[str, tuple[Table, int, bool, str, str]]:
        """Each feature's table, `dim` and `named`, and what errors call its ids and gradients."""
        tables = {feature: self._tables[name] for feature, name in self._features.items()}
        return {f: (t, t.dim, t.named, f"batch[{f!r}]", f"grads[{f!r}]") for f, t in tables.items()}

    def apply_gradients(
        self,
        batch: Mapping[str, ArrayLike | Bags],
        grads: Mapping[str, ArrayLike],
        *,
        learning_rate: float | None = None,
    ) -> None:
        """Take one step of each table that a feature in `batch` reads: of all, or of none.

        Parameters
        ----------
        batch : mapping of feature name to ids or Bags
        grads : mapping of the same features to arrays
            Those that share a table are joined in the order of `features`.
        learning_rate : float, optional
            For this step of all the tables.

        Examples
        --------
        >>> from fastemb import optim
        >>> model = Collection({"users": Table(1, optimizer=optim.SGD(0.1))})
        >>> model.apply_gradients({"users": [7]}, {"users": [[1]]})
        >>> model.tables["users"].step
        1
        """
        check_features("batch", batch, self._features)
        check_features("grads", grads, self._features)
        parts: dict[Any, list[Gradients]] = {}
        for feature, (table, dim, takes_text, ids_name, name) in self._routes.items():
            if (feature in batch) != (feature in grads):
                has, lacks = ("batch", "grads") if feature in batch else ("grads", "batch")
                raise ValueError(f"{has} has the feature {feature!r}, but {lacks} does not")
            if feature in batch:
                gradients = as_gradients(
                    ids_name, batch[feature], name, grads[feature], dim, takes_text
                )
                parts.setdefault(table._backend, []).append(gradients)
        if learning_rate is not None:
            learning_rate = check_real("learning_rate", learning_rate, low=0)
        if changes := [(backend, own, learning_rate) for backend, own in parts.items()]:
            changes[0][0].take_step(changes)

    def borrow(
        self, batch: Mapping[str, ArrayLike | Bags], /, *, learning_rate: float | None = None
    ) -> Borrowing[dict[str, Block]]:
        """As `Table.borrow`, with a block for each feature. Those of one table share their `keys`,
        `values` and `slots`, and all tables take the step together.

        Parameters
        ----------
        batch : mapping of feature name to ids or Bags
        learning_rate : float, optional
            For `Block.update`.

        Examples
        --------
        >>> model = Collection({"items": Table(1)}, features={"seen": "items", "shown": "items"})
        >>> with model.borrow({"seen": [7, 8], "shown": [8]}) as blocks:
        ...     blocks["shown"].keys.tolist(), blocks["shown"].index.tolist()
        ([7, 8], [1])
        """
        given = {feature: read[:2] for feature, read in zip(batch, self._reads(batch), strict=True)}
        ordered = {feature: given[feature] for feature in self._features if feature in given}
        return Borrowing(ordered, learning_rate, lambda blocks: {f: blocks[f] for f in given})

    def stats(self) -> dict[str, dict[str, int]]:
        """Return each table's `Table.stats`, by name, all between the same two steps.

        Examples
        --------
        >>> Collection({"users": Table(4)}).stats()["users"]["rows"]
        0
        """
        return self._between_steps(lambda: {name: t.stats() for name, t in self._tables.items()})

    def _between_steps(self, action: Callable[[], Any]) -> Any:
        return locked([table._backend for table in self._tables.values()], False, action)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "_routes"}
        if not all(isinstance(table._backend, InProcess) for table in self._tables.values()):
            return own  # a handle's copy refers to the same rows
        return own | {"retaken": _Retake(self)}  # last, so that it is reached after the tables

    def __setstate__(self, state: dict[str, Any]) -> None:
        retaken = state.pop("retaken", None)
        vars(self).update(state)
        if isinstance(retaken, dict):
            for name, table_state in retaken.items():
                self._tables[name].__setstate__(table_state)

    def __repr__(self) -> str:
        return f"<fastemb.Collection of {self._tables}>"


class _Retake:
    """Is copied as the tables' states at one step, if they have stepped since it was made.

    Tables are copied one by one, so that a table which is also kept elsewhere stays one object.
    """

    def __init__(self, collection: Collection) -> None:
        self._collection, self._tables = collection, collection._tables
        self._first_steps = collection._between_steps(self._steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._collection._between_steps(self._states),)

    def _steps(self) -> list[int]:
        return [table.step for table in self._tables.values()]

    def _states(self) -> dict[str, Any]:
        if self._steps() == self._first_steps:
            return {}
        return {name: table.__getstate__() for name, table in self._tables.items()}


def warmup(obj: Table | Collection) -> None:
    """Compile, or load from the cache, what is needed to look up, step and serve `obj`.

    Otherwise that happens in the first calls. Nothing in `obj` changes.

    Parameters
    ----------
    obj : Table or Collection

    Examples
    --------
    >>> from fastemb import optim
    >>> warmup(Table(16, optimizer=optim.Adagrad(0.1)))
    """
    if not isinstance(obj, Table | Collection):
        raise TypeError(f"obj must be a fastemb.Table or Collection, got {type(obj).__name__}")
    combine_keys(hash_keys(["any"]), 0)  # a server makes its keys too
    for table in [obj] if isinstance(obj, Table) else obj.tables.values():
        table._backend.warm_up()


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
    for name, table in tables.items():
        if not isinstance(table._backend, InProcess):
            raise TypeError(
                f"tables[{name!r}] must be a local Table, got {table!r}; make a Collection of "
                "local tables, and distribute that"
            )
        if (first := owners.setdefault(id(table), name)) != name:
            raise ValueError(
                f"tables has one table as both {first!r} and {name!r}; share it through features="
            )
