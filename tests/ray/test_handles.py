"""A handle does what the local object does, to the bit, and refuses what it refuses."""

import copy
import os

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastemb
from fastemb import (
    Bags,
    Collection,
    FastembError,
    Rows,
    Table,
    hash_keys,
    optim,
    policies,
    shard_of,
)
from fastemb._door import tables as door
from fastemb._door.flat_form import flatten, restore
from fastemb._tables.inputs import as_gradients
from fastemb.ray import _actor, distribute, load
from fastemb.ray._shards import Shards
from tests.optim.helpers import Tally

from . import criteo
from .twins import (
    POOL,
    TRAINED,
    Fussy,
    Twins,
    as_sent,
    assert_same,
    assert_same_bits,
    assert_same_rows,
    random_ids,
    train_both,
)

ONES = np.ones((len(POOL), 5))
LAST_IS_NAN = np.concatenate([ONES[1:], np.full((1, 5), np.nan)])


def node_and_threads(shard):
    import ray

    return ray.get_runtime_context().get_node_id(), numba.get_num_threads()


@pytest.mark.parametrize("num_shards", [1, 2, 3])
def test_criteo_gives_the_bits_of_a_local_run(cluster, num_shards):
    local = criteo.trained_locally()
    with distribute(criteo.new_model(), num_shards=num_shards) as model:
        criteo.train(model, criteo.batches())
        assert_same(model, local)
        assert criteo.held_out_log_loss(model) == criteo.held_out_log_loss(local) < 0.475
        nodes, threads = zip(*model._client.shards.call_all(node_and_threads), strict=True)
    assert set(threads) == {1}
    assert len(set(nodes)) == min(num_shards, 2)


@pytest.mark.parametrize("seed", range(3))
def test_steps_of_every_kind_of_table_match(twins, seed):
    train_both(twins, TRAINED, np.random.default_rng(seed), steps=8)
    assert_same(twins.remote, twins.local)


@pytest.mark.parametrize("name", ["plain", "counted", "half"])
def test_random_calls_on_a_table_match(twins, name):
    (local, remote), rng = twins.table(name), np.random.default_rng(5)
    for _ in range(12):
        ids, keys, missing = (
            random_ids(rng),
            rng.choice(POOL, (4, 2)),
            rng.choice(["init", "zeros"]),
        )
        rows = local.lookup(ids, missing=missing)
        assert_same_bits(remote.lookup(ids, missing=missing), rows)
        grads, values = rng.normal(size=rows.shape), rng.normal(size=(4, 2, 5))
        for twin in local, remote:
            twin.apply_gradients(ids, grads)
            twin.assign(keys, values)
        gone = rng.choice(POOL, rng.integers(0, 9))
        assert remote.remove(gone) == local.remove(gone)
        assert_array_equal(
            remote.contains(POOL.reshape(2, -1)), local.contains(POOL.reshape(2, -1))
        )
    for twin in local, remote:
        twin.compact()
    assert_same(remote, local)
    assert_array_equal(remote.keys(), local.keys())
    assert (len(remote), remote.step, remote.dim) == (len(local), local.step, 5)
    for key in "rows", "step", "row_bytes", "slot_bytes", "waiting", "admitted", "evicted":
        assert remote.stats()[key] == local.stats()[key]
    assert remote.nbytes == remote.stats()["nbytes"] > local.stats()["row_bytes"]


def test_a_batch_large_enough_for_threads_matches(twins):
    rng, (local, remote) = np.random.default_rng(0), twins.table("plain")
    keys, grads = rng.zipf(1.2, 60_000) + 100, rng.normal(size=(60_000, 5))
    assert_same_bits(remote.lookup(keys), local.lookup(keys))
    for twin in local, remote:
        twin.apply_gradients(keys, grads)
    assert_same(remote, local)
    assert remote.remove(keys) == local.remove(keys)


@pytest.mark.parametrize("size", [4e9, 1e-38, 1e-40])
def test_sums_at_the_ends_of_float32_match(twins, size):
    local, remote = twins.table("tally")
    keys, grads = (
        [900, 900, 900, 901],
        np.array([[size] * 5, [size] * 5, [size / 2] * 5, [size] * 5]),
    )
    for twin in local, remote:
        twin.apply_gradients(keys, grads)
    found, expected = remote.lookup(keys), local.lookup(keys)
    assert remote.remove(keys) == local.remove(keys)
    assert_same_bits(found, expected)


