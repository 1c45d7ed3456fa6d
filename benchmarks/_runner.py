"""Find the asv benchmarks and run them without asv: no build, this environment's fastemb."""

import functools
import importlib
import itertools
import pkgutil
import statistics
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._processes import call_in_child, resident_bytes, run_python
from ._targets import Target

_UNITS = {"time": "ms", "timeraw": "ms", "peakmem": "MB", "track": ""}


@dataclass(frozen=True)
class Case:
    """One benchmark with one value for each parameter."""

    owner: type
    method: str
    params: tuple[Any, ...]

    @property
    def name(self) -> str:
        module = self.owner.__module__.rpartition(".")[2]
        pairs = zip(getattr(self.owner, "param_names", ()), self.params, strict=True)
        params = ", ".join(f"{name}={value}" for name, value in pairs)
        return f"{module}.{self.owner.__name__}.{self.method}" + (params and f"({params})")

    @property
    def unit(self) -> str:
        return getattr(getattr(self.owner, self.method), "unit", _UNITS[self.method.split("_")[0]])

    @property
    def target(self) -> Target | None:
        return getattr(getattr(self.owner, self.method), "target", None)

    def run(self) -> float | str:
        """Return the value, or the reason for a skip. Like asv, it uses a fresh process."""
        arguments = (*_cached_arguments(self.owner), *self.params)
        return call_in_child(_measure, *_address(self.owner), self.method, arguments)


def find_cases() -> Iterator[Case]:
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if found.ispkg or found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__package__}.{found.name}")
        for owner in vars(module).values():
            if isinstance(owner, type) and owner.__module__ == module.__name__:
                methods = [name for name in vars(owner) if name.split("_")[0] in _UNITS]
                grid = itertools.product(*getattr(owner, "params", ()))
                yield from (Case(owner, *pair) for pair in itertools.product(methods, grid))


def _address(owner: type) -> tuple[str, str]:
    return owner.__module__, owner.__name__


def _instance(module: str, owner: str) -> Any:
    return getattr(importlib.import_module(module), owner)()


@functools.cache
def _cached_arguments(owner: type) -> tuple[Any, ...]:
    return (call_in_child(_setup_cache, *_address(owner)),) if hasattr(owner, "setup_cache") else ()


def _setup_cache(module: str, owner: str) -> Any:
    return _instance(module, owner).setup_cache()


def _measure(module: str, owner: str, method: str, arguments: tuple[Any, ...]) -> float | str:
    instance = _instance(module, owner)
    setup, call, teardown = (
        functools.partial(getattr(instance, name, lambda *_: None), *arguments)
        for name in ("setup", method, "teardown")
    )
    kind = method.split("_")[0]
    try:
        if kind == "time" and getattr(instance, "number", 0) == 1:
            return 1e3 * statistics.median(timeit.repeat(call, setup, number=1, repeat=3))
        setup()
        if kind == "time":
            return 1e3 * statistics.median(timeit.repeat(call, number=8, repeat=5)) / 8
        value = call()
    except NotImplementedError as reason:
        return str(reason)
    teardown()
    if kind == "timeraw":
        code, before = (value, "") if isinstance(value, str) else value
        timer = f"import timeit; print(timeit.timeit({code!r}, {before!r}, number=1))"
        return 1e3 * float(run_python(["-c", timer]))
    return resident_bytes(peak=True) / 1e6 if kind == "peakmem" else value
