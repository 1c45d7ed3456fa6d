"""Compile through Numba's disk cache where that works, and in memory where it does not."""

import contextlib
import functools
import hashlib
import pickle
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

_PREFIX = "fastemb_"


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted([*package.glob("_kernels/*.py"), *package.glob("optim/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def compile_once(function: Any, name: str, signature: Any, cache: bool, **options: Any) -> Any:
    """Compile `function` for `signature` alone.

    Numba keys its cache on a function's name, but not on options, globals or callees' source. So
    `name` must stand for all that the build depends on, beyond the package's source.
    """
    named = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
    named.__name__ = named.__qualname__ = f"{_PREFIX}{_source_digest()}_{name}"
    compiled = numba.njit(**options)(named)
    if cache:
        # No writable folder, a full disk or a damaged cache file.
        with contextlib.suppress(RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            cached = numba.njit(cache=True, **options)(named)
            # Numba's key holds the pickled closure, which differs in every process.
            cached._cache._index_key = lambda kinds, codegen: (kinds, codegen.magic_tuple())
            cached.compile(signature)
            if cached.stats.cache_misses:
                _prune(Path(cached.stats.cache_path))
            compiled = cached
    compiled.compile(signature)
    compiled.disable_compile()
    return compiled


def _prune(folder: Path) -> None:
    for path in folder.glob(f"*.{_PREFIX}*.nb[ic]"):
        if _source_digest() not in path.name:
            with contextlib.suppress(OSError):
                path.unlink()
