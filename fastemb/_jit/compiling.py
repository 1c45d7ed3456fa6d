"""Compile a function once, for this process and for those after it.

A native function's parameters are integers, pointers and structs, each passed as plain words, and
it returns an integer or nothing. So any of them can be called by address from any other, and none
is compiled again as part of its caller.
"""

import contextlib
import gc
import hashlib
import inspect
import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba

from fastemb._jit import cache, internals
from fastemb._jit.calls import as_words, check_arguments, emit_call
from fastemb._jit.inlining import OPTIONS
from fastemb._jit.internals import compiler_lock, define_call
from fastemb._jit.sheltering import sheltered, stop_if_unwanted
from fastemb._jit.structs import signature_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SYMBOL = "fastemb_native_"

_log = logging.getLogger("fastemb")
_by_symbol: dict[str, "Native"] = {}
_has_told_terminal = False

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would hang at its own first one.
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


def _announce(name: str) -> None:
    global _has_told_terminal
    if numba.config.DISABLE_JIT:
        raise RuntimeError("fastemb's kernels need Numba's compiler: unset NUMBA_DISABLE_JIT")
    _log.info("compiling %s", name)
    if not _has_told_terminal:
        _has_told_terminal = True
        with contextlib.suppress(AttributeError, OSError, ValueError):  # no stderr, or a closed one
            if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel."):
                print("fastemb: compiling kernels, which later runs reuse", file=sys.stderr)


class Native:
    """A function compiled for its annotations, on first use.

    Parameters
    ----------
    variant : str
        Tells apart the functions that one factory makes.
    sources : module names
        Code that `body` uses but its module does not import. With a module from outside the
        package, whose changes cannot be followed, nothing is cached.
    """

    def __init__(
        self, body: Any, *, variant: str = "", sources: Sequence[str] = (), **options: Any
    ) -> None:
        words = [*body.__module__.split(".")[1:], body.__name__, *[variant] * bool(variant)]
        self.__name__ = "_".join(word.strip("_") for word in words)
        self.__doc__, self.__module__ = body.__doc__, body.__module__
        hints = inspect.get_annotations(body, eval_str=True)
        result = hints.pop("return")
        self.signature = signature_of(hints.values(), result)
        self._body, self._options = body, OPTIONS | options
        self._sources = (body.__module__, __name__, *sources)
        self._address = 0
        _by_symbol[_SYMBOL + self.__name__] = self
        define_call(self, self._define_call)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.__name__} can only be called from a kernel")

    @property
    def address(self) -> int:
        return self._address or sheltered(self._link)

    def _link(self) -> int:
        with compiler_lock:
            if not self._address:
                stop_if_unwanted()
                address = self._load_or_compile()
                internals.define_symbol(_SYMBOL + self.__name__, address)
                self._address = address
        return self._address

    def _load_or_compile(self) -> int:
        digest = cache.source_digest(self._sources)
        if digest and (stored := cache.read(self.__name__, digest)):
            # Its callees come first, since a symbol that is missing would end the process.
            code = pickle.loads(stored)
            for symbol in code.callees:
                if symbol.startswith(_SYMBOL):
                    _by_symbol[symbol].symbol()
            return internals.load_function(code, allocates=self._options.get("_nrt", False))
        _announce(self.__name__)
        function = internals.renamed(self._body, f"{self.__name__}_{digest}")
        collects = gc.isenabled()
        try:
            gc.disable()  # the collector would take a sixth of the time, and find little
            address, code = internals.compile_function(function, self.signature, **self._options)
        finally:
            if collects:
                gc.enable()
        if digest:
            cache.write(self.__name__, digest, pickle.dumps(code))
        return address

    def symbol(self) -> str:
        """Return the name by which the code that is being compiled can call this function."""
        self.address  # noqa: B018
        return _SYMBOL + self.__name__

    def _define_call(self, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            words = as_words(context, builder, kinds, values)
            return emit_call(builder, self.symbol(), words, self.signature.result)

        check_arguments(self.__name__, self.signature, kinds)
        return self.signature.result, generate


def array_kernel(function: _Function) -> _Function:
    """An ordinary ``@njit(nogil=True)`` on arrays, which is cached as safely as the rest."""
    name = f"{function.__module__}.{function.__name__}".removeprefix("fastemb.")
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)

    def place(signature: str) -> tuple[str, str | None]:
        variant = hashlib.sha256(signature.encode()).hexdigest()[:8]
        return f"{name}_{variant}", cache.source_digest([function.__module__, __name__])

    def read(signature: str) -> bytes | None:
        file, digest = place(signature)
        if not (stored := digest and cache.read(file, digest)):
            _announce(name)
        return stored or None

    def write(signature: str, data: bytes) -> None:
        file, digest = place(signature)
        if digest:
            cache.write(file, digest, data)

    internals.use_cache(dispatcher, read, write)
    compile_here = dispatcher.compile
    dispatcher.compile = lambda signature: sheltered(lambda: compile_here(signature))
    return dispatcher
