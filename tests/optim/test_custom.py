"""Optimizers that users write."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastemb import Collection, FastembError, Table, optim, policies
from tests.optim.helpers import snapshot, zero_table


@dataclass(frozen=True, kw_only=True)
class Lion(optim.Optimizer):
    beta1: float = 0.9
    beta2: float = 0.99

    def slots(self):
        return (optim.Slot("momenta"),)

    def coefficients(self, step):
        return step.learning_rate, self.beta1, self.beta2

    @staticmethod
    def update_row(row, grad, slots, coefficients):
        (momentum,) = slots
        learning_rate, beta1, beta2 = coefficients
        for j in range(row.size):
            row[j] -= learning_rate * np.sign(beta1 * momentum[j] + (1 - beta1) * grad[j])
            momentum[j] = beta2 * momentum[j] + (1 - beta2) * grad[j]


def with_rule(name, rule, slots=()):
    members = {
        "slots": lambda self: slots,
        "coefficients": lambda self, step: (step.learning_rate, step.number),
        "update_row": staticmethod(rule),
    }
    return dataclass(frozen=True, kw_only=True)(type(name, (optim.Optimizer,), members))


def test_lion_gets_summing_clipping_decay_and_slots():
    rng = np.random.default_rng(0)
    size, dim = 5000, 8
    lion = Lion(0.1, beta2=0.8, clip_gradient_max=1, weight_decay_factor=0.1, clip_weight_min=-0.15)
    table = zero_table(lion, dim)
    w, m = np.zeros((size, dim)), np.zeros((size, dim))
    for _ in range(3):
        keys = rng.integers(0, size, 4 * size)
        grads = rng.integers(-3, 4, (len(keys), dim))  # whole numbers keep sign() clear of 0
        table.apply_gradients(keys, grads)
        g, seen = np.zeros((size, dim)), np.unique(keys)
        np.add.at(g, keys, grads)
        g = np.minimum(g[seen], 1)
        direction = np.sign(0.9 * m[seen] + 0.1 * g)
        w[seen] = np.maximum(0.9 * w[seen] - 0.1 * direction, -0.15)
        m[seen] = 0.8 * m[seen] + 0.2 * g
    rows = table.retrieve()
    assert_allclose(rows.values, w[rows.keys], atol=1e-6)
    assert_allclose(rows.slots["momenta"], m[rows.keys], atol=1e-6)


@functools.cache
def recorder(stride):
    def record(row, grad, slots, coefficients):
        visits, last = slots
        if grad[0] > 50:
            last[int(grad[0])] = 9  # a fault that a trial on mild gradients cannot find
        visits[0] += stride
        last[0], last[1] = coefficients

    slots = optim.Slot("visits", width=1, fill=10), optim.Slot("last", width=2)
    return with_rule("Recorder", record, slots)(0.5)


@pytest.mark.parametrize("stride", [1, 100])  # two rules of one name must not share a kernel
def test_a_rule_sees_its_closure_narrow_slots_their_fill_and_the_step(stride):
    table = zero_table(recorder(stride), 5)
    table.apply_gradients([1, 2], np.ones((2, 5)))
    table.apply_gradients([2, 2], np.ones((2, 5)), learning_rate=0.25)
    assert table.retrieve().slots["visits"].tolist() == [[10 + stride], [10 + 2 * stride]]
    assert table.retrieve().slots["last"].tolist() == [[0.5, 1], [0.25, 2]]


def test_a_rule_that_strays_on_some_rows_is_reported_and_harms_no_other():
    table, grads = zero_table(recorder(1), 5), np.ones((100, 5))
    grads[0] = 60
    with pytest.raises(FastembError, match="Recorder"):
        table.apply_gradients(np.arange(100), grads)
    rows = table.retrieve()
    assert rows.slots["visits"].ravel().tolist() == [10] + [11] * 99
    assert (rows.slots["last"][1:] == [0.5, 1]).all() and not rows.values.any()


def test_a_rule_that_strays_in_one_table_does_not_cut_the_others_steps_short():
    options = {"optimizer": recorder(1), "eviction": policies.LRU(1)}
    tables = {name: Table(5, seed=ord(name), **options) for name in "ab"}
    batch, grads = {"a": [1], "b": [1, 2]}, {"a": np.full((1, 5), 60), "b": np.full((2, 5), 60)}
    with pytest.raises(FastembError, match=r"on 1 rows.*on 2 rows"):
        Collection(tables).apply_gradients(batch, grads)
    assert tables["b"].keys().tolist() == [2]
    tables["b"].apply_gradients([3], np.ones((1, 5)))  # is not blamed for the step before
    assert tables["b"].keys().tolist() == [3]


def does_not_compile(row, grad, slots, coefficients):
    row[0] = open("rates.txt").read()  # noqa: SIM115


def runs_past_the_row(row, grad, slots, coefficients):
    for j in range(row.size + 1):
        row[j] = 9


def runs_past_a_slot(row, grad, slots, coefficients):
    for j in range(row.size):
        slots[0][j] = 9


def unpacks_too_many_slots(row, grad, slots, coefficients):
    first, second = slots
    row[0] = first[0] + second[0]


@pytest.mark.parametrize(
    "rule", [does_not_compile, runs_past_the_row, runs_past_a_slot, unpacks_too_many_slots]
)
def test_a_broken_rule_is_named_before_any_row_changes(rule):
    broken = with_rule("Broken", rule, (optim.Slot("narrow", width=1),))(0.1)
    sound, table = Table(4, optimizer=optim.SGD(0.1), seed=1), Table(4)
    table.assign([1, 2], np.ones((2, 4)))
    batch = {"sound": [1], "broken": [1]}
    with pytest.raises((TypeError, ValueError), match="Broken"):
        table.optimizer = broken
        Collection({"sound": sound, "broken": table}).apply_gradients(
            batch, dict.fromkeys(batch, np.ones((1, 4)))
        )
    assert (table.step, sound.step, len(sound)) == (0, 0, 0)
    assert (table.lookup([1, 2]) == 1).all()


@pytest.mark.parametrize("rate", [np.nan, 1e39, "fast"])
def test_bad_coefficients_are_named_and_change_nothing(rate):
    @dataclass(frozen=True, kw_only=True)
    class Wild(Lion):
        def coefficients(self, step):
            return rate, self.beta1, self.beta2

    table = zero_table(Wild(0.1), 8)
    table.assign([1], np.ones((1, 8)))
    before = snapshot(table)
    with pytest.raises(ValueError, match=r"Wild\.coefficients"):
        table.apply_gradients([1, 2], np.ones((2, 8)))
    assert snapshot(table) == before


def test_a_rule_that_returns_its_result_is_refused():
    def pure(row, grad, slots, coefficients):
        return row - grad

    table = zero_table(with_rule("Pure", pure, ())(0.5), 2)
    with pytest.raises(TypeError, match=r"Pure\.update_row must change row and slots in place"):
        table.apply_gradients([1], [[1, 1]])
    assert (len(table), table.step) == (0, 0)
