"""Arrow's buffers as NumPy arrays. Arrow's own `to_numpy` would import pandas."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LISTS = ("list<", "large_list<", "fixed_size_list<", "list_view<", "large_list_view<")


def is_list(kind: Any) -> bool:
    return str(kind).startswith(_LISTS)


def is_number(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_integer(kind) or types.is_floating(kind))


def numbers(array: Any) -> NDArray[Any]:
    """Return the values of an array of numbers. Those under its nulls are arbitrary."""
    letter = str(array.type)[0] if "int" in str(array.type) else "f"
    return buffer_items(array, f"{letter}{array.type.bit_width // 8}", len(array))


def list_lengths(array: Any) -> NDArray[np.int64]:
    lengths = array.sizes if hasattr(array, "sizes") else array.value_lengths()  # a view has sizes
    return numbers(lengths).astype(np.int64)


def buffer_items(array: Any, dtype: Any, count: int) -> NDArray[Any]:
    """Return `count` items of the buffer after the nulls: the values, or the offsets of strings."""
    if not count:
        return np.empty(0, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, count, start)


def nulls(array: Any) -> NDArray[np.bool_]:
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count > 0)
    first_byte, first_bit = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[0], np.uint8)[first_byte:]
    return np.unpackbits(bitmap, count=first_bit + len(array), bitorder="little")[first_bit:] == 0


def as_one_array(column: Any) -> Any:
    """Return a column as one plain array of numbers or lists, or else as Python objects."""
    arrow, kind = sys.modules["pyarrow"], column.type
    chunks = getattr(column, "chunks", [column])
    if arrow.types.is_dictionary(kind) and is_number(kind.value_type):
        chunks = [chunk.dictionary_decode() for chunk in chunks]
    elif getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor" and len(kind.shape) == 1:
        chunks = [chunk.storage for chunk in chunks]
    elif isinstance(kind, arrow.FixedShapeTensorType):
        return [cell.to_numpy() if cell.is_valid else None for cell in column]
    elif not (is_number(kind) or is_list(kind)):
        return column.to_pylist()
    if not chunks:
        return []
    return chunks[0] if len(chunks) == 1 else arrow.concat_arrays(chunks)