def test_an_unchecked_table_takes_nan(twins):
    for twin in twins.table("unchecked"):
        twin.apply_gradients(POOL, LAST_IS_NAN)
        assert np.isnan(twin.lookup(POOL)).any(axis=1).nonzero()[0].tolist() == [len(POOL) - 1]
        twin.remove(POOL)


def test_scalar_keys_and_out(twins):
    local, remote = twins.table("plain")
    assert_same_bits(remote.lookup(2), local.lookup(2))
    assert remote.contains(2) == local.contains(2)
    assert remote.lookup([]).shape == (0, 5) and twins.remote.lookup({}) == {}
    out = np.empty((len(POOL), 5), np.float32)
    assert remote.lookup(POOL, out=out) is out
    assert_same_bits(out, local.lookup(POOL))
    remote.lookup([1])[:] = 0  # Ray's own arrays are read-only


def test_options_membership_and_chosen_rows(twins):
    train_both(twins, ["counted"], np.random.default_rng(4))
    local, remote = twins.table("counted")
    assert isinstance(remote, Table) and isinstance(twins.remote, Collection)
    for option in "dim", "seed", "dtype", "initializer", "admission", "eviction", "check_finite":
        assert getattr(remote, option) == getattr(local, option)
    assert [key in remote for key in (local.keys()[0], 404)] == [True, False]
    for keys in [*POOL[::2], *POOL[:9], 404], []:
        for shard in {}, {"num_shards": 2, "shard_id": 1}:
            assert_same_rows(
                remote.retrieve(keys=keys, **shard), local.retrieve(keys=keys, **shard)
            )


def test_lookups_and_misses_are_counted_by_each_copy_as_a_local_table_does(twins):
    copies, rng = Twins(*map(as_sent, twins)), np.random.default_rng(3)
    for _ in range(4):
        batch = {feature: random_ids(rng) for feature in ("plain", "also_plain", "counted")}
        for twin in *copies, twins.remote:
            twin.lookup(batch)
            twin.tables["plain"].lookup([404, 1, 404, 405], missing="zeros")
            twin.tables["plain"].contains(POOL)
            with pytest.raises(KeyError, match="505"):
                twin.tables["plain"].lookup([505, 404, 505], missing="error")
    copies.local.lookup(batch), copies.remote.prefetch(batch).result()
    found, expected = copies.remote.stats(), copies.local.stats()
    assert (
        list(found) == list(expected) and 0 < found["plain"]["misses"] < found["plain"]["lookups"]
    )
    for name, stats in expected.items():
        assert found[name] == copies.remote.tables[name].stats()
        assert list(found[name]) == list(stats)
        for key in "rows", "step", "waiting", "admitted", "lookups", "misses":
            assert found[name][key] == stats[key], (name, key)
    assert as_sent(copies.remote).stats()["plain"]["lookups"] == 0


def test_an_overflow_on_any_shard_raises_after_a_step_of_all(twins):
    keys = np.arange(700, 720)
    for twin in twins.table("fragile"):
        for shard in range(3):
            own, step = keys[shard_of(keys, 3) == shard], twin.step
            with pytest.raises(FastembError, match="the step was taken, but the row of the key 7"):
                twin.apply_gradients(own, np.full((len(own), 5), 1e9), learning_rate=1e30)
            assert twin.step == step + 1
        assert twin.stats()["overflowed"] == twin.remove(keys) == len(keys)


def test_a_flat_form_and_loaded_ages_reach_every_shard(twins):
    donor = Table(5, optimizer=optim.Adagrad(0.1), eviction=policies.TTL(2), seed=77)
    for keys in np.array_split(POOL, 40):
        donor.apply_gradients(keys, np.ones((len(keys), 5)))
    local, remote = twins.table("aged")
    before = flatten(local)
    for change in lambda t: t.load(donor.retrieve()), lambda t: restore(t, flatten(donor)):
        change(local), change(remote)
        assert_same(remote, local)
        assert_same_bits(remote.lookup([404]), local.lookup([404]))
    assert (remote.step, remote.seed, flatten(as_sent(remote))["seed"]) == (40, 77, 77)
    restore(local, before), restore(remote, before)


