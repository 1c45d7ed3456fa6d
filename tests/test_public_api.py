"""Pin every public name, signature and default.

A released line of public_api.txt must keep working. After adding to the API, rewrite the file with
``python -m tests.test_public_api``.
"""

import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastemb

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = [
    "fastemb",
    "fastemb.cli",
    "fastemb.compat",
    "fastemb.compat.mxrec",
    "fastemb.compat.tpu",
    "fastemb.init",
    "fastemb.jax",
    "fastemb.keras",
    "fastemb.optim",
    "fastemb.policies",
    "fastemb.ray",
    "fastemb.torch",
]


def signature_of(function):
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def members_of(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("fastemb")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    return {name for name in names if not name.startswith("_") or name == "__len__"}


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature_of(value) if callable(value) else "")
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + signature_of(value)
        for member in sorted(members_of(value) - set(inspect.signature(value).parameters)):
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (signature_of(found) if inspect.isroutine(found) else "")


def describe_module(name):
    module = importlib.import_module(name)
    return [
        f"{name}: {line}"
        for public in sorted(getattr(module, "__all__", ()))
        for line in describe(public, getattr(module, public))
    ]


@pytest.mark.parametrize("module", MODULES)
def test_signatures_match_the_snapshot(module):
    if module in ("fastemb.jax", "fastemb.keras", "fastemb.ray", "fastemb.torch"):
        pytest.importorskip(module.removeprefix("fastemb."))
    pinned = [line for line in SNAPSHOT.read_text().splitlines() if line.startswith(f"{module}:")]
    assert describe_module(module) == pinned


def test_every_other_module_is_private():
    found = ["fastemb"]
    for package in found:
        path = getattr(importlib.util.find_spec(package), "submodule_search_locations", None)
        found += [
            f"{package}.{module.name}"
            for module in pkgutil.iter_modules(path or [])
            if not module.name.startswith("_")
        ]
    assert sorted(found) == MODULES


def test_import_loads_no_extra():
    code = f"import sys, {fastemb.__name__}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    extras = {"torch", "jax", "keras", "tensorflow", "ray", "pyarrow", "pandas", "polars", "tqdm"}
    assert "numba" in loaded and not extras.intersection(loaded)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for name in MODULES for line in describe_module(name)))
