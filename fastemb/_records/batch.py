"""A call's ids and gradients, checked, and the form in which kernels get them."""

import ctypes
import struct as packing
from typing import Any

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._jit import FloatArray, FloatPtr, Int64Array, Int64Ptr, Struct, kernel, struct
from fastemb._keys.names import Named, label

MAX_BATCH = 2**31 - 1  # positions are int32

READS_ZEROS, CHECKED, DISTINCT = 1, 2, 4
"""A feature's flags: absent keys read zeros; the gradients, or the terms of which they are sums,
are known to be within the bound; no key comes twice. A step trusts the last two."""


@struct
class Feature(Struct):
    """One batch of a native call. Python packs these side by side, and keeps their arrays."""

    table: int  # the address of what reads or trains it
    keys: Int64Array
    count: int
    values: FloatArray  # the result or the gradients: a row for each key, or for each bag
    pitch: int  # floats from one such row to the next
    flags: int
    occurrences: Int64Array  # if the gradients are sums: of how many each is
    siblings: int  # the features of this step of this table, which lie together
    offsets: Int64Array  # null if there are no bags; the first need not be 0
    bags: int
    weights: FloatArray
    divisors: FloatArray  # of each bag's sum
    scales: FloatArray  # each key's share of its bag's gradient


FEATURE_SIZE = ctypes.sizeof(Feature)
# Each takes its half of the fields in their order. Setting them by name would double a small call.
_HEAD_WORDS = list(Feature.native_fields).index("offsets")
pack_head = packing.Struct(f"{_HEAD_WORDS}q").pack
_pack_pooling = packing.Struct(f"{FEATURE_SIZE // 8 - _HEAD_WORDS}q").pack
NO_BAGS = _pack_pooling(0, 0, 0, 0, 0)


def bare_feature(table: int, keys: Int64s) -> bytes:
    """Pack a feature that has keys and nothing else."""
    return pack_head(table, id(keys), keys.size, 0, 0, 0, 0, 1) + NO_BAGS


class Batch:
    """C-ordered `keys`, and the `shape` of their result less its last axis."""

    # Plain keys need only the first three, and the fewer a small call sets the quicker it is.
    offsets: Int64s | None = None
    weights: Float32s | None = None
    divisors: Float32s | None = None
    scales: Float32s | None = None
    named: Named | None = None  # if the keys were given as text
    pooling = NO_BAGS  # the second half of a packed `Feature`

    def __init__(self, keys: Int64s, shape: tuple[int, ...], *bags: Any) -> None:
        """`bags`, if given, are the offsets, weights, divisors and scales."""
        self.keys, self.shape, self.size = keys, shape, keys.size
        if bags and bags[0] is not None:
            self.offsets, self.weights, self.divisors, self.scales = bags
            offsets, *others = (0 if array is None else id(array) for array in bags)
            self.pooling = _pack_pooling(offsets, shape[0], *others)

    @classmethod
    def of_bags(
        cls, keys: Int64s, offsets: Int64s, weights: Float32s | None, combiner: str
    ) -> "Batch":
        bags = len(offsets) - 1
        if combiner == "sum":
            return cls(keys, (bags,), offsets, weights, None, weights)
        divisors, scales = np.empty(bags, np.float32), np.empty(len(keys), np.float32)
        _weigh_bags(offsets, bags, weights, combiner == "sqrtn", divisors, scales)
        return cls(keys, (bags,), offsets, weights, divisors, scales)

    def label(self, key: int) -> str:
        return label(key, None if self.named is None else self.named.name_of(key))

    def some_bags(self, first: int, last: int) -> "Batch":
        """Return the bags from `first` up to `last`, with no copy."""
        assert self.offsets is not None and 0 <= first <= last <= self.shape[0]
        offsets = self.offsets[first : last + 1]
        origin = self.offsets.item(0)
        keys = slice(offsets.item(0) - origin, offsets.item(-1) - origin)
        weights, divisors, scales = (
            None if array is None else array[part]
            for array, part in zip(
                (self.weights, self.divisors, self.scales),
                (keys, slice(first, last), keys),
                strict=True,
            )
        )
        return Batch(self.keys[keys], (last - first,), offsets, weights, divisors, scales)

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = (self.offsets, self.weights, self.divisors, self.scales)  # `pooling` has their ids
        return Batch, (self.keys, self.shape, *arrays)


class Gradients:
    """A batch's gradients, whose rows are `pitch` floats apart. Errors call them `name`."""

    __slots__ = ("batch", "flags", "name", "occurrences", "pitch", "values")

    def __init__(
        self,
        name: str,
        batch: Batch,
        values: Float32s,
        pitch: int,
        occurrences: Int64s | None = None,
        flags: int = 0,
    ) -> None:
        self.name, self.batch, self.values, self.pitch = name, batch, values, pitch
        self.occurrences, self.flags = occurrences, flags

    def packed(self, table: int, siblings: int) -> bytes:
        batch, occurrences = self.batch, 0 if self.occurrences is None else id(self.occurrences)
        keys, values = id(batch.keys), id(self.values)
        return (
            pack_head(
                table, keys, batch.size, values, self.pitch, self.flags, occurrences, siblings
            )
            + batch.pooling
        )


def pitch_of(rows: Float32s) -> int:
    """Return the floats between the rows of a C-ordered array, or of a slice of its columns."""
    return rows.shape[-1] if rows.flags.c_contiguous else rows.strides[0] // 4


@kernel
def _weigh_bags(
    offsets: Int64Ptr,
    bags: int,
    weights: FloatPtr,
    root_of_squares: int,
    divisors: FloatPtr,
    scales: FloatPtr,
) -> None:
    """Find what each bag's sum is divided by, and each key's share of its bag's gradient."""
    for bag in range(bags):
        total = 0.0
        for i in range(offsets[bag], offsets[bag + 1]):
            weight = np.float64(weights[i]) if weights else 1.0
            total += weight * weight if root_of_squares else weight
        divisor = np.float32(np.sqrt(total) if root_of_squares else total)
        divisors[bag] = divisor
        for i in range(offsets[bag], offsets[bag + 1]):
            scales[i] = (weights[i] if weights else np.float32(1)) / divisor if divisor else 0
