"""Every fenced block of the README and the manual runs, a page at a time, in an empty folder.

Commands that install, or that run for minutes, are checked against the tool or file they name.
"""

import functools
import importlib.util
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.peers import publish
from tests import loopback
from tests.test_public_api import MODULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)(```+)([^\n]*)\n(.*?)^\1\2 *$", re.MULTILINE | re.DOTALL)
DATA_FORMATS = {"text": str, "json": json.loads, "toml": tomllib.loads}
SPHINX_BLOCKS = {"{toctree}", "{eval-rst}"}
OPTIONAL_IMPORT = re.compile(
    r"^(?:import|from) (?:fastemb\.)?(torch|torchrec|lightning|jax|keras|tensorflow|ray|faiss)\b",
    re.M,
)


class Block(NamedTuple):
    language: str
    line: int  # of the opening fence, from 0
    code: str


def blocks_of(text):
    assert "```" not in FENCE.sub("", text), "a fence is not closed"
    return [
        Block(found[3].strip(), text.count("\n", 0, found.start()), textwrap.dedent(found[4]))
        for found in FENCE.finditer(text)
    ]


def run(command, cwd=ROOT, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def check_flags(arguments, usage):
    for flag in (word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)):
        assert re.search(rf"(?<![\w-]){flag}(?![\w-])", usage), f"there is no flag {flag}"


@functools.cache
def usage_of(*module_and_arguments):
    return run([sys.executable, "-m", *module_and_arguments, "--help"])


def check_make(arguments):
    """Make must know the target; the flags given to `fastemb train` or a benchmark must exist."""
    for line in run(["make", "--dry-run", "--no-print-directory", *arguments]).splitlines():
        if re.search(r"fastemb train| -m benchmarks", line):
            tool, *rest = without_launcher(shlex.split(line))
            check_flags(rest, usage_of(tool, *rest))


def check_pip(arguments):
    check_flags(arguments, usage_of("pip", arguments[0]))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for named in re.findall(r"(?:\.|fastemb|\.whl)\[(.*?)\]", " ".join(arguments)):
        assert set(named.split(",")) <= set(extras), f"there is no extra {named}"
    if "-r" in arguments:
        assert (ROOT / arguments[arguments.index("-r") + 1]).is_file()


@functools.cache
def benchmark_names():
    """Return lines of module.Class, for the suite and for the page that adds to it."""
    sources = {path.stem: path.read_text() for path in ROOT.glob("benchmarks/[a-z]*.py")}
    sources["my_loop"] = (ROOT / "docs/benchmarking.md").read_text()
    return "\n".join(
        f"{module}.{name}"
        for module, source in sources.items()
        for name in re.findall(r"^class (\w+)", source, re.M)
    )


def check_tool(tool, arguments):
    """A development tool must know the subcommand and flags, and the paths must exist."""
    subcommand = arguments[:1] if tool in ("asv", "ruff", "ray") else []
    check_flags(arguments, usage_of("ray.scripts.scripts" if tool == "ray" else tool, *subcommand))
    for flag, pattern in itertools.pairwise(arguments if tool == "asv" else ()):
        if flag in ("-b", "--bench"):
            assert re.search(pattern, benchmark_names(), re.M), f"no benchmark matches {pattern}"
    for path in (word for word in arguments if word.startswith(("tests/", "fastemb/"))):
        assert (ROOT / path.partition("::")[0]).exists(), f"there is no {path}"


def check_benchmark(module, arguments):
    check_flags(arguments, usage_of(module, *arguments))  # argparse checks the values too


def check_script(arguments):
    assert os.access(ROOT / ".ci/run", os.X_OK) and not arguments
    run(["bash", "-n", ".ci/run"])


def check_clone(arguments):
    assert arguments[0] == "clone" and len(arguments) in (2, 3), "expected git clone URL [FOLDER]"


def without_launcher(words):
    """Drop variable settings, the program's folder and ``python -m``."""
    while re.match(r"\w+=", words[0]):
        words = words[1:]
    words = [words[0].rpartition("bin/")[2], *words[1:]]
    return words[2:] if re.fullmatch(r"python[\d.]*", words[0]) and "-m" in words[1:2] else words


def light_check_for(tool):
    if tool.startswith("benchmarks."):
        return functools.partial(check_benchmark, tool)
    if tool in ("asv", "pytest", "ruff", "mypy", "venv", "ray"):
        return functools.partial(check_tool, tool)
    checks = {"make": check_make, "pip": check_pip, "git": check_clone, ".ci/run": check_script}
    return checks.get(tool)


def runnable_part(script):
    """Check the commands that cannot run here, and return the others."""
    kept = []
    for line in script.replace("\\\n", " ").splitlines():
        try:
            tool, *arguments = without_launcher(shlex.split(line, comments=True))
        except (ValueError, IndexError):  # blank, a setting, or part of a longer command
            kept.append(line)
            continue
        if check := light_check_for(tool):
            assert not {"&&", "||", "|", ";"} & set(arguments), f"one command a line: {line}"
            check(arguments)
        else:
            kept.append(line)
    return "\n".join(kept).strip()


def script_of(blocks):
    """Return one program for a page, with each block on its own lines, for the tracebacks."""
    lines = []
    for language, line, code in blocks:
        lines += [""] * (line + 1 - len(lines))
        if language == "python":
            lines += code.splitlines()
        elif language in SPHINX_BLOCKS:  # building the site checks these
            continue
        elif language != "sh":
            assert language in DATA_FORMATS, f"line {line + 1}: nothing checks ```{language}"
            DATA_FORMATS[language](code)
        elif commands := runnable_part(code):
            bash = ["bash", "-e", "-o", "pipefail", "-c", commands]
            lines.append(f"__import__('subprocess').run({bash!r}, check=True)")
    return "\n".join(lines)


def run_page(text, folder):
    script = script_of(blocks_of(text))
    if not script.strip():
        return
    for package in OPTIONAL_IMPORT.findall(script):
        if not importlib.util.find_spec(package):
            pytest.skip(f"the page needs {package}")
    programs, work = folder / "bin", folder / "work"
    programs.mkdir()
    work.mkdir()
    for name, module in ("python", ""), ("python3", ""), ("fastemb", "-m fastemb"):
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {module} "$@"')
        (programs / name).chmod(0o755)
    (folder / "page.py").write_text(script)
    paths = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, folder / "page.py"]
    if "init_process_group" in script:  # gloo listens on the network
        command = loopback.isolated(command)
    run(command, cwd=work, env=os.environ | paths)


