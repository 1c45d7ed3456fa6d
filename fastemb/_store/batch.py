"""A call's ids, checked and flat."""

from typing import NamedTuple

import numpy as np

from fastemb._checks import Float32s, Int64s

MAX_BATCH = 2**31 - 1  # positions are int32
NO_FLOATS = np.empty(0, np.float32)


class Batch(NamedTuple):
    keys: Int64s
    shape: tuple[int, ...]  # of the result, less its last axis
    offsets: Int64s | None = None
    weights: Float32s | None = None
    divisors: Float32s | None = None  # of each bag's sum
    scales: Float32s | None = None  # each key's share of its bag's gradient


class Gradients(NamedTuple):
    batch: Batch
    values: Float32s  # flat: a row for each key, or for each bag
    occurrences: Int64s | None = None  # how many each key stands for, if they were summed before


def join(parts: list[Gradients]) -> Gradients:
    """Return the gradients of several batches as those of one."""
    if len(parts) == 1:
        return parts[0]
    batches = [part.batch for part in parts]
    keys = np.concatenate([batch.keys for batch in batches])
    values = np.concatenate([part.values for part in parts])
    if all(batch.offsets is None for batch in batches):
        return Gradients(Batch(keys, keys.shape), values)
    lengths = [
        np.ones(len(b.keys), np.int64) if b.offsets is None else np.diff(b.offsets) for b in batches
    ]
    offsets = np.concatenate([[0], *lengths]).cumsum()
    scales = None
    if any(batch.scales is not None for batch in batches):
        scales = np.concatenate(
            [np.ones(len(b.keys), np.float32) if b.scales is None else b.scales for b in batches]
        )
    return Gradients(Batch(keys, (len(offsets) - 1,), offsets, scales=scales), values)
