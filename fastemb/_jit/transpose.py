"""Turn rows of lanes into columns."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastemb._jit.internals import WORD
from fastemb._jit.lanes import LANES
from fastemb._jit.pointers import reach

_INT32 = ir.IntType(32)


def _pick(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    picks = ir.VectorType(_INT32, len(lanes))([_INT32(lane) for lane in lanes])
    return builder.shuffle_vector(left, right, picks)


def _in_fours(builder: Any, left: Any, right: Any, pattern: tuple[int, ...]) -> Any:
    """Apply one shuffle to every four lanes, which all CPUs do in one instruction."""
    return _pick(builder, left, right, [n + lane for n in range(0, LANES, 4) for lane in pattern])


@intrinsic
def store_as_columns(_: Any, square: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Write four float lanes as adjacent columns of a matrix that is `LANES` floats wide."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for half in (0, 2):
            pattern = (half, LANES + half, half + 1, LANES + half + 1)
            pairs = [_in_fours(builder, values[n], values[n + 1], pattern) for n in (1, 3)]
            for odd in (0, 1):
                pattern = (2 * odd, 2 * odd + 1, LANES + 2 * odd, LANES + 2 * odd + 1)
                fours = _in_fours(builder, pairs[0], pairs[1], pattern)
                for lane in range(0, LANES, 4):
                    four = _pick(builder, fours, fours, list(range(lane, lane + 4)))
                    place = WORD(4 * LANES * (lane + half + odd))
                    address = reach(builder, values[0], place, WORD(16))
                    builder.store(four, builder.bitcast(address, four.type.as_pointer()), align=1)

    return types.void(square, first, second, third, fourth), generate
