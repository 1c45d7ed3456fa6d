"""Strings to int64 keys."""

import sys
from importlib.util import find_spec
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._checks import Int64s, check_int
from fastemb._kernels.xxh64 import encode_utf8, hash_spans

_MISSING_TYPES = ("NoneType", "NAType", "NaTType")  # by name, so that pandas is never imported


def hash_keys(strings: Any, /, *, seed: int = 0) -> Int64s:
    """Turn strings into keys: XXH64 of each one's UTF-8 bytes, read as int64.

    The values never change, between machines or versions. A missing value (None, NaN,
    ``pandas.NA``, a null or a masked entry) gets the key of the empty string.

    Parameters
    ----------
    strings : list, NumPy array, or pandas, Polars or Arrow column
        ``str`` or ``bytes`` values, in any shape. Bytes are hashed as they are.
    seed : int
        From 0 to 2**64 - 1. Give each column its own to keep equal strings apart in one table.

    Returns
    -------
    numpy.ndarray
        int64, in the shape of ``strings``.

    Examples
    --------
    >>> hash_keys(["user-7", "", None]).tolist()
    [2408840875241852157, -1205034819632174695, -1205034819632174695]
    """
    seed = check_int("seed", seed, high=2**64 - 1)
    return _hash_any(strings, seed - 2**64 * (seed >= 2**63))


def _hash_any(strings: Any, seed: int) -> Int64s:
    if _is_a(strings, "pyarrow", "Array"):
        return _hash_arrow(strings, seed)
    if _is_a(strings, "pyarrow", "ChunkedArray"):
        parts = [_hash_arrow(chunk, seed) for chunk in strings.chunks]
        return np.concatenate([np.empty(0, np.int64), *parts])
    # Arrow would get the addresses of an Object column's values.
    is_polars = _is_a(strings, "polars", "Series")
    if is_polars and str(strings.dtype) != "Object" and find_spec("pyarrow"):
        return _hash_any(strings.to_arrow(), seed)
    if _is_a(strings, "pandas", "Series") or _is_a(strings, "pandas", "Index"):
        strings = strings.to_numpy() if _is_a(strings, "pandas", "MultiIndex") else strings.array
    if _is_a(strings, "pandas", "Categorical"):
        return np.append(_hash_any(strings.categories, seed), _missing_key(seed))[strings.codes]
    if _is_a(strings, "pandas.arrays", "ArrowExtensionArray"):
        return _hash_any(strings.__arrow_array__(), seed)
    if _is_a(strings, "numpy.ma", "MaskedArray"):
        keys, present = np.full(strings.shape, _missing_key(seed)), ~np.ma.getmaskarray(strings)
        keys[present] = _hash_any(strings.data[present], seed)
        return keys
    # As objects, because NumPy would turn numbers into strings and drop trailing NULs.
    is_array = hasattr(strings, "__array__")
    array = np.asarray(strings) if is_array else np.array(strings, dtype=object)
    return _hash_numpy(array.ravel(), seed).reshape(array.shape)


