"""Loading and retrieving the shards of a TPU host."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastemb.compat import _pieces, tpu
from tests.compat.hosts import make_host, state_of

OPTIMIZERS = {
    "stochastic_gradient_descent": (
        tpu.StochasticGradientDescentParameters(0.1, use_gradient_accumulation=True),
        [],
    ),
    "adagrad": (tpu.AdagradParameters(0.1), ["accumulators"]),
    "adam": (tpu.AdamParameters(0.1, lazy_adam=False), ["momenta", "velocities"]),
    "ftrl": (tpu.FtrlParameters(0.1), ["accumulators", "linears"]),
    "momentum": (tpu.MomentumParameters(0.1, 0.9), ["momenta"]),
    "rms_prop": (tpu.RMSPropParameters(0.1, 0.9, 0.5, 1e-3), ["ms", "mom"]),
    "proximal_adagrad": (tpu.ProximalAdagradParameters(0.1), ["accumulators"]),
    "proximal_yogi": (tpu.ProximalYogiParameters(), ["v", "m"]),
}
NOTHING_PENDING = np.uint32(1).view(np.float32)


def host_of_every_optimizer(strategy="div"):
    tables = {
        name: tpu.TableConfig(2 + 5 * index, 3, optimization_parameters=parameters)
        for index, (name, (parameters, _)) in enumerate(OPTIMIZERS.items())
    }
    return make_host(None, strategy=strategy, **tables)


def train(host, seed):
    rng = np.random.default_rng(seed)
    for _ in range(3):
        batch = {name: rng.integers(0, 2 + 5 * i, 6) for i, name in enumerate(host.table_names)}
        host.apply_gradients(batch, {name: rng.normal(size=(6, 3)) for name in batch})


def copy_all(source, target, *address):
    shard = source.retrieve_all_tpu_embedding_parameters(*address)
    target.load_all_tpu_embedding_parameters(*shard, *address, 8, source.config)


def copy_by_name(source, target, *address):
    for name in OPTIMIZERS:
        op = f"tpu_embedding_{name}_parameters"
        shard = getattr(source, f"retrieve_{op}")(*address, table_name=name)
        getattr(target, f"load_{op}")(*pickle.loads(pickle.dumps(shard)), *address, table_name=name)


def copy_debug_by_id(source, target, *address):
    for table_id, name in enumerate(OPTIMIZERS):
        op = f"tpu_embedding_{name}_parameters_grad_accum_debug"
        shard = getattr(source, f"retrieve_{op}")(*address, table_id)
        getattr(target, f"load_{op}")(*shard, *address, table_id, config=source.config)


@pytest.mark.parametrize("strategy", ["div", "mod"])
@pytest.mark.parametrize("copy", [copy_all, copy_by_name, copy_debug_by_id])
def test_three_shards_then_two_equals_never_having_stopped(strategy, copy):
    unbroken, second, third = (host_of_every_optimizer(strategy) for _ in range(3))
    train(unbroken, seed=0)
    train(third, seed=9)  # a load must overwrite whatever is there
    for source, target, num_shards in (unbroken, second, 3), (second, third, 2):
        for shard_id in range(num_shards):
            copy(source, target, num_shards, shard_id)
    train(unbroken, seed=1)
    assert state_of(third) != state_of(unbroken)
    train(third, seed=1)
    assert state_of(third) == state_of(unbroken)


def test_auxiliaries_are_the_optimizers_own_slots_in_order():
    host = host_of_every_optimizer()
    train(host, seed=0)
    everything = host.retrieve_all_tpu_embedding_parameters(2, 1)
    for index, (name, (_, slots)) in enumerate(OPTIMIZERS.items()):
        table = getattr(host, f"retrieve_tpu_embedding_{name}_parameters")(2, 1, index)
        assert list(table._fields) == ["parameters", *slots]
        assert_array_equal(everything.parameters[index], table.parameters)
        for number in range(1, 8):
            expected = table[number] if number < len(table) else np.empty((0, 0), np.float32)
            got = getattr(everything, f"auxiliary{number}")[index]
            assert_array_equal(got, expected, strict=True)


def test_a_large_table_is_retrieved_piece_by_piece(monkeypatch):
    host = host_of_every_optimizer()
    train(host, seed=0)
    whole = state_of(host)
    monkeypatch.setattr(_pieces, "_PIECE_BYTES", host._tables["adam"].core.nbytes // 3)
    assert state_of(host) == whole


@pytest.mark.parametrize(
    ("strategy", "shards"),
    [
        ("div", [[0, 1, 2], [3, 4], [5, 6]]),
        ("mod", [[0, 3, 6], [1, 4], [2, 5]]),
        ("div", [[0], [1], [2], [3], [4], [5], [6], []]),
        ("mod", [[0], [1], [2], [3], [4], [5], [6], []]),
    ],
)
def test_each_shard_holds_the_right_ids(strategy, shards):
    host = make_host(tpu.AdagradParameters(0.1), strategy=strategy, t=tpu.TableConfig(7, 1))
    for shard_id, ids in enumerate(shards):
        column = np.array(ids or [99])[:, None]  # TensorFlow's filler row
        host.load_tpu_embedding_adagrad_parameters(column, 10 * column, len(shards), shard_id, 0)
    assert host.lookup({"t": np.arange(7)})["t"].ravel().tolist() == list(range(7))
    for shard_id, ids in enumerate(shards):
        shard = host.retrieve_tpu_embedding_adagrad_parameters(len(shards), shard_id, 0)
        assert shard.accumulators.ravel().tolist() == [10 * each for each in ids]


def test_the_debug_load_has_the_documented_signature():
    load = make_host(tpu.AdamParameters(0.1)).load_tpu_embedding_adam_parameters_grad_accum_debug
    assert str(inspect.signature(load)) == (
        "(parameters, momenta, velocities, gradient_accumulators, num_shards, shard_id, "
        "table_id=-1, table_name='', config='')"
    )
    with pytest.raises(TypeError, match=r"grad_accum_debug\(\).*'parameters'"):
        load()


def accumulators_of(host, *address):
    retrieve = host.retrieve_tpu_embedding_adagrad_parameters_grad_accum_debug
    return retrieve(*address, table_name="t").gradient_accumulators


def host_with_pending(pending):
    host = make_host(tpu.AdagradParameters(1.0, weight_decay_factor=0.5), strategy="mod")
    ones = np.ones((4, 2))
    host.load_tpu_embedding_adagrad_parameters_grad_accum_debug(ones, ones, pending, 2, 0, 0)
    return host


def test_loaded_accumulators_are_retrieved_as_loaded_and_join_the_next_sum():
    pending = np.array([[2, 0], [0, 0], [NOTHING_PENDING] * 2, [NOTHING_PENDING, 3]], np.float32)
    host, loaded = host_with_pending(pending), pending.copy()
    pending[:] = 9  # the host must hold its own copy
    assert accumulators_of(host, 2, 0).tobytes() == loaded.tobytes()
    assert (accumulators_of(host, 2, 1) == NOTHING_PENDING).all()

    with pytest.raises(ValueError):
        host.apply_gradients({"t": [0]}, {"t": [[np.inf, 1]]})
    host.apply_gradients({"t": [0]}, {"t": [[1, 1]]})
    shard = host.retrieve_tpu_embedding_adagrad_parameters(2, 0, 0)
    assert shard.accumulators.tolist() == [[1 + 3**2, 2], [1, 1], [1, 1], [1, 1 + 3**2]]
    # Rows with nothing pending took no step, so they did not decay.
    assert_allclose(shard.parameters[1:], [[1, 1], [1, 1], [0.5, 0.5 - 3 / 10**0.5]], rtol=1e-6)
    assert (accumulators_of(host, 1, 0) == NOTHING_PENDING).all()


def test_a_plain_load_drops_what_was_pending_in_its_shard_only():
    host = host_with_pending(np.full((4, 2), 5))
    host.load_tpu_embedding_adagrad_parameters(np.ones((3, 2)), np.ones((3, 2)), 3, 0, 0)
    assert np.flatnonzero(accumulators_of(host, 1, 0)[:, 0] == 5).tolist() == [2, 4]


def mixed_host():
    one_by_one = tpu.AdamParameters(0.1, use_gradient_accumulation=False)
    return make_host(
        tpu.AdamParameters(0.1),
        t=tpu.TableConfig(7, 2),
        adagrad=tpu.TableConfig(7, 2, optimization_parameters=tpu.AdagradParameters(0.1)),
        one_by_one=tpu.TableConfig(7, 2, optimization_parameters=one_by_one),
    )


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"velocities": np.ones((2, 2))}, ValueError, r"velocities must have shape \(3, 2\)"),
        ({"gradient_accumulators": np.ones(6)}, ValueError, "gradient_accumulators"),
        ({"momenta": np.full((3, 2), np.nan)}, ValueError, "momenta must be finite"),
        ({"parameters": "rows"}, TypeError, "parameters"),
        ({"shard_id": 1}, ValueError, r"shape \(2, 2\)"),
        ({"shard_id": 3}, ValueError, "shard_id"),
        ({"shard_id": -1}, ValueError, "shard_id"),
        ({"num_shards": 0}, ValueError, "num_shards"),
        ({"table_name": ""}, ValueError, "exactly one"),
        ({"table_id": 0}, ValueError, "exactly one"),
        ({"table_name": "", "table_id": 3}, ValueError, "table_id"),
        ({"table_name": "other"}, ValueError, "'other'"),
        ({"table_name": "adagrad"}, ValueError, "optimizer Adagrad"),
        ({"table_name": "one_by_one"}, ValueError, "use_gradient_accumulation"),
        ({"config": make_host(tpu.AdamParameters(0.1)).config}, ValueError, "config"),
    ],
)
def test_a_wrong_load_of_one_table_changes_nothing(changes, error, named):
    host = mixed_host()
    before = state_of(host)
    arrays = ["parameters", "momenta", "velocities", "gradient_accumulators"]
    good = dict.fromkeys(arrays, np.ones((3, 2))) | {"num_shards": 3, "shard_id": 0}
    load = host.load_tpu_embedding_adam_parameters_grad_accum_debug
    with pytest.raises(error, match=named):
        load(**good | {"table_name": "t"} | changes)
    assert state_of(host) == before
    load(**good, table_name="t")
    assert state_of(host) != before


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda shard: shard["auxiliary2"].pop(), "auxiliary2 must have an array for each"),
        (lambda shard: shard.update(num_tables=2), "num_tables"),
        (lambda shard: shard.update(auxiliary2=shard["auxiliary1"]), r"auxiliary2\[1\] must be em"),
        (lambda shard: shard["auxiliary1"][2].fill(np.inf), r"auxiliary1\[2\].* finite"),
        (lambda shard: shard["parameters"].__setitem__(2, np.ones((7, 3))), r"parameters\[2\]"),
        (lambda shard: shard.update(config="{}"), "config"),
    ],
)
def test_a_wrong_load_of_all_tables_changes_none(spoil, named):
    host = mixed_host()
    before = state_of(host)
    shard = host.retrieve_all_tpu_embedding_parameters(1, 0)._asdict()
    shard["parameters"][0] += 1
    spoil(shard)
    with pytest.raises(ValueError, match=named):
        host.load_all_tpu_embedding_parameters(**shard, num_shards=1, shard_id=0)
    assert state_of(host) == before


@pytest.mark.parametrize("wrong", [{"num_tables": 2}, {"config": "x"}, {"shard_id": 2}])
def test_a_wrong_retrieve_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        mixed_host().retrieve_all_tpu_embedding_parameters(2, **{"shard_id": 0} | wrong)


@pytest.mark.parametrize("positional", range(1, 5))
def test_tensorflows_order_of_arguments(positional):
    source, target = host_of_every_optimizer(), host_of_every_optimizer()
    train(source, seed=0)
    for shard_id in range(3):
        named = {"num_tables": 8, "config": source.config, "num_shards": 3, "shard_id": shard_id}
        first, rest = list(named.values())[:positional], dict(list(named.items())[positional:])
        shard = source.retrieve_all_tpu_embedding_parameters(*first, **rest)
        assert_array_equal(shard[0][1], source.retrieve_all_tpu_embedding_parameters(**named)[0][1])
        # TensorFlow's load counts the tables itself, so it is tried with and without.
        target.load_all_tpu_embedding_parameters(*shard, *first[shard_id % 2 :], **rest)
    assert state_of(target) == state_of(source)


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ((2, "", 3, 0), ValueError, "num_tables must be 3"),
        ((3, "x", 3, 0), ValueError, "config"),
        ((3, "", 2, 2), ValueError, "shard_id"),
        ((3, "", 2), TypeError, "shard_id"),
    ],
)
def test_errors_in_tensorflows_order_name_the_right_argument(arguments, error, named):
    with pytest.raises(error, match=named):
        mixed_host().retrieve_all_tpu_embedding_parameters(*arguments)
