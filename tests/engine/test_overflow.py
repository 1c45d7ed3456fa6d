"""A row that can no longer train is counted, and the table warns once."""

import copy
import warnings

import numpy as np
import pytest

from fastemb import Rows, Table, optim


@pytest.mark.parametrize("dim", [1, 19, 32])
@pytest.mark.parametrize(
    "optimizer", [optim.Adagrad(0.1), optim.FTRL(0.1), optim.RowwiseAdagrad(0.1)]
)
def test_a_finite_gradient_that_overflows_is_counted_and_warned_of_once(optimizer, dim):
    table, grads = Table(dim, optimizer=optimizer), np.ones((3, dim))
    grads[1, -1] = 2e19
    with pytest.warns(RuntimeWarning, match="overflowed") as caught:
        table.apply_gradients([1, 2, 3], grads)
        table.apply_gradients([4, 5, 6], grads)
    assert (len(caught), table.stats()["overflowed"], table.step) == (1, 2, 2)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert copy.deepcopy(table).stats()["overflowed"] == 2


def test_huge_but_finite_rows_are_not_counted():
    table = Table(32, optimizer=optim.SGD(1.0))
    table.assign([1], np.full((1, 32), 3e38))
    table.apply_gradients([1], np.ones((1, 32)))
    assert table.stats()["overflowed"] == 0


@pytest.mark.parametrize(("value", "accumulator"), [(np.nan, 1), (1, -5), (1, np.inf)])
def test_a_loaded_row_that_cannot_train_is_counted(value, accumulator):
    table = Table(2, optimizer=optim.Adagrad(0.1))
    slots = {"accumulators": [[1, 1], [1, accumulator]]}
    with pytest.warns(RuntimeWarning, match="load"):
        table.load(Rows(keys=[1, 2], values=[[1, 1], [1, value]], slots=slots))
    assert table.stats()["overflowed"] == 1
