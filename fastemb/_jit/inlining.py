"""Helpers that are pasted into their callers before any loop is vectorised.

Numba would optimize each one and make machine code of it, only to do both again in every caller.
That lengthens a first step's wait, and shapes loops before their lengths are known.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from numba import types

from fastemb._jit.internals import compile_helper, define_call

OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": False, "boundscheck": False}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def inline(function: _Function) -> _Function:
    """Make `function` callable from compiled code, at no cost for the call. It cannot allocate."""

    @cache
    def compiled_for(kinds: tuple[Any, ...]) -> Any:
        return compile_helper(function, kinds, **OPTIONS)

    def define(*given: Any) -> Any:
        helper = compiled_for(kinds := tuple(map(types.unliteral, given)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            casts = zip(values, given, kinds, strict=True)
            arguments = [context.cast(builder, *each) for each in casts]
            context.add_linking_libs([helper.library])
            return context.call_internal(builder, helper.fndesc, helper.signature, arguments)

        return helper.signature.return_type, generate

    define_call(function, define)
    return function