# tests/ray runs the page that starts Ray, cut off from the network.
@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "ray.md"], ids=lambda p: p.name)
def test_every_block_of_the_page_runs(page, tmp_path):
    text = page.read_text()
    code = "".join(block.code for block in blocks_of(text) if block.language == "python")
    assert "ray" not in OPTIONAL_IMPORT.findall(code), "only docs/ray.md may start Ray"
    run_page(text, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_no_page_has_a_name_that_sphinx_would_overwrite():
    assert not {"genindex", "py-modindex", "search"} & {page.stem for page in PAGES}


def test_the_speeds_are_those_of_the_data_file():
    speeds = publish.read_speeds()
    for page in publish.PAGES:
        assert publish.with_tables(page.read_text(), speeds) == page.read_text()
    chart, performance = ((ROOT / "docs" / n).read_text() for n in ("speed.svg", "performance.md"))
    for speed in speeds:
        assert f"| {speed.name} | {speed.peer} |" in performance
        assert speed.value is None or f">{speed.label}<" in chart
    for command in {speed.command for speed in speeds}:
        assert not runnable_part(command)


def test_asv_finds_the_benchmarks_with_only_the_core_installed():
    discover = """
import importlib, pkgutil, sys
sys.modules |= dict.fromkeys("faiss gensim implicit jax keras ray tensorflow torch".split())
import benchmarks
for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks."):
    print(importlib.import_module(found.name).__name__)
"""
    modules = run([sys.executable, "-c", discover]).split()
    assert "benchmarks.borrow" in modules and "benchmarks.peers" not in modules


def test_the_reference_has_a_page_for_every_public_module():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert {*re.findall(r"automodule:: (\S+)", text), "fastemb.compat"} == set(MODULES)


def test_the_tutorial_runs_on_real_ratings(tmp_path):
    ratings = ROOT.parent / "shared/data/movielens_small_ratings.csv.gz"
    if not ratings.exists():
        pytest.skip(f"needs {ratings}")
    unpack = f"```sh\ngzip -dc {shlex.quote(str(ratings))} > ratings.csv\n```\n"
    run_page(unpack + (ROOT / "docs/tutorial.md").read_text(), tmp_path)


def test_blocks_share_a_namespace_and_a_folder(tmp_path):
    page = """
```python
word = "kept"
open("in", "w").write(word)
```
1. In a list:
   ```sh
   make test
   python -c "import fastemb" && cp in out
   ```
```python
open("done", "w").write(word + open("out").read())
```
"""
    run_page(page, tmp_path)
    assert (tmp_path / "work" / "done").read_text() == "keptkept"


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("python", "1 / 0", "ZeroDivisionError"),
        ("sh", "false | cat\ntrue", "CalledProcessError"),
        ("sh", "make nothing", "nothing"),
        ("sh", 'pip install ".[cli,nothing]"', "no extra"),
        ("sh", ".venv/bin/python -m pip install --nothing .", "no flag"),
        ("sh", "asv run --bench nothing", "no benchmark"),
        ("sh", "make test && false", "one command a line"),
        ("", "anything", "nothing checks"),
    ],
)
def test_a_wrong_block_fails(language, code, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        run_page(f"```{language}\n{code}\n```\n", tmp_path)
