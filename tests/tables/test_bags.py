import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastemb import Bags, Table, init, optim


def numbered():
    table = Table(1, optimizer=optim.SGD(1.0), initializer=init.Constant(0))
    table.assign([1, 2, 3, 4], [[1], [2], [3], [4]])
    return table


@pytest.mark.parametrize(("combiner", "divisor"), [("sum", 1), ("mean", 7), ("sqrtn", 5)])
def test_combiners_divide_the_sum_and_the_gradient(combiner, divisor):
    table, bags = numbered(), Bags([1, 2], [0, 0, 2, 2], weights=[3, 4], combiner=combiner)
    assert_allclose(table.lookup(bags).ravel(), [0, 11 / divisor, 0], rtol=1e-6)
    table.apply_gradients(bags, [[9], [1], [9]])
    assert_allclose(table.lookup([1, 2]).ravel(), [1 - 3 / divisor, 2 - 4 / divisor], rtol=1e-6)


def test_weights_that_cancel_give_zeros_and_no_gradient():
    table, bags = numbered(), Bags([1, 2], [0, 2], weights=[1, -1], combiner="mean")
    assert table.lookup(bags).tolist() == [[0]]
    table.apply_gradients(bags, [[5]])
    assert table.lookup([1, 2]).tolist() == [[1], [2]]


def test_the_constructors_agree():
    padded, weights = np.array([[1, 2, 0], [0, 0, 0], [0, 3, 0]]), np.full((3, 3), 2)
    for bags in (
        Bags([1, 2, 3], [0, 2, 2, 3], weights=[2, 2, 2]),
        Bags.from_lengths([1, 2, 3], [2, 0, 1], weights=[2, 2, 2]),
        Bags.from_padded(padded, mask=padded != 0, weights=weights),
        pickle.loads(pickle.dumps(Bags.from_padded(padded, weights=weights))),
    ):
        assert numbered().lookup(bags).ravel().tolist() == [6, 0, 6]


def test_no_bags_and_no_keys():
    table = numbered()
    for bags in (Bags([], [0]), Bags.from_lengths([], []), Bags([], [0, 0], combiner="mean")):
        assert_array_equal(table.lookup(bags), np.zeros((len(bags), 1)))
        table.apply_gradients(bags, np.ones((len(bags), 1)))
    assert (table.step, len(table)) == (3, 4)


def test_offsets_cannot_change_after_the_check():
    offsets = np.array([0, 2])
    bags = Bags([1, 2], offsets)
    offsets[1] = 10**12
    with pytest.raises(ValueError, match="WRITEABLE"):
        bags.offsets.flags.writeable = True
    assert numbered().lookup(bags).tolist() == [[3]]


@pytest.mark.parametrize(("dim", "count"), [(3, 9), (3, 4000), (300, 9)])
def test_unseen_keys_pool_their_first_values(dim, count):
    table, keys = Table(dim), np.arange(2 * count).reshape(count, 2)
    table.assign(keys[::2, 0], np.ones((len(keys[::2]), dim)))
    assert_array_equal(table.lookup(Bags.from_padded(keys)), table.lookup(keys).sum(axis=1))


def test_replacing_a_field_makes_new_bags():
    bags = dataclasses.replace(Bags([1, 3], [0, 2]), combiner="mean")
    assert numbered().lookup(bags).tolist() == [[2]]
