"""The kernel cache notices damage, edits and other CPUs, and compiling is announced."""

import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import fastemb
from fastemb._jit import cache
from tests.support import ROOT, run_python

USE_A_KERNEL = """
import logging, sys
import fastemb

logging.getLogger("fastemb").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("fastemb").setLevel(logging.INFO)
assert fastemb.combine_keys(0, 7) == -2437973219598813953
"""


def compiled(folder, **variables):
    return run_python(USE_A_KERNEL, NUMBA_CACHE_DIR=str(folder), **variables).splitlines()


def test_a_damaged_file_is_rebuilt_once_and_each_cpu_has_its_own(tmp_path):
    everything = compiled(tmp_path)
    truncated, zeroed = files = sorted(tmp_path.rglob("*.kernel"))
    assert len(everything) == 2 and all("numba" in file.name for file in files)
    truncated.write_bytes(truncated.read_bytes()[:1000])
    data = zeroed.read_bytes()
    zeroed.write_bytes(data[:512] + bytes(512) + data[1024:])
    assert (compiled(tmp_path), compiled(tmp_path)) == (everything, [])

    before = [file.read_bytes() for file in files]
    assert compiled(tmp_path, NUMBA_CPU_NAME="generic") == everything
    assert [file.read_bytes() for file in files] == before


def test_no_relative_folder_is_searched_for_code(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.numba.config, "CACHE_DIR", "")
    for xdg, home, expected in [
        (tmp_path / "xdg", tmp_path, [tmp_path / "xdg/fastemb"]),
        ("relative", tmp_path, [tmp_path / ".cache/fastemb"]),
        ("", "relative", []),
    ]:
        monkeypatch.setenv("XDG_CACHE_HOME", str(xdg))
        monkeypatch.setenv("HOME", str(home))
        assert cache.folders() == [cache.PACKAGE / "__pycache__", *expected]


def test_the_digest_follows_imports_into_any_folder(tmp_path, monkeypatch):
    sources = {
        "top.py": "from fastemb.deep import (\n    middle,\n)",
        "deep/__init__.py": "",
        "deep/middle.py": "from fastemb.deep.er.leaf import LIMIT",
        "deep/er/leaf.py": "LIMIT = 1",
        "unrelated.py": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    monkeypatch.setattr(cache, "_read_module", cache._read_module.__wrapped__)
    before = cache.source_digest(["fastemb.top"])
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert cache.source_digest(["fastemb.top"]) == before
    (tmp_path / "deep/er/leaf.py").write_text("LIMIT = 2")
    assert cache.source_digest(["fastemb.top"]) not in (before, None)
    assert cache.source_digest(["fastemb.top", "users_module"]) is None


@pytest.mark.parametrize("is_terminal", [True, False])
def test_compiling_says_so_in_one_line_on_a_terminal_only(is_terminal, tmp_path):
    reading, writing = pty.openpty() if is_terminal else os.pipe()
    variables = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", USE_A_KERNEL + "print('done', file=sys.stderr)"]
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, stderr=writing, check=True)
    *notices, last = os.read(reading, 4096).decode().splitlines()
    os.close(reading), os.close(writing)
    assert (last, ["compiling" in line for line in notices]) == ("done", [True] * is_terminal)


def test_compiling_says_so_in_a_notebook(tmp_path):
    notebook = """
import io, sys
sys.stderr = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
"""
    variables = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", notebook + USE_A_KERNEL + "print(sys.stderr.getvalue())"]
    assert subprocess.check_output(command, env=variables, text=True).count("fastemb: ") == 1


def test_after_warmup_nothing_is_compiled_or_loaded_and_nothing_has_changed():
    printed = run_python(
        """
        import numpy as np
        import fastemb
        from fastemb import Bags, Collection, Table, optim, policies
        from fastemb._jit.compiling import Native
        from tests.support import state

        options = {"admission": policies.MinCount(2), "eviction": policies.LRU(9000)}
        table = Table(16, optimizer=optim.Adagrad(0.1), **options)
        before = state(table), table.stats()
        fastemb.warmup(Collection({"table": table}))
        print((state(table), table.stats()) == before)
        Native._load_or_compile = None
        for size in (8, 60_000):
            keys = np.arange(size) // 2
            for ids in (keys, Bags(keys, np.arange(0, size + 1, 4), combiner="mean")):
                table.apply_gradients(ids, table.lookup(ids))
        print(len(table))
        """
    )
    assert printed.split() == ["True", "9000"]


@pytest.mark.parametrize("mmap", [False, True])
def test_after_warmup_a_server_compiles_nothing(mmap, tmp_path):
    table = fastemb.Table(16, named=True)
    table.assign([f"item {i}" for i in range(50)], np.ones((50, 16)))
    fastemb.save(table, tmp_path / "base", serving="int8")
    table.remove(["item 0"])
    fastemb.save(table, tmp_path / "delta", base=tmp_path / "base", serving="int8")
    source = f"""
        import sys
        import numpy as np
        import fastemb
        from fastemb._jit.compiling import Native

        table = fastemb.load(sys.argv[1], mmap={mmap})
        fastemb.warmup(table)
        Native._load_or_compile = None
        for size in 3, 60_000:
            names = [f"item {{i}}" for i in range(size)]
            bags = fastemb.Bags(names, [0, 1, size], weights=np.ones(size), combiner="sqrtn")
            table.lookup(bags)
            table.contains(fastemb.combine_keys(fastemb.hash_keys(names), 1))
            table.top_k(table.lookup(names[:2]), 5, metric="cosine", exclude=bags, among=names)
        if {mmap}:
            table = fastemb.load(sys.argv[2], mmap=True)
        else:
            fastemb.apply_delta(table, sys.argv[2])
        print(table.contains(["item 0", "item 1"]).tolist())
    """
    assert run_python(source, tmp_path / "base", tmp_path / "delta") == "[False, True]"
