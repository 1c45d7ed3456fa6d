"""The three modules. They turn torch's ways of giving ids into keys and `Bags`."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from fastemb import Bags, FastembError
from fastemb._checks import (
    Float32s,
    Int64s,
    as_keys,
    check_bool,
    check_choice,
    check_int,
    check_shape,
)
from fastemb._store.buffers import Buffers
from fastemb.torch._base import TableModule, outside_graphs
from fastemb.torch._pending import OwnIds, shares

_ONLY = ""  # the feature, and the prefix, of a module's single table
_STAND_INS = (torch.fx.Proxy, torch._subclasses.FakeTensor)  # tracers pass these for tensors
_key_buffers = Buffers()


def _own_keys(name: str, ids: Any) -> Int64s:
    """Return a copy, since the caller may refill its tensor before the step."""
    if torch.jit.is_tracing() or isinstance(ids, _STAND_INS):
        raise FastembError(
            "a table cannot be traced or exported, since it lives outside the graph; "
            "export the dense part, with the rows as its input"
        )
    if torch._C._are_functorch_transforms_active():
        raise FastembError(
            "a table cannot be read under torch.func or vmap; look up first, and pass the rows in"
        )
    keys = as_keys(name, ids)
    own = _key_buffers.empty(keys.shape, np.int64)
    own[...] = keys
    return own


def _check_kind(name: str, value: Any, kind: str, attribute: str) -> None:
    if not all(hasattr(value, needed) for needed in ("lookup", "apply_gradients", attribute)):
        raise TypeError(
            f"{name} must be a fastemb.{kind} or a Ray handle to one, got {type(value).__name__}"
        )


def _count_before(kept: Any) -> Int64s:
    """Return, for each position and the end, the number of kept entries before it."""
    counts = np.zeros(len(kept) + 1, np.int64)
    np.cumsum(kept, out=counts[1:])
    return counts


class _OneTable(TableModule):
    def __init__(self, table: Any, padding_idx: int | None) -> None:
        _check_kind("table", table, "Table", "dim")
        super().__init__({_ONLY: table}, {_ONLY: _ONLY})
        if padding_idx is not None:
            number = check_int("padding_idx", padding_idx, low=-(2**63), high=2**64 - 1)
            padding_idx = as_keys("padding_idx", [number]).item()
        self.padding_idx = padding_idx
        self.embedding_dim: int = table.dim

    @property
    def table(self) -> Any:
        return self._tables[_ONLY]

    def _lookup(self, batch: dict[str, OwnIds]) -> Mapping[str, Float32s]:
        return {_ONLY: self.table.lookup(batch[_ONLY])}

    def _rows(self, ids: OwnIds) -> torch.Tensor:
        return self._read({_ONLY: ids})[_ONLY]

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"{type(self).__name__} has no weight: its rows are not one tensor. "
                "Read and write them with .table.lookup and .table.assign"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table!r}{padding}"


class Embedding(_OneTable):
    """`torch.nn.Embedding` over a table: any int64 is a key.

    Parameters
    ----------
    table : Table or a Ray handle to one
    padding_idx : int or None
        A key that reads as zeros and is never trained. -1 is the key -1.

    Examples
    --------
    >>> import torch
    >>> from fastemb import Table, init
    >>> embedding = Embedding(Table(2, initializer=init.Constant(1)), padding_idx=0)
    >>> embedding(torch.tensor([2**60, 0])).tolist()
    [[1.0, 1.0], [0.0, 0.0]]
    """

    def __init__(self, table: Any, *, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)

    @outside_graphs
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Return the rows of `input`, of shape ``input.shape + (dim,)``."""
        keys = _own_keys("input", input)
        if self.padding_idx is None:
            return self._cast(self._rows(keys))
        # As bags of one key or none, neither the rows nor their gradients need masking.
        flat = keys.reshape(-1)
        kept = flat != self.padding_idx
        rows = self._rows(Bags(flat[kept], _count_before(kept)))
        return self._cast(rows.view(*keys.shape, self.embedding_dim))


