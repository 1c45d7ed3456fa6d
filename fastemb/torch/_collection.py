"""The module over a collection."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastemb import Bags
from fastemb._checks import Float32s
from fastemb.torch import _engine
from fastemb.torch._base import Missing, TableModule
from fastemb.torch._compiler import outside_graphs, refuse_tracers
from fastemb.torch._embeddings import check_kind
from fastemb.torch._gradient import OwnIds
from fastemb.torch._lookup import (
    Inputs,
    Read,
    as_key_tensor,
    look_up_in_graph,
    look_up_planned,
    own_keys,
)
from fastemb.torch._pooling import needs_gradient, pool_by_weights

_COMBINERS: tuple[Any, ...] = (None, "sum", "mean", "sqrtn")


class EmbeddingCollection(TableModule):
    """A `Collection` as a module: all features in one call, and all tables in one step.

    Parameters
    ----------
    collection : Collection or a Ray handle to one
    as_parameter : bool
        Give each table a stand-in among ``parameters()``, through which torch's own tools freeze
        it, and drop, clip or unscale its gradient. The weights of `Bags` then get gradients too.
    missing : "init", "zeros" or "error"
        What a key with no row reads, as in `Table.lookup`.

    Examples
    --------
    >>> import torch
    >>> from fastemb import Bags, Collection, Table, init
    >>> items = Table(1, initializer=init.Constant(1))
    >>> collection = Collection({"items": items}, features={"shown": "items", "seen": "items"})
    >>> module = EmbeddingCollection(collection, as_parameter=True)
    >>> module({"shown": torch.tensor([5]), "seen": Bags([6, 7], [0, 2])})
    {'shown': tensor([[1.]]), 'seen': tensor([[2.]])}
    """

    def __init__(
        self, collection: Any, *, as_parameter: bool = False, missing: Missing = "init"
    ) -> None:
        check_kind("collection", collection, "Collection", "tables")
        super().__init__(
            {f"{name}.": table for name, table in collection.tables.items()},
            {feature: f"{name}." for feature, name in collection.features.items()},
            as_parameter,
            missing,
        )
        self._collection = collection

    @property
    def collection(self) -> Any:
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
        learned = {f: ids for f, ids in batch.items() if self._learns_weights(ids)}
        asked = {f: learned[f].keys if f in learned else ids for f, ids in batch.items()}
        read = self._read_in_graph if torch.compiler.is_compiling() else self._read
        found = dict(zip(batch, read(asked), strict=True))
        for feature, bags in learned.items():
            bounds, weights = torch.tensor(bags.offsets), _learned_weights(bags)
            found[feature] = pool_by_weights(found[feature], bounds, weights, bags.combiner)
        return {feature: self._cast(rows) for feature, rows in found.items()}

    def _learns_weights(self, ids: Any) -> bool:
        if not (isinstance(ids, Bags) and needs_gradient(_learned_weights(ids))):
            return False
        if not self.as_parameter:
            self._warn_once("the weights of Bags get a gradient only with as_parameter=True")
        return self.as_parameter

    @outside_graphs
    def _read(self, batch: Mapping[str, Any]) -> Sequence[Tensor]:
        reads = [
            Read(self, feature, _own_ids(f"batch[{feature!r}]", ids), output)
            for output, (feature, ids) in enumerate(batch.items())
        ]
        return look_up_planned(self, reads)

    def _read_in_graph(self, batch: Mapping[str, Any]) -> Sequence[Tensor]:
        """Give each feature its number and combiner in the form, and three inputs."""
        form: list[int] = []
        inputs: list[Tensor | None] = []
        shapes, final_shapes = [], []
        for feature, ids in batch.items():
            dim = self._gradient_of(feature).dim
            if isinstance(ids, Bags):
                arrays = ids.keys, ids.offsets, ids.weights
                inputs += [None if array is None else torch.as_tensor(array) for array in arrays]
                combiner, count = ids.combiner, ids.offsets.shape[0] - 1
                final_shapes.append((count, dim))
            else:
                keys = as_key_tensor(f"batch[{feature!r}]", ids)
                inputs += [keys, None, None]
                combiner, count = None, keys.numel()
                final_shapes.append((*keys.shape, dim))
            form += [list(self._features).index(feature), _COMBINERS.index(combiner)]
            shapes.append((count, dim))
        anchors = [self._anchor(feature) for feature in batch]
        outputs = look_up_in_graph(self, form, inputs, anchors, shapes)
        return [rows.view(shape) for rows, shape in zip(outputs, final_shapes, strict=True)]

    def _plan(self, form: Sequence[int], inputs: Inputs) -> list[Read]:
        features, reads = list(self._features), []
        for output in range(len(form) // 2):
            feature, combiner = features[form[2 * output]], _COMBINERS[form[2 * output + 1]]
            keys, offsets, weights = inputs[3 * output : 3 * output + 3]
            ids: Any = own_keys(f"batch[{feature!r}]", keys)
            if offsets is not None:
                ids = Bags(ids, offsets, weights=weights, combiner=combiner)
            reads.append(Read(self, feature, ids, output))
        return reads

    def _fetch(self, reads: list[Read]) -> list[Float32s]:
        if self.missing == "init":
            rows = self._collection.lookup({read.feature: read.ids for read in reads})
            return [rows[read.feature] for read in reads]
        asked = [(self._gradient_of(read.feature).table, read.ids) for read in reads]
        if all(gradient.is_local for gradient in self._gradients.values()):
            return _engine.look_up([(table, ids, self.missing, None) for table, ids in asked])
        return [table.lookup(ids, missing=self.missing) for table, ids in asked]

    def extra_repr(self) -> str:
        return "\n".join(f"{name[:-1]}: {table!r}" for name, table in self._tables.items())


def _learned_weights(bags: Bags) -> Any:
    return getattr(bags, "_learned_weights", None)


def _own_ids(name: str, ids: Any) -> OwnIds:
    refuse_tracers(ids)
    if not isinstance(ids, Bags):
        return own_keys(name, ids)
    combiner: Any = ids.combiner
    return Bags(own_keys(name, ids.keys), ids.offsets, weights=ids.weights, combiner=combiner)
