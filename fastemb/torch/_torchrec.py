"""TorchRec's pooled collection over tables. TorchRec is imported only when one is called."""

from __future__ import annotations  # keeps the signatures in help() readable

import abc
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastemb import Bags, Table, hash_keys, init, optim
from fastemb._checks import Float32s, check_bool
from fastemb._door import tables as door
from fastemb._door.tables import Batch
from fastemb.torch._base import Missing
from fastemb.torch._compiler import refuse_tracers
from fastemb.torch._embeddings import ONLY, EmbeddingBag
from fastemb.torch._lookup import Inputs, LookupModule, Read, look_up, look_up_in_graph, own_keys
from fastemb.torch._pooling import needs_gradient
from fastemb.torch._state import set_rows

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
_MODES: dict[str, Any] = {"SUM": "sum", "MEAN": "mean"}


# With ABC first, as in TorchRec's class, `convert` can change an instance of that into this.
class EmbeddingBagCollection(abc.ABC, LookupModule):
    """TorchRec's ``EmbeddingBagCollection`` over tables: any int64 is a key.

    Parameters
    ----------
    tables : list of ``torchrec.EmbeddingBagConfig``
        ``num_embeddings`` sets only the range of first values. A table's seed comes from its name.
    optimizer : optim.Optimizer or None
        The rule of every table. Without one they are frozen.
    is_weighted : bool
        Whether the features' weights multiply their rows.
    as_parameter, missing
        As for `EmbeddingBag`.

    Attributes
    ----------
    embedding_bags : torch.nn.ModuleDict
        An `EmbeddingBag` for each table's name.

    Examples
    --------
    >>> import torch, torchrec
    >>> from fastemb import optim
    >>> films = torchrec.EmbeddingBagConfig(1000, 4, "films", feature_names=["shown", "seen"])
    >>> module = EmbeddingBagCollection([films], optimizer=optim.Adagrad(0.1))
    >>> features = torchrec.KeyedJaggedTensor(
    ...     ["shown", "seen"], torch.tensor([2**60, 5, 6]), lengths=torch.tensor([1, 2])
    ... )
    >>> module(features)["seen"].shape
    torch.Size([1, 4])
    >>> module.embedding_bag_configs()[0].name, module.is_weighted()
    ('films', False)
    >>> module.reset_parameters()
    """

    def __init__(
        self,
        tables: Iterable[Any],
        *,
        optimizer: optim.Optimizer | None,
        is_weighted: bool = False,
        as_parameter: bool = True,
        missing: Missing = "init",
    ) -> None:
        configs, bags = _check_configs(tables), {}
        for config in configs:
            table = Table(
                config.embedding_dim,
                optimizer=optimizer,
                initializer=initializer_of(config),
                seed=seed_of(config.name),
                dtype=_DTYPES[config.data_type.name],
            )
            bags[config.name] = EmbeddingBag(
                table,
                mode=_MODES[config.pooling.name],
                include_last_offset=True,
                as_parameter=as_parameter,
                missing=missing,
            )
        super().__init__()
        self.embedding_bags = torch.nn.ModuleDict(bags)
        self._attach(configs, check_bool("is_weighted", is_weighted))
        self.reset_parameters()

    def _attach(self, configs: list[Any], is_weighted: bool) -> None:
        """Make this a collection of the modules in `embedding_bags`."""
        self._take_handle()
        self._configs, self._is_weighted = configs, is_weighted
        pairs = [(f, config) for config in configs for f in config.feature_names or [config.name]]
        self._features = [feature for feature, _ in pairs]
        self._table_names = [config.name for _, config in pairs]
        self._widths = [config.embedding_dim for _, config in pairs]
        self._output_names = [
            feature if self._features.count(feature) == 1 else f"{feature}@{config.name}"
            for feature, config in pairs
        ]
        ends = np.cumsum(self._widths).tolist()
        self._columns = [slice(end - w, end) for end, w in zip(ends, self._widths, strict=True)]

    def reset_parameters(self) -> None:
        """Start the tables afresh. A config's own `init_fn` fills keys 0 to n - 1."""
        for config in self._configs:
            bag: Any = self.embedding_bags[config.name]
            rows = 0 if _draws_uniformly(config) else config.num_embeddings
            weight = torch.empty(rows, config.embedding_dim, device="cpu")
            if rows:  # the function can fill only a whole matrix
                config.init_fn(weight)
            set_rows(bag.table, weight)

    def embedding_bag_configs(self) -> list[Any]:
        """Return the tables' configs."""
        return self._configs

    def is_weighted(self) -> bool:
        """Say whether the features' weights multiply their rows."""
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        """Always the CPU."""
        return torch.device("cpu")

    def forward(self, features: Any) -> Any:
        """Pool a ``KeyedJaggedTensor`` into a ``KeyedTensor``, in the order of the configs."""
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

        refuse_tracers(features)
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"features must be a KeyedJaggedTensor, got {type(features).__name__}")
        refuse_tracers(features.values())
        given = {name: place for place, name in enumerate(features.keys())}
        for feature in self._features:
            if feature not in given:
                raise KeyError(f"features lacks {feature!r}; it has {list(given)}")
        weights = features.weights_or_none() if self._is_weighted else None
        if self._is_weighted and weights is None:
            raise ValueError("features has no weights, but is_weighted is True")
        if features.variable_stride_per_key() or needs_gradient(weights) or not self._are_alike():
            pooled = self._pool_one_by_one(features)
        else:
            pooled = self._pool(features, weights, [given[name] for name in self._features])
        return KeyedTensor(keys=self._output_names, length_per_key=self._widths, values=pooled)

    def _bags(self) -> list[Any]:
        """Return the module of each output."""
        modules = self.embedding_bags._modules
        return [modules[name] for name in self._table_names]

    def _are_alike(self) -> bool:
        """Say whether one call can serve all of `embedding_bags`, which the user may change."""
        bags: list[Any] = list(self.embedding_bags.values())
        missing = bags[0].missing
        return all(bag.missing == missing and bag._is_local for bag in bags)

    def _pool(self, features: Any, weights: Tensor | None, places: list[int]) -> Tensor:
        """The form is each output's place among the features, and then their number."""
        form, lengths = [*places, len(features.keys())], features.lengths()
        inputs = [features.values(), lengths, weights]
        if not torch.compiler.is_compiling():
            return look_up(self, form, inputs)[0]
        anchors = [bag._anchor(ONLY) for bag in self._bags()]
        shape = lengths.numel() // form[-1], sum(self._widths)
        return look_up_in_graph(self, form, inputs, anchors, [shape])[0]

    def _pool_one_by_one(self, features: Any) -> Tensor:
        """Learned weights, and features with batch sizes of their own, need a call each."""
        jagged, inverse = features.to_dict(), features.inverse_indices_or_none()
        outputs = []
        for feature, bag in zip(self._features, self._bags(), strict=True):
            part = jagged[feature]
            rows = bag(part.values(), part.offsets(), part.weights() if self._is_weighted else None)
            if inverse is not None:
                rows = rows.index_select(0, inverse[1][inverse[0].index(feature)])
            outputs.append(rows.float())
        return torch.cat(outputs, dim=1)

    def _plan(self, form: Sequence[int], inputs: Inputs) -> list[Read]:
        *places, count = form
        bags = self._bags()
        ids = _split(inputs, count, places, [bag.mode for bag in bags])
        return [
            Read(bag, ONLY, own, 0, columns)
            for bag, own, columns in zip(bags, ids, self._columns, strict=True)
        ]

    def _fetch(self, reads: list[Read]) -> list[Float32s]:
        asked = [(read.module._tables[ONLY], read.ids) for read in reads]
        return [door.look_up_side_by_side(asked, reads[0].module.missing)]


