"""The effect that keeps a table's calls in order, and two gaps in JAX's handling of such effects.

JAX has no public way to do any of this. Each hook acts only on computations that call a table.
"""

from typing import Any

import jax
from jax._src import callback, dispatch
from jax._src.lax.control_flow import loops


class _TableEffect(callback.OrderedIOEffect):
    """Makes JAX thread a token through the calls, across control flow and nested jits."""


ORDERED = _TableEffect()
# JAX knows the second by identity, and refuses to batch a `cond` or loop that has it.
EFFECTS = {ORDERED, callback._IOEffect}

_keep_token = dispatch.RuntimeTokenSet.set_token_result
_hoist = loops._scan_known_hoisting


def _wait_for_tables(self: Any, eff: Any, token: Any) -> None:
    """Make a compiled function return only when it has finished.

    JAX waits by itself only if the arguments were ready. Otherwise the host could save a table
    that is steps behind, an error could go unseen, and its token would fail every later call.
    """
    _keep_token(self, eff, token)
    if eff is ORDERED:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError:
            del self.current_tokens[eff]
            self.output_runtime_tokens.clear()
            raise


def _hoist_unless_ordered(jaxpr_known: Any, known_consts: Any, *counts: int) -> Any:
    """Keep a differentiated `scan` from moving calls out of its body, or dropping them."""
    if ORDERED in jaxpr_known.effects:
        return jaxpr_known, known_consts, [False] * counts[0], []  # no residual is hoisted
    return _hoist(jaxpr_known, known_consts, *counts)


dispatch.RuntimeTokenSet.set_token_result = _wait_for_tables  # type: ignore[method-assign]
loops._scan_known_hoisting = _hoist_unless_ordered