class EmbeddingBag(_OneTable):
    """`torch.nn.EmbeddingBag` over a table: any int64 is a key.

    Parameters
    ----------
    table : Table or a Ray handle to one
    mode : "mean", "sum", "sqrtn" or "max"
        All but "max" take weights, and pool as `Bags` does.
    include_last_offset : bool
        Whether `offsets` ends with the number of keys.
    padding_idx : int or None
        A key that is left out of every bag. -1 is the key -1.

    Examples
    --------
    >>> import torch
    >>> from fastemb import Table, init
    >>> bag = EmbeddingBag(Table(1, initializer=init.Constant(1)), mode="sum")
    >>> bag(torch.tensor([7, 8, 9]), torch.tensor([0, 2])).tolist()
    [[2.0], [1.0]]
    """

    def __init__(
        self,
        table: Any,
        *,
        mode: Literal["mean", "sum", "sqrtn", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        self.mode = check_choice("mode", mode, ("mean", "sum", "sqrtn", "max"))
        self.include_last_offset = check_bool("include_last_offset", include_last_offset)

    @outside_graphs
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Pool each row of a 2-D or jagged `input`, or each run of a 1-D one from its offset."""
        keys, bounds, weights = self._flatten(input, offsets, per_sample_weights)
        if self.padding_idx is not None:
            kept = keys != self.padding_idx
            keys, bounds = keys[kept], _count_before(kept)[Bags(keys, bounds).offsets]
            weights = None if weights is None else weights[torch.from_numpy(kept)]
        combiner: Any = "sum" if self.mode == "max" else self.mode
        bags = Bags(keys, bounds, weights=weights, combiner=combiner)
        learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        if self.mode == "max" or learns_weights:
            return self._cast(self._pool_in_torch(bags, weights))
        return self._cast(self._rows(bags))

    def _flatten(
        self, input: Any, offsets: Any, weights: Any
    ) -> tuple[Int64s, Int64s, torch.Tensor | None]:
        """Return 1-D keys, offsets that end with their number, and 1-D weights."""
        if getattr(input, "is_nested", False):
            if offsets is not None or input.layout != torch.jagged or input.dim() != 2:
                raise ValueError("a nested input must be 2-D and jagged, and offsets must be None")
            input = input.contiguous()
            keys, bounds = _own_keys("input", input.values()), as_keys("input", input.offsets())
            if getattr(weights, "is_nested", False):
                weights = weights.contiguous().values()
        else:
            keys = _own_keys("input", input)
            bounds = self._bounds(keys, offsets)
        if weights is not None:
            if self.mode == "max":
                raise ValueError("per_sample_weights must be None when mode is 'max'")
            weights = torch.as_tensor(weights)
            check_shape("per_sample_weights", weights, keys.shape, "that of input")
            weights = weights.reshape(-1)
        return keys.reshape(-1), bounds, weights

    def _bounds(self, keys: Int64s, offsets: Any) -> Int64s:
        if keys.ndim == 2:
            if offsets is not None:
                raise ValueError("offsets must be None when input is 2-D, a row for each bag")
            return np.arange(len(keys) + 1) * keys.shape[1]
        if keys.ndim != 1:
            raise ValueError(f"input must be 1-D or 2-D, got shape {keys.shape}")
        if offsets is None:
            raise ValueError("offsets must be given when input is 1-D")
        starts = as_keys("offsets", offsets)
        if starts.ndim != 1:
            raise ValueError(f"offsets must be 1-D, got shape {starts.shape}")
        if self.include_last_offset:
            return starts
        if len(keys) and not len(starts):
            raise ValueError(f"offsets is empty, but input has {len(keys)} keys")
        if len(starts) and starts[-1] > len(keys):
            raise ValueError(f"offsets ends with {starts[-1]}, but input has {len(keys)} keys")
        return np.append(starts, len(keys))

    def _pool_in_torch(self, bags: Bags, weights: torch.Tensor | None) -> torch.Tensor:
        """The gradients of a maximum and of weights depend on each key's own row."""
        rows = self._rows(bags.keys)
        return torch.nn.functional.embedding_bag(
            torch.arange(len(rows), device="cpu"),
            rows,
            torch.from_numpy(bags.offsets[:-1].copy()),
            mode="max" if weights is None else "sum",
            per_sample_weights=None if weights is None else shares(bags, weights.float()),
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class EmbeddingCollection(TableModule):
    """A `Collection` as a module: all features in one call, and all tables in one step.

    Parameters
    ----------
    collection : Collection or a Ray handle to one

    Examples
    --------
    >>> import torch
    >>> from fastemb import Bags, Collection, Table, init
    >>> items = Table(1, initializer=init.Constant(1))
    >>> features = {"shown": "items", "seen": "items"}
    >>> module = EmbeddingCollection(Collection({"items": items}, features=features))
    >>> module({"shown": torch.tensor([5]), "seen": Bags([6, 7], [0, 2])})
    {'shown': tensor([[1.]]), 'seen': tensor([[2.]])}
    """

    def __init__(self, collection: Any) -> None:
        _check_kind("collection", collection, "Collection", "tables")
        super().__init__(
            {f"{name}.": table for name, table in collection.tables.items()},
            {feature: f"{name}." for feature, name in collection.features.items()},
        )
        self._collection = collection

    @property
    def collection(self) -> Any:
        return self._collection

    def _lookup(self, batch: dict[str, OwnIds]) -> Mapping[str, Float32s]:
        rows: Mapping[str, Float32s] = self._collection.lookup(batch)
        return rows

    @outside_graphs
    def forward(self, batch: Mapping[str, torch.Tensor | Bags]) -> dict[str, torch.Tensor]:
        """Return the rows of each feature in `batch`; `Bags` are pooled."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"batch must map feature names to ids, got {type(batch).__name__}")
        own = {feature: _own_ids(f"batch[{feature!r}]", ids) for feature, ids in batch.items()}
        return {feature: self._cast(rows) for feature, rows in self._read(own).items()}

    def extra_repr(self) -> str:
        return "\n".join(f"{name[:-1]}: {table!r}" for name, table in self._tables.items())


def _own_ids(name: str, ids: Any) -> OwnIds:
    if not isinstance(ids, Bags):
        return _own_keys(name, ids)
    combiner: Any = ids.combiner
    return Bags(_own_keys(name, ids.keys), ids.offsets, weights=ids.weights, combiner=combiner)
