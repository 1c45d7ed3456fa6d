"""Python packs a `Feature` by position, and kernels read it by name."""

import numpy as np

from fastemb import Collection, Table, optim
from fastemb._records.batch import Batch, Feature, Gradients


def test_each_packed_word_lands_in_its_field():
    keys, occurrences, values = np.arange(7), np.ones(7, np.int64), np.ones((2, 3), np.float32)
    batch = Batch.of_bags(keys, np.array([0, 2, 7]), np.ones(7, np.float32), "mean")
    feature = Feature.from_buffer_copy(Gradients("", batch, values, 3, occurrences).packed(11, 5))
    arrays = ("keys", "offsets", "weights", "divisors", "scales")
    expected = {name: id(getattr(batch, name)) for name in arrays}
    expected |= {"values": id(values), "occurrences": id(occurrences), "flags": 0}
    expected |= {"table": 11, "count": 7, "pitch": 3, "siblings": 5, "bags": 2}
    assert {name: getattr(feature, name) for name in Feature.native_fields} == expected


def test_more_features_than_one_phase_reads():
    tables = {name: Table(2, optimizer=optim.SGD(1), seed=0) for name in ("joined", "plain")}
    features = dict.fromkeys(map(str, range(600)), "joined")
    model, keys = Collection({"joined": tables["joined"]}, features=features), np.arange(1800) % 700
    batch = dict(zip(features, np.split(keys, 600), strict=True))
    for _ in range(3):  # the later steps take their rows from the lookup
        rows = model.lookup(batch)
        expected = tables["plain"].lookup(keys)
        assert (np.concatenate(list(rows.values())) == expected).all()
        model.apply_gradients(batch, rows)
        tables["plain"].apply_gradients(keys, expected)
