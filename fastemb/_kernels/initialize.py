"""First values: a pure function of seed, key and column. They must never change.

Only integer operations and IEEE addition, multiplication and division are used, so every machine
gives the same bits. The normal quantiles are rational fits, good to a few parts in 100,000.
"""

from typing import NamedTuple

import numpy as np

from fastemb._kernels.half import FLOAT32, decode, encode_nearest
from fastemb._kernels.hashing import mix, random_lanes
from fastemb._kernels.lanes import LANES, Lanes, bits_of, fill, from_bits, store, to_floats, where
from fastemb._kernels.pointers import Pointer, inline, out_of_line

CONSTANT, UNIFORM, NORMAL, TRUNCATED_NORMAL = range(4)


class Start(NamedTuple):
    """A first value is ``offset + scale * draw``, at most `ceiling`."""

    distribution: int
    offset: np.float32
    scale: np.float32
    ceiling: np.float32
    seed: int


ZEROS = Start(CONSTANT, np.float32(0), np.float32(0), np.float32(0), 0)


@inline
def _truncated_normal_quantile(centered: Lanes) -> Lanes:
    x = centered * centered
    above = ((x * 0.032890093 + 0.3235041) * x - 1.4372859) * x + 1.1962634
    below = (x * 0.49833557 - 1.4406477) * x + 1.0
    draw = centered * above / below
    return where(draw > 2.0, 2.0, where(draw < -2.0, -2.0, draw))


@inline
def _log(values: Lanes) -> Lanes:
    # Split off the exponent so that the rest lies between sqrt(1/2) and sqrt(2).
    shifted = bits_of(values) + (0x3F800000 - 0x3F3504F3)
    rest = from_bits((shifted & 0x7FFFFF) + 0x3F3504F3)
    s = (rest - 1.0) / (rest + 1.0)
    series = ((s * s) * 0.4 + 0.6666667) * (s * s) + 2.0
    return (to_floats(shifted >> 23) - 127.0) * 0.6931472 + s * series


@inline
def _normal_quantile(centered: Lanes) -> Lanes:
    x = 0.0 - _log((1.0 - centered) * (1.0 + centered))
    above = ((x * 0.008014583 + 0.07556345) * x + 0.4219201) * x + 1.2533062
    below = ((x * 0.00041897592 + 0.028007936) * x + 0.074729756) * x + 1.0
    return centered * above / below


@out_of_line
def write_first_values(
    out: Pointer, width: int, start: Start, format: int, key: int, first_column: int
) -> None:
    """Write `width` float32 columns, with the values that a row in `format` will hold."""
    stream = mix(mix(start.seed) ^ key)
    for column in range(0, width, LANES):
        values = fill(start.offset)
        if start.distribution != CONSTANT:
            steps = to_floats(random_lanes(stream, first_column + column) >> 8)
            centered = (steps - 8388607.5) * 2.0**-23  # exact, and strictly between -1 and 1
            if start.distribution == TRUNCATED_NORMAL:
                draw = _truncated_normal_quantile(centered)
            elif start.distribution == NORMAL:
                draw = _normal_quantile(centered)
            else:
                draw = steps * 2.0**-24
            values = values + draw * start.scale
            values = where(values > start.ceiling, start.ceiling, values)
        if format != FLOAT32:
            values = decode(encode_nearest(values, format), format)
        store(out, column, width, values)
