"""RecSDK's saver, and the eviction that comes with saving."""

from types import SimpleNamespace

import pytest

from fastemb import CheckpointError
from fastemb.compat import _pieces, mxrec
from fastemb.compat.mxrec import _clock
from tests.compat.test_mxrec import train, zeros
from tests.optim.helpers import snapshot

pytestmark = pytest.mark.usefixtures("toml_path")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1_800_000_000.25)
    monkeypatch.setattr(_clock, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


@pytest.mark.parametrize("pieces", [1, 4])
def test_resuming_equals_never_having_stopped(toml_path, tmp_path, monkeypatch, pieces):
    def create():
        return mxrec.get_embedding_table("a", 3, 99), zeros("b", min_used_times=2)

    unbroken = create()
    train(*((table, [1, 1, 2, -1]) for table in unbroken))
    mxrec.EmbeddingTableSaver(unbroken).save(tmp_path / "new" / "model", 2**32 - 1)
    mxrec.init(toml_path)
    resumed = create()
    train(*((table, [1, 8, 8, 9]) for table in resumed))  # a load must leave none of this
    monkeypatch.setattr(_pieces, "_PIECE_BYTES", unbroken[1].table.nbytes // pieces + 1)
    mxrec.EmbeddingTableSaver(resumed).load(str(tmp_path / "new" / "model"), 2**32 - 1)
    for ours, theirs in zip(resumed, unbroken, strict=True):
        for table in ours, theirs:
            train((table, [1, 2, 9]))
        assert snapshot(ours.table) == snapshot(theirs.table)
    assert resumed[1].table.keys().tolist() == [1, 2]


def test_each_step_has_its_own_checkpoint_and_loads_under_other_settings(toml_path, tmp_path):
    table = zeros(min_used_times=2, max_cold_secs=1000)
    for step in 0, 1:
        train((table, [step, step, 50 + step]))
        mxrec.EmbeddingTableSaver([table, zeros("other")]).save(tmp_path, step)
    mxrec.init(toml_path)
    plain = zeros()
    mxrec.EmbeddingTableSaver([plain]).load(tmp_path, 0)
    train((plain, [7]))
    assert plain.table.keys().tolist() == [0, 7]


def test_saving_evicts_keys_by_whole_seconds_since_their_last_lookup(tmp_path, clock):
    table = zeros(size=4, max_cold_secs=10)
    saver = mxrec.EmbeddingTableSaver([table])
    train((table, [1, 2, 3]))
    table.table.assign([4], [[1]])  # never looked up, so it ages from the first save
    clock.now += 5
    mxrec.embedding_lookup(table, [2])
    mxrec.embedding_lookup(table, [3], training=False)
    for wait, stored in (5.9, [1, 2, 3, 4]), (0.2, [2, 3, 4]), (5, [4]), (6, []):
        clock.now += wait
        saver.save(tmp_path, 0)
        assert table.table.keys().tolist() == stored
    assert mxrec.embedding_lookup(table, [1]).item() == 0


def test_lookup_times_survive_a_restart(toml_path, tmp_path, clock):
    table = zeros(max_cold_secs=10)
    for key in 1, 2:
        train((table, [key]))
        clock.now += 4
    mxrec.EmbeddingTableSaver([table]).save(tmp_path, 0)
    mxrec.init(toml_path)
    table = zeros(max_cold_secs=10)
    saver = mxrec.EmbeddingTableSaver([table])
    saver.load(tmp_path, 0)
    clock.now += 4
    saver.save(tmp_path, 1)
    assert table.table.keys().tolist() == [2]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(("c", 1, 9), "no table 'c'"), (("b", 2, 9), "dimension 1"), (("b", 1, 1), "has 2 rows")],
)
def test_a_checkpoint_that_does_not_fit_changes_no_table(toml_path, tmp_path, arguments, named):
    train((zeros("a"), [1]), (zeros("b"), [1, 2]))
    mxrec.EmbeddingTableSaver(mxrec.get_existing_tables()).save(tmp_path, 0)
    mxrec.init(toml_path)
    tables = [zeros("a"), mxrec.get_embedding_table(*arguments)]
    with pytest.raises(CheckpointError, match=named):
        mxrec.EmbeddingTableSaver(tables).load(tmp_path, 0)
    assert [len(table) for table in tables] == [0, 0]


def test_bad_arguments_are_refused(tmp_path):
    table = zeros()
    for tables in [], [table, table], table, [table, "t"]:
        with pytest.raises((TypeError, ValueError), match="emb_tables"):
            mxrec.EmbeddingTableSaver(tables)
    saver = mxrec.EmbeddingTableSaver([table])
    for call in saver.save, saver.load:
        for step in -1, 2**32, 1.0:
            with pytest.raises((TypeError, ValueError), match="global_step"):
                call(tmp_path, step)
        with pytest.raises(TypeError, match="save_path"):
            call(None, 0)
    with pytest.raises(CheckpointError, match="sparse-5"):
        saver.load(tmp_path, 5)