def test_tables_step_together_at_their_own_rates_on_columns_of_one_matrix(twins):
    grads = np.random.default_rng(0).normal(size=(len(POOL), 10)).astype(np.float32)
    outs = []
    for twin in twins:
        tables = twin.tables["plain"], twin.tables["one_by_one"]
        parts = [as_gradients("ids", POOL, "grads", own, 5) for own in np.hsplit(grads, 2)]
        door.take_step([(tables[0], parts[:1], 0.5), (tables[1], parts[1:], None)])
        outs.append(door.look_up_side_by_side([(t, door.as_batch("ids", POOL)) for t in tables]))
    assert_same_bits(*outs)
    assert_same(twins.remote, twins.local)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_top_k_has_the_order_and_ties_of_a_local_table(twins, metric):
    (local, remote), rng = twins.table("searched"), np.random.default_rng(0)
    for size in 0, 2, 40, len(POOL):
        keys, values = rng.permutation(POOL)[:size], rng.integers(-1, 2, (size, 5))  # many ties
        for twin in local, remote:
            twin.remove(POOL)
            twin.assign(keys, values)
        queries = np.concatenate(
            [rng.integers(-1, 2, (3, 5)), rng.normal(size=(2, 5)), 0 * ONES[:1]]
        )
        exclude = Bags.from_lengths(rng.choice(POOL, 30), [0, 10, 5, 5, 1, 9])
        among = rng.choice([*POOL, 404], 25)
        for k, options in [
            (0, {}),
            (1, {}),
            (7, {"exclude": exclude}),
            (100, {}),
            (7, {"among": among, "exclude": exclude}),
            (3, {"among": []}),
            (3, {"among": among[:24].reshape(6, 4)}),
            (3, {"among": exclude}),
        ]:
            found, expected = (
                t.top_k(queries, k, metric=metric, **options) for t in (remote, local)
            )
            assert_array_equal(found.keys, expected.keys, strict=True)
            assert_array_equal(found.counts, expected.counts, strict=True)
            assert_same_bits(found.scores, expected.scores)


def test_what_needs_local_tables_refuses_a_handle(twins):
    model, table = twins.remote, twins.remote.tables["plain"]
    for borrow in lambda: table.borrow([1]), lambda: model.borrow({"plain": [1]}):
        with pytest.raises(FastembError, match="use lookup and apply_gradients"):
            borrow()
    with pytest.raises(TypeError, match=r"tables\['b'\] must be a local Table"):
        Collection({"a": Table(1), "b": table})
    for handle in model, table:
        with pytest.raises(TypeError, match=r"source must be a local .* fastemb.ray.load"):
            distribute(handle, num_shards=1)


def test_retrieve_and_load_use_their_own_number_of_shards(twins):
    train_both(twins, ["counted"], np.random.default_rng(1))
    local, remote = twins.table("counted")
    rows = local.retrieve(num_shards=2, shard_id=1)
    assert_same_rows(remote.retrieve(num_shards=2, shard_id=1), rows)
    for twin in local, remote:
        twin.remove(POOL)
        twin.load(rows, num_shards=2, shard_id=1)
        twin.load(Rows(keys=[77], values=ONES[:1], step=rows.step + 5))
        twin.load(Rows(keys=[], values=[]))
    assert_same(remote, local)


def test_a_trainer_follows_an_optimizer_that_another_has_set(twins):
    before, rng = twins.local.tables["plain"].optimizer, np.random.default_rng(2)
    for optimizer in optim.Adagrad(0.2, use_gradient_accumulation=False), optim.SGD(0.1), before:
        twins.local.tables["plain"].optimizer = optimizer
        as_sent(twins.remote).tables["plain"].optimizer = optimizer
        assert twins.remote.tables["plain"].optimizer == optimizer
        train_both(twins, ["plain", "half"], rng)
    twins.remote.tables["plain"].optimizer = before
    assert_same(twins.remote, twins.local)


