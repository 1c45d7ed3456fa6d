"""The TPU's optimizer settings and configuration classes."""

import copy
import inspect
import pickle

import numpy as np
import pytest

from fastemb import optim
from fastemb.compat import tpu
from tests.optim.helpers import build, equivalents

REQUIRED = inspect.Parameter.empty
TAIL = {"use_gradient_accumulation": True, "clip_weight_min": None, "clip_weight_max": None}


@pytest.mark.parametrize(
    ("cls", "own"),
    [
        (tpu.AdagradParameters, {"initial_accumulator": 0.1}),
        (
            tpu.AdamParameters,
            {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
            | {"lazy_adam": True, "sum_inside_sqrt": True},
        ),
        (tpu.MomentumParameters, {"momentum": REQUIRED, "use_nesterov": False}),
        (tpu.RMSPropParameters, dict.fromkeys(["rho", "momentum", "epsilon"], REQUIRED)),
    ],
)
def test_positional_arguments_are_tensorflows(cls, own):
    parameters = inspect.signature(cls).parameters.values()
    positional = [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    assert positional == [("learning_rate", REQUIRED), *own.items(), *TAIL.items()]


@pytest.mark.parametrize(("theirs", "ours", "absent_rows"), equivalents("tpu"))
def test_manual_line(theirs, ours, absent_rows):
    assert build(theirs, tpu=tpu).to_optimizer() == build(ours)


def test_every_setting_reaches_the_core():
    shared = {"weight_decay_factor": 0.1, "multiply_weight_decay_factor_by_learning_rate": True}
    shared |= {"clip_gradient_min": -2, "clip_gradient_max": 3, "clip_weight_max": 4}
    own = {"multiply_linear_by_learning_rate": True, "beta": 0.7}
    ftrl = tpu.FtrlParameters(
        0.2, -0.3, 0.4, 0.5, 0.6, allow_zero_accumulator=True, **own, **shared
    )
    assert ftrl.to_optimizer() == optim.FTRL(
        0.2, learning_rate_power=-0.3, initial_accumulator=0.4, l1=0.5, l2=0.6, **own, **shared
    )
    assert tpu.ProximalYogiParameters(0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8).to_optimizer() == (
        optim.ProximalYogi(
            0.2, beta1=0.3, beta2=0.4, epsilon=0.5, l1=0.6, l2=0.7, initial_accumulator=0.8
        )
    )
    assert tpu.MomentumParameters(0.2, 0.3, True).to_optimizer().nesterov


def test_sgd_sums_repeats_once_gradients_are_clipped():
    sgd = tpu.StochasticGradientDescentParameters(0.1, -1, 1)
    assert not sgd.to_optimizer().use_gradient_accumulation
    sgd.clip_gradient_max = 0.0
    assert sgd.to_optimizer().use_gradient_accumulation


@pytest.mark.parametrize(
    ("parameters", "name", "bad"),
    [
        (tpu.AdagradParameters(0.1), "initial_accumulator", 0.0),
        (tpu.AdagradParameters(0.1), "learning_rate", np.nan),
        (tpu.AdagradParameters(0.1, clip_weight_max=1), "clip_weight_min", 2),
        (tpu.AdagradParameters(0.1, use_gradient_accumulation=False), "clip_gradient_max", 1),
        (tpu.AdamParameters(0.1), "beta1", 1.0),
        (tpu.AdamParameters(0.1), "beta2", -0.1),
        (tpu.AdamParameters(0.1), "epsilon", 0.0),
        (tpu.AdamParameters(0.1, lazy_adam=False), "use_gradient_accumulation", False),
        (tpu.AdamParameters(0.1, use_gradient_accumulation=False), "lazy_adam", False),
        (tpu.FtrlParameters(0.1), "initial_accumulator_value", -0.1),
        (tpu.FtrlParameters(0.1), "learning_rate_power", 0.1),
        (tpu.FtrlParameters(0.1), "l1_regularization_strength", -0.1),
        (tpu.ProximalAdagradParameters(0.1), "initial_accumulator", 0.0),
        (tpu.ProximalAdagradParameters(0.1), "l2_regularization_strength", -0.1),
        (tpu.ProximalYogiParameters(), "epsilon", 0.0),
        (tpu.ProximalYogiParameters(), "beta1", 1.0),
    ],
)
def test_a_bad_value_is_refused_when_built_and_when_set(parameters, name, bad):
    before = copy.copy(parameters)
    with pytest.raises(ValueError, match=name):
        setattr(parameters, name, bad)
    assert (parameters, parameters.to_optimizer()) == (before, before.to_optimizer())
    settings = {key: getattr(before, key) for key in inspect.signature(type(before)).parameters}
    with pytest.raises(ValueError, match=name):
        type(parameters)(**settings | {name: bad})


def test_attributes_can_be_read_set_and_pickled_but_not_misspelled():
    adam = tpu.AdamParameters(0.1)
    adam.beta1 = 0.5
    restored = pickle.loads(pickle.dumps(adam))
    restored.lazy_adam = False
    assert (restored.beta1, restored.to_optimizer().beta1, adam.lazy_adam) == (0.5, 0.5, True)
    with pytest.raises(AttributeError, match="beta_1"):
        adam.beta_1 = 0.5


def spec(**changes):
    settings = {
        "table_to_config_dict": {"t": tpu.TableConfig(5, 2)},
        "optimization_parameters": tpu.AdagradParameters(0.1),
    }
    return tpu.EmbeddingConfigSpec(**settings | changes)


@pytest.mark.parametrize(
    ("make", "error", "named"),
    [
        (lambda: tpu.TableConfig(0, 2), ValueError, "vocabulary_size"),
        (lambda: tpu.TableConfig(2.5, 2), TypeError, "vocabulary_size"),
        (lambda: tpu.TableConfig(5, 0), ValueError, "dimension"),
        (lambda: tpu.TableConfig(5, 2, combiner="max"), ValueError, "combiner"),
        (lambda: tpu.TableConfig(5, 2, np.zeros), TypeError, "initializer zeros"),
        (lambda: tpu.TableConfig(5, 2, learning_rate=-1), ValueError, "learning_rate"),
        (lambda: tpu.TableConfig(5, 2, learning_rate_fn=1), TypeError, "learning_rate_fn"),
        (lambda: tpu.TableConfig(5, 2, learning_rate=1, learning_rate_fn=abs), ValueError, "one"),
        (lambda: tpu.FeatureConfig(0), TypeError, "table_id"),
        (lambda: tpu.FeatureConfig("t", -1), ValueError, "max_sequence_length"),
        (lambda: tpu.FeatureConfig("t", 3, "w"), ValueError, "weight_key"),
        (lambda: spec(table_to_config_dict={}), ValueError, "table_to_config_dict"),
        (lambda: spec(table_to_config_dict={"t": (5, 2)}), TypeError, "TableConfig"),
        (lambda: spec(optimization_parameters=None), ValueError, "'t' has no"),
        (lambda: spec(optimization_parameters=optim.SGD(1)), TypeError, "got SGD"),
        (lambda: spec(partition_strategy="hash"), ValueError, "partition_strategy"),
        (lambda: spec(feature_to_config_dict={"f": tpu.FeatureConfig("u")}), ValueError, "'u'"),
        (lambda: tpu.configure_tpu_embedding_host({}), TypeError, "spec"),
    ],
)
def test_a_bad_configuration_is_refused(make, error, named):
    with pytest.raises(error, match=named):
        make()


def test_a_setting_reads_as_the_optimizer_uses_it():
    rate = np.array(0.5)
    parameters = tpu.AdagradParameters(rate)
    rate[()] = 0.25
    assert parameters.learning_rate == parameters.to_optimizer().learning_rate == 0.5
