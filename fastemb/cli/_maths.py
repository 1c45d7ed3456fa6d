"""The factorization machine's scores and gradients.

A key's row holds its weight, then its factors ``v``. With ``s`` the sum of a log row's factors,
the pairwise term is ``(|s|**2 - sum(|v|**2)) / 2``, and its gradient for one key is ``s - v``.
Whatever depends on one key alone is done once a key, which leaves one vector sum for each cell.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastemb.cli._jit import jit

_LANES = 8
_HALF, _ONE = np.float32(0.5), np.float32(1)


@intrinsic(prefer_literal=True)
def _add_row(_: Any, target: Any, row: Any, source: Any, source_row: Any, width: Any) -> Any:
    """``target[row] += source[source_row]``. Numba leaves so short a loop scalar."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    floats = width.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def address(array: int, column: int, vector: Any) -> Any:
            start = context.make_array(signature.args[array])(context, builder, args[array]).data
            index = args[array + 1]
            at = builder.add(builder.mul(index, index.type(floats)), index.type(column))
            return builder.bitcast(builder.gep(start, [at]), vector.as_pointer())

        for column in range(0, floats, _LANES):
            vector = ir.VectorType(ir.FloatType(), min(_LANES, floats - column))
            into, other = address(0, column, vector), address(2, column, vector)
            total = builder.fadd(builder.load(into, align=4), builder.load(other, align=4))
            builder.store(total, into, align=4)

    return types.void(target, types.int64, source, types.int64, width), generate


@functools.cache
def build_pass(width: int) -> Callable[..., float]:
    """Return the kernel for rows of ``width`` floats."""

    def run_pass(rows: Any, positions: Any, labels: Any, logits: Any, grads: Any) -> float:
        """Fill ``logits``, spoiling ``rows``. If ``grads`` has rows, also fill the gradients of
        the summed log loss, and return that loss. The first row's weight is the bias.
        """
        for key in range(1, len(rows)):
            squares = np.float32(0)
            for column in range(1, width):
                squares += rows[key, column] * rows[key, column]
            rows[key, 0] -= _HALF * squares

        sums = np.zeros((len(positions), width), np.float32)
        for feature in range(positions.shape[1]):  # outermost, so that no sum waits for the last
            for row in range(len(positions)):
                _add_row(sums, row, rows, positions[row, feature], width)
        for row in range(len(positions)):
            squares = np.float32(0)
            for column in range(1, width):
                squares += sums[row, column] * sums[row, column]
            logits[row] = rows[0, 0] + sums[row, 0] + _HALF * squares
        if len(grads) == 0:
            return 0.0

        grads[:] = 0
        loss = total_error = 0.0
        for row in range(len(positions)):
            wrongness = -logits[row] if labels[row] else logits[row]
            tail = np.exp(-abs(wrongness))
            loss += max(wrongness, 0) + np.log(_ONE + tail)
            miss = (_ONE if wrongness > 0 else tail) / (_ONE + tail)
            error = -miss if labels[row] else miss
            total_error += error
            sums[row, 0] = _ONE
            for column in range(width):
                sums[row, column] *= error
        for row in range(len(positions)):
            for feature in range(positions.shape[1]):
                _add_row(grads, positions[row, feature], sums, row, width)
        for key in range(1, len(rows)):
            for column in range(1, width):
                grads[key, column] -= grads[key, 0] * rows[key, column]
        grads[0, 0] = total_error
        return loss

    run_pass.__qualname__ = f"run_pass_{width}"  # Numba names cache files and symbols after it
    return jit(run_pass)
