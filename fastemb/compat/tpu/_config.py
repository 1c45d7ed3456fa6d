"""What a host is built from: tables, the features that read them, and an optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastemb._checks import MAX_DIM, MAX_INT64, check_choice, check_int, check_real
from fastemb.compat._tensorflow import constant_array, translate_initializer
from fastemb.compat.tpu._parameters import OptimizationParameters


def _check_parameters(parameters: object) -> None:
    if parameters is not None and not isinstance(parameters, OptimizationParameters):
        raise TypeError(
            "optimization_parameters must be AdagradParameters, AdamParameters or the like, "
            f"got {type(parameters).__name__}"
        )


def _copy_configs(name: str, configs: Any, kind: type) -> dict[str, Any]:
    if not isinstance(configs, Mapping):
        raise TypeError(f"{name} must be a dict of {kind.__name__}, got {type(configs).__name__}")
    if not configs:
        raise ValueError(f"{name} must not be empty")
    for key, config in configs.items():
        if not (isinstance(key, str) and key and isinstance(config, kind)):
            raise TypeError(
                f"{name} must map non-empty strings to {kind.__name__}, "
                f"got {key!r}: {type(config).__name__}"
            )
    return dict(configs)


@dataclass(frozen=True)
class TableConfig:
    """A table of ids 0 to ``vocabulary_size - 1``.

    Parameters
    ----------
    vocabulary_size, dimension : int
        Rows and columns. A row takes memory only once it is trained or loaded.
    initializer : optional
        From ``fastemb.init`` or TensorFlow; a constant may hold the whole table.
        The default is a truncated normal with standard deviation ``1 / sqrt(dimension)``.
    combiner : {"mean", "sum", "sqrtn", None}
        How ``Bags`` are pooled. None allows only arrays of ids and sequence features.
    hot_id_replication : bool
        A TPU placement hint, without effect.
    learning_rate : float, optional
        Replaces the optimizer's rate for this table.
    learning_rate_fn : callable, optional
        Gives this table's rate from the host's ``global_step``, which is 0 in the first step.
    optimization_parameters : optional
        Replaces the spec's optimizer for this table.

    Examples
    --------
    >>> TableConfig(vocabulary_size=100, dimension=8).combiner
    'mean'
    """

    vocabulary_size: int
    dimension: int
    initializer: Any = None
    combiner: Literal["mean", "sum", "sqrtn"] | None = "mean"
    hot_id_replication: bool = False
    learning_rate: float | None = None
    learning_rate_fn: Callable[[int], float] | None = None
    optimization_parameters: OptimizationParameters | None = None

    def __post_init__(self) -> None:
        for name, high in ("vocabulary_size", MAX_INT64), ("dimension", MAX_DIM):
            object.__setattr__(self, name, check_int(name, getattr(self, name), low=1, high=high))
        if (values := constant_array(self.initializer)) is not None:
            shape = self.vocabulary_size, self.dimension
            if values.shape not in (shape, (shape[0] * shape[1],)):
                raise ValueError(
                    f"initializer must be a constant of one number or of shape {shape}, "
                    f"got shape {values.shape}"
                )
        elif self.initializer is not None:
            translate_initializer(self.initializer)
        if self.combiner is not None:
            check_choice("combiner", self.combiner, ("mean", "sum", "sqrtn"))
        if self.learning_rate is not None:
            check_real("learning_rate", self.learning_rate, low=0)
            if self.learning_rate_fn is not None:
                raise ValueError("set at most one of learning_rate and learning_rate_fn")
        if self.learning_rate_fn is not None and not callable(self.learning_rate_fn):
            raise TypeError(f"learning_rate_fn must be callable, got {self.learning_rate_fn!r}")
        _check_parameters(self.optimization_parameters)


@dataclass(frozen=True)
class FeatureConfig:
    """An input that reads one table.

    Parameters
    ----------
    table_id : str
        The table's name.
    max_sequence_length : int
        If positive, ``Bags`` are not pooled: each is cut or padded with zero rows to this
        length, giving shape ``(bags, max_sequence_length, dimension)``.
    weight_key : str, optional
        The entry of the batch that holds one weight for each id of this feature's ``Bags``.

    Examples
    --------
    >>> FeatureConfig("video", max_sequence_length=20).table_id
    'video'
    """

    table_id: str
    max_sequence_length: int = 0
    weight_key: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table_id, str):
            raise TypeError(f"table_id must be a table's name, got {self.table_id!r}")
        check_int("max_sequence_length", self.max_sequence_length, low=0, high=2**31 - 1)
        if not isinstance(self.weight_key, str | None):
            raise TypeError(f"weight_key must be a string or None, got {self.weight_key!r}")
        if self.max_sequence_length and self.weight_key is not None:
            raise ValueError("weight_key needs pooling, so max_sequence_length must be 0")


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfigSpec:
    """Everything that ``configure_tpu_embedding_host`` needs.

    Parameters
    ----------
    table_to_config_dict : dict of str to TableConfig
        Its order gives the tables their ids, from 0.
    feature_to_config_dict : dict of str to FeatureConfig, optional
        By default each table is a feature of the same name.
    optimization_parameters : optional
        The optimizer of every table that has none of its own.
    partition_strategy : {"div", "mod"}
        Whether a shard is a range of ids, or the ids with one remainder.

    Examples
    --------
    >>> from fastemb.compat import tpu
    >>> spec = EmbeddingConfigSpec(
    ...     table_to_config_dict={"video": TableConfig(100, 8)},
    ...     feature_to_config_dict={"watched": FeatureConfig("video")},
    ...     optimization_parameters=tpu.AdagradParameters(0.1),
    ... )
    >>> tpu.configure_tpu_embedding_host(spec).lookup({"watched": [3, 99]})["watched"].shape
    (2, 8)
    """

    table_to_config_dict: Mapping[str, TableConfig]
    feature_to_config_dict: Mapping[str, FeatureConfig] | None = None
    optimization_parameters: OptimizationParameters | None = None
    partition_strategy: str = "div"

    def __post_init__(self) -> None:
        tables = _copy_configs("table_to_config_dict", self.table_to_config_dict, TableConfig)
        object.__setattr__(self, "table_to_config_dict", tables)
        _check_parameters(self.optimization_parameters)
        for name, table in tables.items():
            if self.optimization_parameters is None and table.optimization_parameters is None:
                raise ValueError(f"table {name!r} has no optimization_parameters, nor has the spec")
        check_choice("partition_strategy", self.partition_strategy, ("div", "mod"))
        if self.feature_to_config_dict is None:
            return
        features = _copy_configs(
            "feature_to_config_dict", self.feature_to_config_dict, FeatureConfig
        )
        object.__setattr__(self, "feature_to_config_dict", features)
        for name, feature in features.items():
            if feature.table_id not in tables:
                raise ValueError(
                    f"feature {name!r} has table_id {feature.table_id!r}, "
                    f"but the tables are {list(tables)}"
                )
            if feature.weight_key in features:
                raise ValueError(
                    f"weight_key {feature.weight_key!r} of feature {name!r} is itself a feature"
                )