def _split(inputs: Inputs, features: int, places: list[int], combiners: list[Any]) -> list[Batch]:
    """Check a jagged batch of so many `features` once, and cut out those at `places`."""
    values, given_lengths, weights = inputs
    keys = own_keys("features.values()", values)
    lengths = np.asarray(given_lengths).reshape(-1)
    size, rest = divmod(len(lengths), features)
    if rest:
        raise ValueError(f"features has {len(lengths)} bags, which {features} keys cannot share")
    if weights is None and keys.shape == lengths.shape and (lengths == 1).all():  # no pooling
        return [Batch(keys[place * size : (place + 1) * size], (size,)) for place in places]
    try:
        whole = {
            combiner: door.as_batch(
                "features", Bags.from_lengths(keys, lengths, weights=weights, combiner=combiner)
            )
            for combiner in set(combiners)
        }
    except ValueError as error:
        raise ValueError(f"features is not a valid KeyedJaggedTensor: {error}") from None
    return [
        whole[combiner].some_bags(place * size, (place + 1) * size)
        for place, combiner in zip(places, combiners, strict=True)
    ]


def _check_configs(tables: Any) -> list[Any]:
    configs = list(tables) if isinstance(tables, Iterable) else []
    if not configs or not all(hasattr(config, "pooling") for config in configs):
        raise TypeError(f"tables must be a list of torchrec.EmbeddingBagConfig, got {tables!r}")
    names = [config.name for config in configs]
    for config in configs:
        is_taken = names.count(config.name) > 1 or hasattr(torch.nn.ModuleDict, config.name)
        if not config.name or "." in config.name or is_taken:
            raise ValueError(
                f"tables must have distinct names that suit submodules, not {config.name!r}"
            )
        for setting, known in (config.pooling, _MODES), (config.data_type, _DTYPES):
            if setting.name not in known:
                raise ValueError(
                    f"the table {config.name!r} has {setting}; it must be one of {list(known)}"
                )
    for config in configs:  # as in TorchRec, whose models read this back
        config.feature_names = config.feature_names or [config.name]
    return configs


def _draws_uniformly(config: Any) -> bool:
    """Say whether the config's `init_fn` is its default."""
    function, uniform = config.init_fn, initializer_of(config)
    return function is None or (
        isinstance(function, functools.partial)
        and function.func is torch.nn.init.uniform_
        and function.keywords == {"a": uniform.low, "b": uniform.high}
    )


def initializer_of(config: Any) -> init.Uniform:
    return init.Uniform(config.get_weight_init_min(), config.get_weight_init_max())


def seed_of(name: str) -> int:
    """Seeds come from names, so that every rank, and a resumed run, gives a new key one value."""
    return int(hash_keys([name])[0])
