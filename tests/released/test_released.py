"""What the released version computed and pickled, to the bit. `record.py` made the fixtures."""

import json
import pickle
from pathlib import Path

import pytest

from tests.released.objects import PICKLED
from tests.released.runs import RUNS, digests_of

FOLDER = Path(__file__).parent
DIGESTS = json.loads((FOLDER / "digests.json").read_text())


def check(stages, expected):
    """The stages are in order, so the first that differs is the one to look at."""
    assert list(digests_of(stages).items()) == list(expected.items())


@pytest.mark.parametrize("name", DIGESTS["runs"] | RUNS)
def test_a_run_gives_the_released_bits(name):
    check(RUNS[name](), DIGESTS["runs"][name])


@pytest.mark.parametrize("name", DIGESTS["pickles"] | PICKLED)
def test_a_released_pickle_loads_whole(name):
    loaded = pickle.loads((FOLDER / "pickles" / f"{name}.pickle").read_bytes())
    check(PICKLED[name].probe(loaded), DIGESTS["pickles"][name])
