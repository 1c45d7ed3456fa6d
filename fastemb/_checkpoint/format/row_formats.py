"""How a row of float32 values lies in a file, in each format. Rows are 2-D arrays throughout.

int8 and int4 rows are those of torch's `embedding_bag_byte_prepack` and `_4bit_prepack`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastemb._checkpoint.format.checksum import Bytes
from fastemb._checks import Float32s, Int64s


class RowFormat(NamedTuple):
    name: str
    code: str  # the tensor's safetensors dtype
    items: Callable[[int], int]  # of that dtype, in a row of width `dim`
    encode: Callable[[Float32s], Bytes]
    decode: Callable[[Bytes, int], Float32s]  # takes `dim`
    safe_up_to: float  # it certainly holds rows with no larger magnitude


def _encode_bfloat16(rows: Float32s) -> Bytes:
    bits = rows.view(np.uint32)
    to_nearest_even = bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)
    return (to_nearest_even >> 16).astype(np.uint16).view(np.uint8)


def _decode_bfloat16(data: Bytes, dim: int) -> Float32s:
    return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def encode_int8(rows: Float32s) -> Bytes:
    """A row is a byte for each value, then a float32 scale and a float32 bias."""
    low = rows.min(axis=1, keepdims=True)
    spread = rows.max(axis=1, keepdims=True) - low
    codes = _codes(rows, low, np.float32(255) / (spread + np.float32(1e-8)), 255)
    return _join(codes, spread / np.float32(255), low)


def decode_int8(data: Bytes, dim: int) -> Float32s:
    return _scaled(data[:, :dim], data[:, dim:].copy().view(np.float32))


def encode_int4(rows: Float32s) -> Bytes:
    """A row is a byte for each two values, the first in its low half, then the same in float16."""
    low = rows.min(axis=1, keepdims=True).astype(np.float16)
    spread = rows.max(axis=1, keepdims=True) - low
    scale = (spread / np.float32(15)).astype(np.float16)
    scale[scale == 0] = 1
    codes = _codes(rows, low.astype(np.float32), 1 / scale.astype(np.float32), 15)
    pairs = codes[:, ::2].copy()
    pairs[:, : rows.shape[1] // 2] |= codes[:, 1::2] << 4
    return _join(pairs, scale, low)


def decode_int4(data: Bytes, dim: int) -> Float32s:
    pairs = data[:, :-4]
    codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(len(data), 2 * pairs.shape[1])
    return _scaled(codes[:, :dim], data[:, -4:].copy().view(np.float16).astype(np.float32))


def _codes(rows: Float32s, low: Float32s, steps_per_unit: Float32s, top: int) -> Bytes:
    steps = rows - low
    steps *= steps_per_unit
    return np.rint(steps, out=steps).clip(0, top, out=steps).astype(np.uint8)


def _join(*fields: NDArray[Any]) -> Bytes:
    return np.concatenate([field.view(np.uint8) for field in fields], axis=1)


def _scaled(codes: NDArray[Any], scale_and_bias: Float32s) -> Float32s:
    with np.errstate(all="ignore"):  # a mapped file's rows are not checked
        return codes * scale_and_bias[:, :1] + scale_and_bias[:, 1:]


def _plain(name: str, code: str, safe_up_to: float) -> RowFormat:
    def encode(rows: Float32s) -> Bytes:
        return rows.astype(name, copy=False).view(np.uint8)

    def decode(data: Bytes, dim: int) -> Float32s:
        return data.view(name).astype(np.float32, copy=False)

    return RowFormat(name, code, lambda dim: dim, encode, decode, safe_up_to)


ROW_FORMATS = {
    row_format.name: row_format
    for row_format in (
        _plain("float32", "F32", 3e38),
        RowFormat("bfloat16", "BF16", lambda dim: dim, _encode_bfloat16, _decode_bfloat16, 3e38),
        _plain("float16", "F16", 6e4),
        RowFormat("int8", "U8", lambda dim: dim + 8, encode_int8, decode_int8, 1e38),
        RowFormat("int4", "U8", lambda dim: (dim + 1) // 2 + 4, encode_int4, decode_int4, 6e4),
    )
}


def recode_for_serving(
    table: str, keys: Int64s, data: Bytes, dim: int, source: RowFormat, target: RowFormat
) -> Bytes:
    """Convert the rows of `keys`, and refuse any that is not finite before or after."""
    rows = source.decode(data, dim)
    with np.errstate(all="ignore"):
        encoded = data if source is target else target.encode(rows)
    if not np.abs(rows).max(initial=0) <= target.safe_up_to:
        for values, cause in (
            (rows, "is NaN or infinite; assign or remove it first"),
            (target.decode(encoded, dim), f"is too large for {target.name}; use a wider format"),
        ):
            if (bad := keys[~np.isfinite(values).all(axis=1)]).size:
                raise ValueError(
                    f"serving={target.name!r}: in the table {table!r}, the row of the key "
                    f"{bad[0]} {cause}"
                )
    return encoded
