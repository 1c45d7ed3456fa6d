"""Check a call's arguments while it is traced, when only shapes and dtypes are known."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fastemb import Bags
from fastemb._checks import Int64s, check_real, check_shape
from fastemb._padded import as_ids, check_combiner, rows_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """One feature's keys: a pytree of JAX arrays while traced, and of NumPy's on the host."""

    keys: Any
    mask: Any
    weights: Any
    combiner: str | None = dataclasses.field(metadata={"static": True})

    def ids(self) -> Int64s | Bags:
        return as_ids(self.keys, self.mask, self.weights, self.combiner)

    def rows(self, name: str, dim: int) -> jax.ShapeDtypeStruct:
        shape = rows_shape(name, _whole_shape(self.keys), self.combiner, dim)
        return jax.ShapeDtypeStruct(shape, np.float32)


def check_padded(
    name: str, keys: Any, mask: Any, weights: Any, combiner: Any, suffix: str = ""
) -> Padded:
    """`suffix` is the feature's subscript, for the messages."""
    _check_keys(name, keys)
    combiner = check_combiner(f"combiner{suffix}", combiner)
    if mask is not None:
        mask = _as_array(f"mask{suffix}", mask)
        if mask.dtype != np.bool_:
            raise TypeError(f"mask{suffix} must be boolean, got {mask.dtype}")
        check_shape(f"mask{suffix}", mask, _whole_shape(keys), "one for each key")
    if weights is not None:
        if combiner is None:
            raise ValueError(f"weights{suffix} needs a combiner, such as combiner='sum'")
        weights = check_floats(f"weights{suffix}", weights, _whole_shape(keys), "one for each key")
    return Padded(keys, mask, weights, combiner)


def check_floats(name: str, values: Any, shape: tuple[int, ...], reason: str) -> Any:
    array = _as_array(name, values)
    if not jnp.isdtype(array.dtype, ("real floating", "integral")):
        raise TypeError(f"{name} must be real numbers, got {array.dtype}")
    check_shape(name, array, shape, reason)
    return array.astype(np.float32)


def check_learning_rate(rate: Any) -> tuple[float | None, Any]:
    """Return the rate as a constant or as a traced array, and None for the other.

    A constant stays a Python float, which JAX would round, so that steps match the host's.
    """
    if not isinstance(rate, jax.core.Tracer):
        return None if rate is None else check_real("learning_rate", rate, low=0), None
    check_floats("learning_rate", rate, (), "a single number")
    return None, rate


def _check_keys(name: str, keys: Any) -> None:
    if isinstance(keys, Bags):
        raise TypeError(
            f"{name} cannot be Bags, whose shape changes: pass padded keys from split_keys, "
            "with mask= and combiner="
        )
    found = type(keys).__name__
    if isinstance(keys, jax.Array | np.ndarray | np.generic):
        is_pairs = keys.dtype == np.uint32 and keys.shape[-1:] == (2,)
        is_whole = keys.dtype == np.int64 == jax.dtypes.canonicalize_dtype(np.int64)
        if is_pairs or is_whole:
            return
        found = f"{keys.dtype} of shape {keys.shape}"
    raise TypeError(
        f"{name} must be pairs from fastemb.jax.split_keys, or int64 with jax_enable_x64 on; got "
        f"{found}. JAX cuts other keys to 32 bits, so call split_keys on the NumPy array first"
    )


def _whole_shape(keys: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = keys.shape
    return shape[:-1] if keys.dtype == np.uint32 else shape


def _as_array(name: str, value: Any) -> Any:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