def test_each_shard_gets_one_call_a_verb_with_each_key_once(twins, monkeypatch):
    sent, send = [], Shards.send
    monkeypatch.setattr(Shards, "send", lambda *call: sent.append(call[1:]) or send(*call))
    batch = {"plain": POOL, "also_plain": POOL[::-1], "half": [3] * 50}
    grads = {feature: np.ones_like(rows) for feature, rows in twins.remote.lookup(batch).items()}
    for twin in twins:
        twin.apply_gradients(batch, grads)
    assert [call[:2] for call in sent] == [
        (shard, verb) for verb in (_actor.lookup, _actor.submit) for shard in range(3)
    ]
    for shard in range(3):
        own, asked, pieces = (
            POOL[shard_of(POOL, 3) == shard],
            sent[shard][2],
            sent[3 + shard][-1],
        )
        assert sorted(asked["plain"]) == sorted(pieces["plain"].keys) == sorted(own)
        assert pieces["plain"].grads.tolist() == [[2] * 5] * len(own)
        assert pieces["half"].grads.tolist() == [[50] * 5] * int(3 in own)


def test_prefetch_has_earlier_steps_and_its_own_copy_of_the_keys(twins):
    local, remote = twins.table("tally")
    for twin in local, remote:
        twin.apply_gradients(POOL, ONES)
    keys, before = POOL.copy(), local.lookup(POOL)
    pending, of_all = remote.prefetch(keys), twins.remote.prefetch({"tally": keys})
    keys[:] = keys[::-1]
    for twin in local, remote:
        twin.apply_gradients(keys, ONES * np.arange(1, len(keys) + 1)[:, None])
    after = local.lookup(POOL)
    for rows in pending.result(), of_all.result()["tally"]:
        assert ((rows == before).all(1) | (rows == after).all(1)).all()
    assert pending.result() is pending.result()
    assert_same(remote, local)


def with_fussy_optimizer(model):
    table = model.tables["tally"]
    before, table.optimizer = table.optimizer, Fussy(1.0)
    try:
        batch, grads = {"plain": POOL, "tally": POOL}, {"plain": ONES, "tally": ONES}
        model.apply_gradients(batch, grads, learning_rate=7)
    finally:
        table.optimizer = before


BAD_CALLS = {
    "float keys": lambda m: m.tables["plain"].lookup([1.5]),
    "missing choice": lambda m: m.tables["plain"].lookup([1], missing="skip"),
    "missing key": lambda m: m.tables["frozen"].lookup([[505, 404]], missing="error"),
    "out": lambda m: m.tables["plain"].lookup([1], out=np.empty((2, 5), np.float32)),
    "feature": lambda m: m.lookup({"plain": [1], "nothing": [1]}),
    "shape": lambda m: m.tables["plain"].apply_gradients(POOL, ONES[1:]),
    "nan": lambda m: m.tables["plain"].apply_gradients(POOL, LAST_IS_NAN),
    "nan one by one": lambda m: m.tables["one_by_one"].apply_gradients(POOL, LAST_IS_NAN),
    "nan in an empty bag": lambda m: m.tables["plain"].apply_gradients(
        Bags([1], [0, 1, 1]), LAST_IS_NAN[-2:]
    ),
    "nan in a later table": lambda m: m.apply_gradients(
        {"plain": POOL, "half": POOL}, {"plain": ONES, "half": LAST_IS_NAN}
    ),
    "grads lack a feature": lambda m: m.apply_gradients({"plain": POOL}, {}),
    "rate": lambda m: m.tables["plain"].apply_gradients(POOL, ONES, learning_rate=-1),
    "rate for the rule": with_fussy_optimizer,
    "no optimizer": lambda m: m.apply_gradients(
        {"plain": POOL, "frozen": [1]}, {"plain": ONES, "frozen": ONES[:1]}
    ),
    "optimizer": lambda m: setattr(m.tables["plain"], "optimizer", "adam"),
    "assign nan": lambda m: m.tables["plain"].assign(POOL, LAST_IS_NAN),
    "nan in some columns": lambda m: m.tables["plain"].apply_gradients(
        POOL, np.tile(LAST_IS_NAN, 2).astype(np.float32)[:, :5]
    ),
    "queries": lambda m: m.tables["plain"].top_k(ONES[:, :4], 1),
    "remove text": lambda m: m.tables["plain"].remove(["1"]),
    "retrieve": lambda m: m.tables["plain"].retrieve(num_shards=2, shard_id=2),
    "load repeats": lambda m: m.tables["plain"].load(Rows(keys=[*POOL[1:], 5], values=ONES)),
    "load width": lambda m: m.tables["plain"].load(Rows(keys=POOL, values=ONES[:, :4])),
    "load slot": lambda m: m.tables["plain"].load(Rows(keys=POOL, values=ONES, slots={"x": ONES})),
    "load shard": lambda m: m.tables["plain"].load(Rows(keys=POOL, values=ONES), num_shards=2),
    "load waiting": lambda m: m.tables["counted"].load(
        Rows(keys=POOL, values=ONES, waiting=Rows(keys=[5], values=[[]]))
    ),
}


