"""When a kernel is compiled again with the row's width as a constant. Both give the same bits."""

from fastemb._checks import MAX_INT64

ANY_WIDTH = 0
MAX_FIXED_DIM = 256  # past this, loop overhead no longer shows
_LEAST_VALUES = 1 << 15  # in a call; smaller calls would never repay the compilation


def width_for(keys: int, dim: int) -> tuple[int, int]:
    """Return the width to compile for a call, and the size of call from which to ask again."""
    if dim > MAX_FIXED_DIM:
        return ANY_WIDTH, MAX_INT64
    least = -(-_LEAST_VALUES // max(dim, 16))
    return (dim, MAX_INT64) if keys >= least else (ANY_WIDTH, least)
