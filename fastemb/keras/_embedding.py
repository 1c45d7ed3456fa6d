"""The Keras layer."""

import warnings
from typing import Any, Self

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from fastemb import Table
from fastemb._padded import check_combiner
from fastemb.keras._backends import NAME, backend, keeps_int64
from fastemb.keras._saving import SharedTable
from fastemb.keras._stand_in import StandIn
from fastemb.keras._steps import Call


@keras.saving.register_keras_serializable("fastemb")
class Embedding(keras.layers.Layer):
    """Look up keys in a table, which `model.fit` trains by the table's own optimizer.

    Call it as ``layer(keys, mask=None)``. `keys` are pairs from `split_keys`, or int64 where the
    backend keeps that, as TensorFlow does. `mask` has a boolean for each key, and a false place
    reads as zeros and is not trained.

    One batch is one step of the table, however many calls and layers read it. `model.save` and
    `save_weights` carry the table.

    Parameters
    ----------
    table : Table
        It is shared, not copied.
    combiner : "sum", "mean", "sqrtn" or None
        Pool the keys' last axis, as `Bags` do.
    **kwargs
        Those of every Keras layer, such as `name` and `trainable`.

    Examples
    --------
    >>> import keras, numpy as np
    >>> from fastemb import Table, init, optim
    >>> from fastemb.keras import Embedding, split_keys
    >>> table = Table(1, optimizer=optim.SGD(0.25), initializer=init.Constant(0))
    >>> model = keras.Sequential([keras.Input([2], dtype="uint32"), Embedding(table)])
    >>> model.compile("sgd", "mse")
    >>> _ = model.fit(split_keys([2**40 + 5]), np.ones((1, 1)), verbose=0)
    >>> table.lookup([2**40 + 5, 5]).tolist()
    [[0.5], [0.0]]
    """

    def __init__(self, table: Table, *, combiner: str | None = None, **kwargs: Any) -> None:
        if not isinstance(table, Table):
            raise TypeError(f"table must be a fastemb.Table, got {type(table).__name__}")
        super().__init__(**kwargs)
        self.combiner = check_combiner("combiner", combiner)
        self.supports_jit = NAME == "jax"  # the others' compilers cannot call back into Python
        self._shared = SharedTable.of(table)
        self._declared_dtype: str | None = None  # of the keys, for `_takes_pairs`
        with keras.name_scope(self.name):
            self._stand_in = StandIn(self._shared.pending, self.name)
        self._stand_in.trainable = self.trainable
        self.built = True

    @property
    def table(self) -> Table:
        """The table, which in a loaded or cloned model is a new one."""
        return self._shared.pending.table

    def call(self, keys: Any, mask: Any = None) -> Any:
        if in_symbolic_scope():
            # Keras wants only a shape, and rebuilds a saved model on floats whatever its inputs.
            is_guess = "float" in _dtype_of(keys)
            pairs = tuple(keys.shape)[-1:] == (2,) if is_guess else self._takes_pairs(keys)
            shape = self._plan(pairs).rows_shape(tuple(keras.ops.shape(keys)))
            return keras.ops.zeros(shape, self.compute_dtype)
        _check_mask(mask)
        stand_in = self._stand_in.value if self.trainable else None
        rows = backend.lookup(self._plan(self._takes_pairs(keys)), keys, mask, stand_in)
        return keras.ops.cast(rows, self.compute_dtype)

    def compute_output_spec(self, keys: Any, mask: Any = None) -> keras.KerasTensor:
        _check_mask(mask)
        call = self._plan(_is_pairs(_dtype_of(keys), keys.shape, keeps_int64()))
        self._declared_dtype = _dtype_of(keys)
        return keras.KerasTensor(call.rows_shape(keys.shape), self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return previous_mask if self.combiner is None else None

    def get_config(self) -> dict[str, Any]:
        table = keras.saving.serialize_keras_object(self._shared)
        table["shared_object_id"] = id(self._shared)  # layers with one id load with one table
        return {**super().get_config(), "table": table, "combiner": self.combiner}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        shared = keras.saving.deserialize_keras_object(config["table"])
        return cls(**{**config, "table": shared.pending.table})

    def save_own_variables(self, store: Any) -> None:
        """Save nothing: the stand-in is always zero, and a sublayer saves the table."""

    def load_own_variables(self, store: Any) -> None:
        """Load nothing, as nothing is saved."""

    def _plan(self, takes_pairs: bool) -> Call:
        return Call(self._shared.pending, self.name, self.combiner, takes_pairs)

    def _takes_pairs(self, keys: Any) -> bool:
        dtype, shape = _dtype_of(keys), tuple(keys.shape)
        if NAME != "torch":
            return _is_pairs(dtype, shape, keeps_int64())
        # Keras holds uint32 as int64 there, and its ops may narrow that to int32 with no loss. So
        # the dtype that the layer first met decides, and failing that the last axis.
        if self._declared_dtype == "uint32" and dtype in ("int32", "int64"):
            dtype = "uint32"
        elif self._declared_dtype is None and dtype == "int64":
            dtype = self._declared_dtype = "uint32" if shape[-1:] == (2,) else "int64"
            if dtype == "uint32" and len(shape) == 2:
                warnings.warn(
                    f"int64 keys of shape {shape} are read as pairs from split_keys, since Keras "
                    "on torch hides the difference. If they are two ids each, split them first. "
                    "Calling the layer on a keras.Input(..., dtype='uint32') settles it",
                    stacklevel=2,
                )
        return _is_pairs(dtype, shape, True)


def _dtype_of(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def _is_pairs(dtype: str, shape: tuple[Any, ...], int64_is_whole: bool) -> bool:
    if dtype == "uint32" and shape[-1:] in ((2,), (None,)):
        return True
    if dtype == "int64" and int64_is_whole:
        return False
    raise TypeError(
        f"keys must be pairs from fastemb.keras.split_keys{', or int64' * keeps_int64()}; got "
        f"{dtype} of shape {shape}, which may have been cut to 32 bits. Call split_keys on the "
        "NumPy array, and declare the input as keras.Input([..., 2], dtype='uint32')"
    )


def _check_mask(mask: Any) -> None:
    if mask is not None and _dtype_of(mask) != "bool":
        raise TypeError(f"mask must be boolean, got {_dtype_of(mask)}")
