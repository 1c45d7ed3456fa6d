"""The package works once installed, away from the checkout and without any extra."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE_THE_LIBRARY = """
import importlib.util, sys
import fastemb

assert fastemb.__file__.startswith(sys.prefix), fastemb.__file__
assert not any(map(importlib.util.find_spec, ["pyarrow", "tqdm", "torch"]))
table = fastemb.Table(2, optimizer=fastemb.optim.SGD(0.5), initializer=fastemb.init.Constant(1))
table.apply_gradients([7, 7], [[1, 2], [3, 4]])
print(table.lookup([7, 8]).tolist())
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_range_of_numba_ends_with_the_release_that_is_tested():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (above,) = re.findall(r"numba>=[\d.]+,<0\.(\d+)", " ".join(declared))
    (tested,) = re.findall(r"numba==0\.(\d+)", (ROOT / "requirements-test.txt").read_text())
    assert int(above) == int(tested) + 1


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # From a copy, because setuptools leaves files beside the source and reuses stale ones.
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "fastemb", source / "fastemb", ignore=shutil.ignore_patterns("__pyc*"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ".", cwd=source)
    (built,) = source.glob("*.whl")
    return built


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("fastemb/**/*.py")}
    assert names == modules | {"fastemb/py.typed"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_library_and_the_trainer_run_after_an_install(source, wheel, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(programs / "pip", "install", "--no-compile", requirement, cwd=tmp_path)

    rows = run(programs / "python", "-c", USE_THE_LIBRARY, cwd=tmp_path)
    assert json.loads(rows) == [[-1, -2], [1, 1]]
    result = json.loads(run(programs / "fastemb", "train", "--json", cwd=tmp_path))
    assert result["auc"] > 0.6 and result["keys"] > 0
