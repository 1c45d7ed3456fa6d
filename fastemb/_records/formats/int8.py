"""For serving: a byte a column, then the row's scale and bias as float32."""

import numpy as np

from fastemb._jit import Pointer, advance, cast, inline
from fastemb._jit.lanes import Lanes, load, to_floats
from fastemb._records.formats.base import RowFormat


@inline
def _size(dim: int) -> int:
    return dim + 8


@inline
def _load(row: Pointer, column: int, dim: int) -> Lanes:
    scale_and_bias = cast(advance(row, dim), np.float32)
    return to_floats(load(row, column, dim)) * scale_and_bias[0] + scale_and_bias[1]


INT8 = RowFormat(name="int8", size=_size, load=_load)
