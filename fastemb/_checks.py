"""Check and convert callers' input once, so that each kernel has one signature."""

import itertools
import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]
Float32s = NDArray[np.float32]

MAX_DIM = 65_536
MAX_INT64 = 2**63 - 1
MAX_FLOAT32 = float(np.finfo(np.float32).max)
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


def check_int(name: str, value: Any, *, low: int = 0, high: int = MAX_INT64) -> int:
    """Return `value` as an int from `low` to `high`, both included."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= number <= high:
        too_low = high == MAX_INT64 and number < low
        limits = f"at least {low}" if too_low else f"from {low} to {high}"
        raise ValueError(f"{name} must be {limits}, got {number}")
    return number


def check_real(
    name: str,
    value: Any,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    above: float = -math.inf,
    below: float = math.inf,
    infinite: bool = False,
) -> float:
    """Return a number, or a 0-d array or tensor, as a float that float32 can hold.

    `low` and `high` are included in the range; `above` and `below` are not.
    """
    number = value if type(value) is float else _as_float(name, value)
    if not (abs(number) <= MAX_FLOAT32 or (infinite and math.isinf(number))):
        raise ValueError(f"{name} must be finite in float32, got {number}")
    if number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}")
    if number <= above != -math.inf:
        raise ValueError(f"{name} must be above {above}, got {number}")
    if number >= below != math.inf:
        raise ValueError(f"{name} must be below {below}, got {number}")
    return number


def _as_float(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name} must be finite in float32, got a huge integer") from None
    if hasattr(value, "shape"):
        array = _as_array(name, value)
        if array.ndim == 0 and _is_real(array.dtype):
            return float(array)
    raise TypeError(f"{name} must be a real number, got {value!r}")


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return str(value)
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_shape(name: str, array: NDArray[Any], shape: tuple[int, ...], reason: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {reason}; got {array.shape}")


def as_keys(name: str, keys: Any) -> Int64s:
    """Return integers as a C-ordered, aligned int64 array of the same shape."""
    if type(keys) is np.ndarray and keys.dtype is _INT64 and _is_packed(keys):
        return keys
    array = _as_array(name, keys)
    if array.dtype.kind == "O" or isinstance(keys, list | tuple):
        # NumPy turns [-1, 2**63] into floats and [True, 2] into integers.
        array = _from_python_ints(name, keys, array)
    if array.size == 0:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind not in "iu":
        advice = {
            "f": " Floats merge ids above 2**53: read the column as int64 in the first place.",
            "U": " Turn text into keys with fastemb.hash_keys.",
        }.get(array.dtype.kind, "")
        raise TypeError(f"{name} must be integers, got {array.dtype}.{advice}")
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    return np.require(array, np.int64, ("C", "A", "E"))


def _from_python_ints(name: str, keys: Any, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "iu" and not _has_bools(keys):
        return array
    if array.dtype.kind not in "iufO":
        return array
    items = np.array(keys, dtype=object).ravel().tolist()
    for item in items:
        if isinstance(item, float) and array.dtype.kind == "f":
            return array
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise TypeError(f"{name} must be integers, got {item!r}")
        if not -(2**63) <= int(item) < 2**64:
            raise ValueError(f"{name} must fit in 64 bits, got {item}")
    return np.array([int(item) % 2**64 for item in items], np.uint64).reshape(array.shape)


def _has_bools(items: Any) -> bool:
    """Search nested lists a level at a time, since NumPy would make such a key 0 or 1."""
    kinds = set(map(type, items))
    if bool in kinds or np.bool_ in kinds:
        return True
    if np.ndarray in kinds and any(type(i) is np.ndarray and i.dtype == np.bool_ for i in items):
        return True
    if list not in kinds and tuple not in kinds:
        return False
    return _has_bools([*itertools.chain.from_iterable(items)])


def as_floats(name: str, values: Any) -> Float32s:
    """Return real numbers as a C-ordered, aligned float32 array of the same shape."""
    if type(values) is np.ndarray and values.dtype is _FLOAT32 and _is_packed(values):
        return values
    array = _as_array(name, values)
    if not _is_real(array.dtype):
        raise TypeError(f"{name} must be real numbers, got {array.dtype}")
    with np.errstate(over="ignore", invalid="ignore"):  # the finite check names the position
        return np.require(array, np.float32, ("C", "A", "E"))


def as_rows(name: str, values: Any, shape: tuple[int, ...], reason: str) -> Float32s:
    """Return `values` as float32 of `shape`. A bare ``[]`` stands for no rows of any width."""
    array = as_floats(name, values)
    if array.shape == shape:
        return array
    if array.shape != (0,) or 0 not in shape:
        check_shape(name, array, shape, reason)
    return array.reshape(shape)


def require_finite(name: str, values: Float32s, advice: str = "") -> None:
    """Raise a ValueError that names the first NaN or infinity, if there is one."""
    finite = np.isfinite(values)
    if not finite.all():
        position = np.unravel_index(finite.argmin(), values.shape)
        raise ValueError(
            f"{name}[{', '.join(map(str, position))}] is {values[position]}: "
            f"{name} must be finite in float32.{advice}"
        )


def _is_packed(array: NDArray[Any]) -> bool:
    flags = array.flags  # not `carray`, which leaves out the read-only arrays of JAX and Ray
    return flags.c_contiguous and flags.aligned


def _is_real(dtype: np.dtype[Any]) -> bool:
    # The bfloat16 and float8 types of JAX and TensorFlow have the kind "V".
    return dtype.kind in "iuf" or (dtype.kind == "V" and "float" in dtype.name)


def _as_array(name: str, value: Any) -> NDArray[Any]:
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):  # a torch tensor
        value = value.detach()
        if value.is_floating_point():
            value = value.float()
    elif type(value).__name__ == "MaskedArray" and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or drop them first")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as a rectangular CPU array: {error}") from error