def _is_a(value: Any, module: str, name: str) -> bool:
    """Test for a class of a library without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _hash_numpy(array: NDArray[Any], seed: int) -> Int64s:
    kind, size = array.dtype.kind, array.dtype.itemsize
    if array.size == 0 or (kind in "SU" and size == 0):
        return np.full(array.size, _missing_key(seed))
    if kind == "S":
        starts = np.arange(array.size) * size
        return _hash_spans(array.view(np.uint8), starts, starts + np.strings.str_len(array), seed)
    if kind == "U":
        native = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
        data, offsets = np.empty(array.nbytes, np.uint8), np.empty(array.size + 1, np.int64)
        failed = np.full(1, -1)
        encode_utf8(1, 1, array.size, size // 4, native.view(np.uint32), data, offsets, failed)
        if failed[0] >= 0:
            raise _not_unicode(failed[0])
        return _hash_spans(data, offsets[:-1], offsets[1:], seed)
    if kind == "T":
        return _hash_objects(array.astype(object), seed, getattr(array.dtype, "na_object", None))
    if kind == "O":
        return _hash_objects(array, seed)
    if kind == "f" and np.isnan(array).all():  # how pandas types a column with no values
        return np.full(array.size, _missing_key(seed))
    raise _not_strings(str(array.dtype))


def _hash_objects(cells: NDArray[Any], seed: int, marker: Any = None) -> Int64s:
    """Hash Python objects. Joins and maps of built-ins keep the loops in C."""
    try:
        return _hash_texts(cells.tolist(), seed)
    except TypeError:
        pass
    is_text, is_bytes = _are(cells, str), _are(cells, (bytes, bytearray))
    _check_missing(cells[~(is_text | is_bytes)], marker)
    keys = _hash_texts(np.where(is_text, cells, "").tolist(), seed)
    blobs = cells[is_bytes].tolist()
    offsets = _offsets(blobs)
    keys[is_bytes] = _hash_spans(_bytes(b"".join(blobs)), offsets[:-1], offsets[1:], seed)
    return keys


def _hash_texts(texts: list[str], seed: int) -> Int64s:
    joined = "".join(texts)
    offsets = _offsets(texts)
    try:
        data = _bytes(joined.encode())
    except UnicodeEncodeError as error:
        raise _not_unicode(int(offsets.searchsorted(error.start, side="right")) - 1) from None
    if len(data) != len(joined):  # the offsets count characters: find where each one starts
        offsets = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))[offsets]
    return _hash_spans(data, offsets[:-1], offsets[1:], seed)


def _check_missing(cells: NDArray[Any], marker: Any) -> None:
    is_float = _are(cells, (float, np.floating))
    if not np.isnan(cells[is_float].astype(float)).all():
        raise _not_strings("float")
    for kind in dict.fromkeys(map(type, cells[~is_float])):
        if kind.__name__ not in _MISSING_TYPES and kind is not type(marker):
            raise _not_strings(kind.__name__)


def _hash_arrow(array: Any, seed: int) -> Int64s:
    arrow = sys.modules["pyarrow"]
    if array.null_count == len(array):
        return np.full(len(array), _missing_key(seed))
    if arrow.types.is_dictionary(array.type):
        array.validate(full=True)
        codes = array.indices.cast(arrow.int64())
        distinct = np.append(_hash_arrow(array.dictionary, seed), _missing_key(seed))
        return distinct[np.where(_nulls(codes), -1, _arrow_ints(codes, np.int64, len(codes)))]
    if arrow.types.is_floating(array.type):  # fine if all are NaN
        return _hash_numpy(array.to_numpy(zero_copy_only=False), seed)
    name = str(array.type)
    if name.startswith(("string_view", "binary_view", "fixed_size_binary")):
        return _hash_arrow(array.cast(arrow.large_binary()), seed)
    if name not in ("string", "binary", "large_string", "large_binary"):
        raise _not_strings(f"Arrow's {name}")
    offsets = _arrow_ints(array, np.int64 if "large" in name else np.int32, len(array) + 1)
    keys = _hash_spans(_bytes(array.buffers()[2] or b""), offsets[:-1], offsets[1:], seed)
    if array.null_count:  # a null may cover any bytes
        keys[_nulls(array)] = _missing_key(seed)
    return keys


def _arrow_ints(array: Any, dtype: Any, count: int) -> Int64s:
    values = _bytes(array.buffers()[1])[array.offset * np.dtype(dtype).itemsize :]
    return np.require(np.frombuffer(values, dtype, count), np.int64, "A")


def _nulls(array: Any) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.zeros(len(array), bool)
    first_byte, first_bit = divmod(array.offset, 8)
    bitmap = _bytes(array.buffers()[0])[first_byte:]
    return np.unpackbits(bitmap, count=first_bit + len(array), bitorder="little")[first_bit:] == 0


def _hash_spans(data: NDArray[np.uint8], starts: Int64s, ends: Int64s, seed: int) -> Int64s:
    keys, failed = np.empty(len(starts), np.int64), np.full(1, -1)
    hash_spans(1, 1, len(keys), data, len(data), starts, ends, seed, keys, failed)
    if failed[0] >= 0:
        raise ValueError(f"strings is damaged: the offsets of value {failed[0]} leave its data")
    return keys


def _missing_key(seed: int) -> np.int64:
    return _hash_texts([""], seed)[0]


def _are(cells: NDArray[Any], kinds: Any) -> NDArray[np.bool_]:
    return np.fromiter(map(isinstance, cells, repeat(kinds)), bool, len(cells))


def _offsets(items: list[Any]) -> Int64s:
    return np.append(0, np.fromiter(map(len, items), np.int64, len(items)).cumsum())


def _bytes(buffer: Any) -> NDArray[np.uint8]:
    return np.frombuffer(buffer, np.uint8)


def _not_strings(found: str) -> TypeError:
    return TypeError(
        f"strings must hold str, bytes or missing values in a regular shape, got {found}. "
        "Integers are keys already; convert anything else to text first."
    )


def _not_unicode(position: int) -> ValueError:
    return ValueError(
        f"strings has a lone surrogate or an invalid code point at flat position {position}, "
        "which UTF-8 cannot encode; pass its bytes instead"
    )
