"""Lookups and steps of a TPU host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastemb import Bags, init
from fastemb.compat import tpu
from tests.compat.hosts import make_host, state_of
from tests.reference import ReferenceTable

SGD = tpu.StochasticGradientDescentParameters
ALL = {"t": np.arange(7)}


def constant_table(value=0, **options):
    return tpu.TableConfig(7, 1, init.Constant(value), **options)


def numbered_host(features, **options):
    """Row ``i`` holds the number ``i``."""
    host = make_host(SGD(1.0), features, t=tpu.TableConfig(7, 1, **options))
    host.load_tpu_embedding_stochastic_gradient_descent_parameters(np.arange(7)[:, None], 1, 0, 0)
    return host


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (tpu.AdagradParameters(0.1), -0.1 * 3 / np.sqrt(0.1 + 9)),
        (tpu.AdagradParameters(0.1, 1.0, False), -0.1 / np.sqrt(2) - 0.2 / np.sqrt(6)),
        (tpu.AdagradParameters(0.1, 0.1, True, -0.01, 1), -0.01),
        (tpu.AdamParameters(0.1), -0.1 * 0.3 / np.sqrt(0.009)),  # no bias correction
        (tpu.AdamParameters(0.1, 0.5, 0.0, 4.0), -0.1 * 1.5 / 5),
        (tpu.AdamParameters(0.1, 0.5, 0.0, 4.0, sum_inside_sqrt=False), -0.1 * 1.5 / 7),
    ],
)
def test_the_vendors_examples_take_the_tpus_step(parameters, expected):
    host = make_host(parameters, t=constant_table())
    host.apply_gradients({"t": [4, 4]}, {"t": [[1], [2]]})
    assert_allclose(host.lookup({"t": [4, 5]})["t"], [[expected], [0]], rtol=1e-5)


def test_a_changed_setting_takes_effect_at_the_next_step_and_keeps_the_slots():
    adam = tpu.AdamParameters(0.1)
    host, rng = make_host(adam), np.random.default_rng(0)
    model = ReferenceTable(2, adam.to_optimizer(), None)
    model.first_value = host.lookup(ALL)["t"].__getitem__
    model.assign(ALL["t"], model.lookup(ALL["t"]))
    changes = {"learning_rate": 0.02, "beta1": 0.5, "lazy_adam": False, "clip_weight_max": 0.1}
    for name, value in changes.items():
        setattr(adam, name, value)
        model.optimizer = adam.to_optimizer()
        assert getattr(model.optimizer, name) == value
        ids, grads = rng.integers(0, 4, 3), rng.normal(size=(3, 2))
        host.apply_gradients({"t": ids}, {"t": grads})
        model.apply_gradients(ids, grads)
        assert_allclose(host.lookup(ALL)["t"], model.lookup(ALL["t"]), atol=1e-5)


def test_non_lazy_adam_reaches_ids_and_tables_that_were_never_in_a_batch():
    adam = tpu.AdamParameters(0.1, lazy_adam=False, weight_decay_factor=0.5)
    host = make_host(adam, t=constant_table(8), u=constant_table(8))
    host.apply_gradients({"t": [0]}, {"t": [[0]]})
    rows = host.lookup({"t": np.arange(7), "u": np.arange(7)})
    assert_array_equal([rows["t"], rows["u"]], np.full((2, 7, 1), 4))


def test_a_huge_vocabulary_costs_nothing_until_it_is_used():
    host = make_host(tpu.AdagradParameters(0.1), t=tpu.TableConfig(10**12, 2))
    host.apply_gradients({"t": [10**12 - 1]}, {"t": [[1, 2]]})
    shard = host.retrieve_tpu_embedding_adagrad_parameters(10**12 // 2, 10**12 // 2 - 1, 0)
    assert_allclose(shard.accumulators, [[0.1, 0.1], [1.1, 4.1]])


def test_first_values_depend_on_the_name_and_have_the_tpus_spread():
    config = tpu.TableConfig(2000, 16)
    batch = dict.fromkeys("ab", np.arange(2000))
    rows = make_host(SGD(1.0), a=config, b=config).lookup(batch)
    assert_array_equal(rows["a"], make_host(SGD(1.0), b=config, a=config).lookup(batch)["a"])
    assert not np.allclose(rows["a"], rows["b"])
    assert np.abs(rows["a"]).max() <= 2 / 4
    assert rows["a"].std() == pytest.approx(0.88 / 4, rel=0.03)


def test_features_that_share_a_table_make_one_update():
    features = dict.fromkeys("ab", tpu.FeatureConfig("t"))
    host = make_host(tpu.AdagradParameters(0.1, 1.0), features)
    host.apply_gradients({"a": [1], "b": [1]}, {"a": [[1, 1]], "b": [[2, 2]]})
    assert host.retrieve_tpu_embedding_adagrad_parameters(1, 0, 0).accumulators[1, 0] == 1 + 3**2


def test_each_table_can_have_its_own_rate_schedule_or_optimizer():
    host = make_host(
        SGD(1.0),
        plain=constant_table(),
        rate=constant_table(learning_rate=2.0),
        schedule=constant_table(learning_rate_fn=lambda step: step + 3),
        own=constant_table(optimization_parameters=SGD(5.0)),
    )
    batch = {name: [0] for name in host.table_names}

    def step(**options):
        host.apply_gradients(batch, dict.fromkeys(batch, -np.ones((1, 1))), **options)
        return [rows.item() for rows in host.lookup(batch).values()]

    assert step() == [1, 2, 3, 5]
    assert host.global_step == 1
    host.global_step = 10
    assert step() == [2, 4, 16, 10]
    assert step(learning_rate=100) == [102, 104, 116, 110]


@pytest.mark.parametrize(("combiner", "norm"), [("mean", 7), ("sum", 1), ("sqrtn", 5)])
def test_the_table_pools_with_weights_from_the_batch(combiner, norm):
    host = numbered_host({"f": tpu.FeatureConfig("t", weight_key="w")}, combiner=combiner)
    batch = {"f": Bags([1, 2], [0, 2, 2]), "w": [3, 4]}
    assert_allclose(host.lookup(batch)["f"], [[11 / norm], [0]], rtol=1e-6)
    host.apply_gradients(batch, {"f": [[norm], [9]]})
    assert_allclose(host.lookup({"f": [1, 2]})["f"], [[-2], [-2]], rtol=1e-6)


def test_the_default_combiner_is_the_mean():
    assert numbered_host(None).lookup({"t": Bags([1, 5], [0, 2])})["t"].item() == 3


def test_a_sequence_is_cut_or_padded():
    host = numbered_host({"f": tpu.FeatureConfig("t", 2), "all": tpu.FeatureConfig("t")})
    batch = {"f": Bags([1, 2, 3, 4], [0, 3, 3, 4])}
    assert host.lookup(batch)["f"].tolist() == [[[1], [2]], [[0], [0]], [[4], [0]]]
    host.apply_gradients(batch, {"f": -10 * np.arange(1, 7).reshape(3, 2, 1)})
    assert host.lookup({"all": np.arange(5)})["all"].ravel().tolist() == [0, 11, 22, 3, 54]
    assert host.lookup({"f": Bags([], [0])})["f"].shape == (0, 2, 1)


ONE = [[1.0]]


@pytest.mark.parametrize(
    ("batch", "grads", "error", "named"),
    [
        ({"f": [7]}, {"f": ONE}, ValueError, "from 0 to 6.*got 7"),
        ({"f": Bags([-1], [0, 1])}, {"f": ONE}, ValueError, "got -1"),
        ({"f": [1.0]}, {"f": ONE}, TypeError, "feature 'f'"),
        ({"g": [1]}, {"g": ONE}, KeyError, "'g'"),
        ({"f": [1]}, {}, ValueError, "grads"),
        ({"f": [1]}, {"f": [[1, 2]]}, ValueError, "shape"),
        ({"f": [1]}, {"f": [[np.nan]]}, ValueError, "(?i)nan|finite"),
        ({"f": [1], "w": [2]}, {"f": ONE}, TypeError, "must be Bags"),
        ({"f": Bags([1], [0, 1], weights=[1]), "w": [2]}, {"f": ONE}, ValueError, "weights"),
        ({"f": Bags([1], [0, 1], combiner="sqrtn")}, {"f": ONE}, ValueError, "combiner 'mean'"),
        ({"unpooled": Bags([1], [0, 1])}, {"unpooled": ONE}, ValueError, "combiner None"),
        ({"sequence": [1]}, {"sequence": ONE}, TypeError, "must be Bags"),
        ({"sequence": Bags([1], [0, 1])}, {"sequence": ONE}, ValueError, r"\(1, 3, 1\)"),
    ],
)
def test_a_bad_batch_changes_nothing(batch, grads, error, named):
    features = {
        "good": tpu.FeatureConfig("u"),
        "unpooled": tpu.FeatureConfig("u"),
        "f": tpu.FeatureConfig("t", weight_key="w"),
        "sequence": tpu.FeatureConfig("t", 3),
    }
    adam = tpu.AdamParameters(0.1, lazy_adam=False)
    host = make_host(adam, features, u=constant_table(combiner=None), t=constant_table())
    before = state_of(host)
    with pytest.raises(error, match=named):
        host.apply_gradients({"good": [1], **batch}, {"good": ONE, **grads})
    assert (state_of(host), host.global_step) == (before, 0)
