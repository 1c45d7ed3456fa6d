"""Runs computed by TensorFlow, PyTorch and FBGEMM, replayed here."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastemb import Bags, optim
from tests.optim.helpers import assert_matches_model, zero_table
from tests.reference import ReferenceTable, occurrence_gradients

CASES = sorted((Path(__file__).parents[1] / "vectors").glob("*.npz"))


def assert_close(got, expected):
    assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_no_case_is_missing():
    assert len(CASES) == 30


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_table_and_model_reproduce(path):
    with np.load(path, allow_pickle=False) as file:
        case = dict(file)
    meta = json.loads(case["meta"].item())
    optimizer, combiner = getattr(optim, meta["optimizer"])(**meta["params"]), meta["combiner"]
    assert {slot.name: slot.fill for slot in optimizer.slots()} == meta["initial_slots"]
    table = zero_table(optimizer, meta["dim"])
    model = ReferenceTable(meta["dim"], optimizer, lambda key: 0)
    table.assign(case["keys"], case["rows"])
    model.assign(case["keys"], case["rows"])

    for step in range(meta["steps"]):
        ids = keys = case[f"keys_{step}"]
        grads = key_grads = case[f"grads_{step}"]
        if combiner:
            offsets, weights = case[f"offsets_{step}"], case.get(f"weights_{step}")
            ids = Bags(keys, offsets, weights=weights, combiner=combiner)
            assert_close(table.lookup(ids), case[f"pooled_{step}"])
            assert_close(model.lookup_bags(keys, offsets, weights, combiner), table.lookup(ids))
            key_grads = occurrence_gradients(offsets, grads, weights, combiner)
            assert_close((case["keys"][:, None] == keys) @ key_grads, case[f"row_grads_{step}"])
        table.apply_gradients(ids, grads)
        model.apply_gradients(keys, key_grads)

    rows, order = table.retrieve(), np.argsort(case["keys"])
    assert_close(rows.values, case["final_rows"][order])
    assert list(rows.slots) == meta["slots"]
    for name in meta["slots"]:
        assert_close(rows.slots[name], case[f"final_{name}"][order])
    assert_matches_model(table, model)