def test_bad_input_gets_the_local_error_and_changes_no_shard(twins):
    for name, call in BAD_CALLS.items():
        errors = []
        for twin in twins:
            with pytest.raises((TypeError, ValueError, KeyError, FastembError)) as caught:
                call(twin)
            errors.append((caught.type, str(caught.value)))
        assert errors[1] == errors[0], name
    train_both(twins, TRAINED, np.random.default_rng(0), steps=1)
    assert_same(twins.remote, twins.local)


def test_copies_refer_to_the_same_shards(twins):
    model, table = copy.deepcopy((twins.remote, twins.remote.tables["frozen"]))
    assert model.tables["frozen"] is table and table.num_shards == 3
    for twin in twins.local.tables["frozen"], table:
        twin.assign(POOL, ONES)
    assert_same(twins.remote.tables["frozen"], twins.local.tables["frozen"])
    assert repr(table) == "<fastemb.ray.DistributedTable, dim 5, float32, num_shards=3>"
    assert "num_shards=3, rank 1 of 2" in repr(model.synchronous(rank=1, world_size=2))


def test_a_forked_child_is_refused(twins, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FastembError, match="forked child"):
        patch.setattr(twins.remote._client.shards, "_process", os.getpid() + 1)
        twins.remote.lookup({"plain": [1]})


def test_shards_of_a_table_in_a_file_with_a_row_limit_and_two_cpus(cluster, tmp_path):
    local = Table(2, optimizer=optim.SGD(1.0), eviction=policies.LRU(10), path=tmp_path / "rows")
    with distribute(local, num_shards=2, num_cpus=2) as table:
        table.apply_gradients(np.arange(100), np.ones((100, 2)))
        assert np.bincount(shard_of(table.keys(), 2)).tolist() == [10, 10]
        assert (len(local), len(list(tmp_path.iterdir()))) == (0, 3)
        threads = [count for _, count in table._client.shards.call_all(node_and_threads)]
        assert threads == [min(2, numba.config.NUMBA_NUM_THREADS)] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]
    table.close()
    with pytest.raises(FastembError, match="closed"):
        len(table)


def test_names_reach_the_shards_and_come_back(cluster, tmp_path):
    local = Table(2, named=True, optimizer=optim.Adagrad(0.1))
    local.assign(["first"], [[1, 2]])
    words = [f"é{number % 40}" for number in range(100)]
    with distribute(local, num_shards=2) as remote:
        for table in local, remote:
            table.apply_gradients(Bags(words, [0, 30, 100]), np.ones((2, 2)))
            table.assign(["", "a"], [[3, 4], [5, 6]])
            table.assign(hash_keys(["late", "never"]), np.ones((2, 2)))
            assert table.add_names(["late", "late", "absent"]) == table.remove(["é7"]) == 1
            with pytest.raises(KeyError, match="'absent'"):
                table.lookup(["a", "absent"], missing="error")
        assert_same(remote, local)
        assert remote.names([*words, "never"]).tolist() == local.names([*words, "never"]).tolist()
        found, expected = (table.top_k([[1, -1]], 50).names.tolist() for table in (remote, local))
        assert found == expected
        assert_same_bits(remote.prefetch(words).result(), local.lookup(words))
        fastemb.save(remote, tmp_path / "saved")
    with load(tmp_path / "saved", num_shards=1) as loaded:
        assert_same(loaded, local)


def test_a_rule_on_the_shards_sees_each_key_s_occurrences(cluster):
    local, rng = Table(3, optimizer=optim.SGD(0.1)), np.random.default_rng(0)
    with distribute(local, num_shards=2) as remote:
        for optimizer in None, Tally(0.1), Tally(0.1, use_gradient_accumulation=False):
            keys = rng.integers(0, 9, 40)
            for table in local, remote:
                table.optimizer = optimizer or table.optimizer
                table.apply_gradients(keys, np.ones((40, 3)))
            assert_same(remote, local)
        assert remote.retrieve().slots["seen"].sum() == 3 * 80
