"""Integer hashes. `mix` and `random_lanes` define first values, so they must never change."""

import os

import numpy as np
from numba import int64

from fastemb._jit import inline
from fastemb._jit.lanes import Lanes, lane_numbers

HASH_BITS = 62
HASHES = 1 << HASH_BITS

_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def mix(value: int) -> int:
    """SplitMix64's output for the state `value`."""
    bits = np.uint64(value) + _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return int64(bits ^ (bits >> np.uint64(31)))


@inline
def scatter(key: int, salt: int) -> int:
    """Hash `key` to a number below `HASHES`, for hash tables. No result depends on it."""
    mixed = np.uint64(key ^ salt) * _FIRST
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _SECOND
    return int64(mixed >> np.uint64(64 - HASH_BITS))


def random_salt() -> int:
    """With a salt of its own, no fixed set of keys collides in a table."""
    return int.from_bytes(os.urandom(7), "little")


@inline
def random_lanes(stream: int, column: int) -> Lanes:
    """Return 32 random bits for each of the columns from `column` on."""
    bits = (lane_numbers() + column) * 0x9E3779B9 + stream
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15) ^ (stream >> 32)) * 0x846CA68B
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    return bits ^ (bits >> 15)


@inline
def rounding_noise(stream: int, column: int) -> Lanes:
    """A cheaper `random_lanes`: high bits that are uniform, and independent for any two columns."""
    return (lane_numbers() + column) * stream + (stream >> 32)
