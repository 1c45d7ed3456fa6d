import json
import os
import pickle
import shutil

import numpy as np
import pytest

import fastemb
from fastemb import CheckpointError, optim
from fastemb._checkpoint import Draft, apply_shard_delta, describe, load_shard, write_shard
from fastemb._checkpoint.tools.reshard import reshard
from tests.checkpoint.states import DIM, KEYS, POLICIES, contents, new_table, state, train


def save_shards(shards, path, **options):
    with Draft(path, **options) as draft:
        job = pickle.loads(pickle.dumps(draft.job))
        reports = [write_shard(shard, job, n, len(shards)) for n, shard in enumerate(shards)]
        draft.publish(json.loads(json.dumps(reports)))


def assert_split(shards, table):
    for number, shard in enumerate(shards):
        expected = table.retrieve(num_shards=len(shards), shard_id=number)
        assert contents(shard.retrieve()) == contents(expected)
    assert sum(shard.stats()["admitted"] for shard in shards) == table.stats()["admitted"]


@pytest.mark.parametrize("count", [1, 2, 3, 6, 16])
def test_three_shards_load_as_any_number(count, tiny_buffers):
    table = new_table(optimizer=optim.Adam(0.1), **POLICIES)
    fastemb.save(table, "saved", metadata={"a": 1})
    reshard("saved", "saved", 3)
    assert len(os.listdir("saved")) == 4
    assert_split([load_shard("saved", n, count) for n in range(count)], table)
    reshard("saved", "again", count)
    assert (describe("again").num_shards, fastemb.read_metadata("again")) == (count, {"a": 1})
    assert state(fastemb.load("again")) == state(fastemb.load("again", mmap=True)) == state(table)


def test_every_link_of_a_chain_may_have_its_own_number_of_shards():
    table, rng = new_table(), np.random.default_rng(0)
    fastemb.save(table, "0")
    followers = [load_shard("0", n, 4) for n in range(4)]
    for number, count in enumerate([3, 2, 6, 1], 1):
        shards = [load_shard(str(number - 1), n, count) for n in range(count)]
        keys, gone, grads = rng.choice(KEYS, 30), rng.choice(KEYS, 20), rng.normal(size=(30, DIM))
        for target, own in [(table, slice(None))] + [
            (shard, fastemb.shard_of(keys, count) == n) for n, shard in enumerate(shards)
        ]:
            target.apply_gradients(keys[own], grads[own])
            target.remove(gone)
        save_shards(shards, str(number), base=str(number - 1))
        for n, follower in enumerate(followers):
            apply_shard_delta(follower, str(number), n, 4, check_only=True)
            assert follower.step == table.step - 1
            apply_shard_delta(follower, str(number), n, 4)
        assert_split(followers, table)
        assert state(fastemb.load(str(number))) == state(table)
        assert state(fastemb.load(str(number), mmap=True)) == state(table)


def test_a_flattened_link_still_serves_as_the_base_of_later_ones():
    table = new_table()
    fastemb.save(table, "0")
    fastemb.save(train(table), "1", base="0")
    fastemb.save(train(table), "2", base="1")
    reshard("1", "1", 2)
    shutil.rmtree("0")
    assert state(fastemb.load("2")) == state(table)


def test_shards_that_disagree_publish_nothing():
    with pytest.raises(CheckpointError, match="shards 0 and 1 differ"):
        save_shards([new_table(0), new_table(1)], "saved")
    assert not os.listdir()


def test_shards_refuse_a_checkpoint_that_was_replaced_since_it_was_described():
    fastemb.save(table := new_table(), "saved")
    described = describe("saved")
    assert fastemb.Table(**described.tables["table"]).optimizer == table.optimizer
    fastemb.save(table, "saved")
    with pytest.raises(CheckpointError, match="was replaced"):
        load_shard("saved", 0, 2, expected_id=described.id)
