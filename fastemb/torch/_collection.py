"""The module over a collection."""

from __future__ import annotations  # keeps the signatures in help() readable

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastemb import Bags, Collection
from fastemb._checks import Float32s
from fastemb._door import tables as door
from fastemb.torch._base import Missing, TableModule
from fastemb.torch._compiler import outside_graphs, refuse_tracers
from fastemb.torch._embeddings import check_kind
from fastemb.torch._lookup import Inputs, Read, look_up_in_graph, look_up_planned, own_keys
from fastemb.torch._parts import OwnIds
from fastemb.torch._pooling import needs_gradient, pool_by_weights


class EmbeddingCollection(TableModule):
    """A `Collection` as a module: all features in one call, and all tables in one step.

    Parameters
    ----------
    collection : Collection or a Ray handle to one
    as_parameter : bool
        False makes a constant, which adds no parameter. Its tables must have no optimizer.
    missing : "init", "zeros" or "error"
        What a key with no row reads, as in `Table.lookup`.

    Examples
    --------
    >>> import torch
    >>> from fastemb import Bags, Collection, Table, init
    >>> items = Table(1, initializer=init.Constant(1))
    >>> collection = Collection({"items": items}, features={"shown": "items", "seen": "items"})
    >>> module = EmbeddingCollection(collection)
    >>> module({"shown": torch.tensor([5]), "seen": Bags([6, 7], [0, 2])})
    {'shown': tensor([[1.]]), 'seen': tensor([[2.]])}
    >>> module.reset_parameters()
    """

    def __init__(
        self, collection: Collection, *, as_parameter: bool = True, missing: Missing = "init"
    ) -> None:
        check_kind("collection", collection, Collection)
        super().__init__()
        self._attach(
            {f"{name}.": table for name, table in collection.tables.items()},
            {feature: f"{name}." for feature, name in collection.features.items()},
            as_parameter,
            missing,
        )
        self._collection = collection

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._widths = {f: self._tables[prefix].dim for f, prefix in self._features.items()}

    @property
    def collection(self) -> Collection:
        return self._collection

    def forward(self, batch: Mapping[str, Tensor | Bags]) -> dict[str, Tensor]:
        """Return the rows of each feature in `batch`; `Bags` are pooled."""
        refuse_tracers(batch)
        if not isinstance(batch, Mapping):
            raise TypeError(f"batch must map feature names to ids, got {type(batch).__name__}")
        for feature in batch:
            if feature not in self._features:
                raise KeyError(
                    f"batch has the unknown feature {feature!r}; there are {list(self._features)}"
                )
        if torch.compiler.is_compiling() and all(isinstance(ids, Tensor) for ids in batch.values()):
            found = self._read_in_graph(batch)
        else:
            found = self._read(batch)
        return {feature: self._cast(rows) for feature, rows in zip(batch, found, strict=True)}

    @outside_graphs
    def _read(self, batch: Mapping[str, Any]) -> Sequence[Tensor]:
        learned = {f: ids for f, ids in batch.items() if needs_gradient(_learned_weights(ids))}
        reads = [
            Read(self, feature, _own_ids(feature, ids.keys if feature in learned else ids), output)
            for output, (feature, ids) in enumerate(batch.items())
        ]
        found = dict(zip(batch, look_up_planned(self, reads), strict=True))
        for feature, bags in learned.items():
            bounds, weights = torch.tensor(bags.offsets), _learned_weights(bags)
            found[feature] = pool_by_weights(found[feature], bounds, weights, bags.combiner)
        return list(found.values())

    def _read_in_graph(self, batch: Mapping[str, Any]) -> Sequence[Tensor]:
        """The form is each feature's number."""
        form, inputs = [list(self._features).index(f) for f in batch], list(batch.values())
        shapes = [(keys.numel(), self._widths[f]) for f, keys in batch.items()]
        outputs = look_up_in_graph(self, form, inputs, [self._anchor(f) for f in batch], shapes)
        pairs = zip(inputs, outputs, strict=True)
        return [rows.view(*keys.shape, rows.shape[1]) for keys, rows in pairs]

    def _plan(self, form: Sequence[int], inputs: Inputs) -> list[Read]:
        features = list(self._features)
        return [
            Read(self, features[number], _own_ids(features[number], keys), output)
            for output, (number, keys) in enumerate(zip(form, inputs, strict=True))
        ]

    def _fetch(self, reads: list[Read]) -> list[Float32s]:
        asked = [(self._tables[self._features[read.feature]], read.ids) for read in reads]
        return door.look_up(asked, self.missing)

    def extra_repr(self) -> str:
        return "\n".join(f"{name[:-1]}: {table!r}" for name, table in self._tables.items())


def _learned_weights(ids: Any) -> Any:
    return getattr(ids, "_learned_weights", None)


def _own_ids(feature: str, ids: Any) -> OwnIds:
    name = f"batch[{feature!r}]"
    refuse_tracers(ids)
    if not isinstance(ids, Bags):
        return own_keys(name, ids)
    combiner: Any = ids.combiner
    return Bags(own_keys(name, ids.keys), ids.offsets, weights=ids.weights, combiner=combiner)
