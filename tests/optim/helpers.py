"""What the optimizer tests share, also with the tests of compat."""

import re
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from fastemb import Table, init, optim
from tests.reference import RULES

CLASSES = [getattr(optim, name) for name in RULES]
MANUAL = (Path(__file__).parents[2] / "docs" / "optimizers.md").read_text()


def zero_table(optimizer, dim=1):
    return Table(dim, optimizer=optimizer, initializer=init.Constant(0))


def snapshot(table):
    """Everything that a step changes, in a form that ``==`` compares bit for bit."""
    rows = table.retrieve()
    arrays = {"keys": rows.keys, "values": rows.values, **rows.slots}
    return table.step, {name: array.tobytes() for name, array in arrays.items()}


def assert_matches_model(table, model):
    rows = table.retrieve()
    assert_array_equal(rows.keys, model.keys())
    assert_allclose(rows.values, model.lookup(rows.keys), rtol=1e-4, atol=1e-5)
    assert list(rows.slots) == list(next(iter(model.slots.values())))
    for name, values in rows.slots.items():
        assert_allclose(values, model.slot(name), rtol=1e-4, atol=1e-5, err_msg=name)
    assert table.step == model.step


def equivalents(library):
    """(their call, our call, what absent rows do) for each of a library's lines in the manual."""
    lines = re.findall(rf"^\| `({library}\..*?)` \| `(.*?)` \| (.*?) \|$", MANUAL, re.MULTILINE)
    assert len(lines) >= 8
    return lines


def build(call, lr=0.05, **names):
    return eval(call, {**vars(optim), "lr": lr, **names})


def check_equivalent(ours, absent_rows, start, their_step):
    """``their_step(keys, grads)`` trains the other library's copy of ``start`` and returns it."""
    rng = np.random.default_rng(0)
    everything = np.arange(len(start))
    table = zero_table(build(ours), start.shape[1])
    table.assign(everything, start)
    for _ in range(12):
        keys = rng.permutation(everything)[: 3 if absent_rows == "same" else None]
        # Columns of very different size, so that a misplaced epsilon shows.
        scales = np.geomspace(1, 1e-2 if "rho=0.99" in ours else 1e-8, start.shape[1])
        grads = (rng.choice([-3, -1, 1, 2], (len(keys), len(scales))) * scales).astype(np.float32)
        table.apply_gradients(keys, grads)
        assert_allclose(table.lookup(everything), their_step(keys, grads), rtol=1e-4, atol=2e-5)
