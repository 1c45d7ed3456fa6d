"""Each example runs as a user would run it, on real data. Those for Ray have tests of their own."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
CRITEO, MOVIELENS = "criteo_10k.tsv.gz", "movielens_small_ratings.csv.gz"


def run_example(name, file, needs="numpy"):
    if importlib.util.find_spec(needs) is None:
        pytest.skip(f"{needs} is not installed")
    if not (DATA / file).exists():
        pytest.skip(f"the data file {file} is absent")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py", DATA / file],
        env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(label, output):
    return [float(number) for number in re.findall(rf"{label} ([\d.e-]+)", output)]


def test_every_example_is_run_here():
    names = {path.stem for path in (ROOT / "examples").glob("[!_]*.py")}
    tested = set(re.findall(r'run_example\("(\w+)"', Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("ray_")} == tested


def test_matrix_factorization_learns_factors():
    # Biases alone give 0.873.
    (rmse,) = figures("RMSE", run_example("matrix_factorization", MOVIELENS))
    assert 0.85 < rmse <= 0.857


def test_dlrm_learns_clicks():
    output = run_example("dlrm", CRITEO, needs="torch")
    assert figures("rows", output)[0] > 30_000
    assert figures("AUC", output)[0] > 0.71
    assert figures("log loss", output)[0] < 0.5  # the click rate alone gives 0.536


def test_jax_factorization_machine_lands_in_the_range_of_torch():
    output = run_example("jax_factorization_machine", CRITEO, needs="jax")
    assert figures("AUC", output) == pytest.approx([0.7502], abs=0.01)
    assert figures("log loss", output) == pytest.approx([0.4656], abs=0.005)


def test_keras_logistic_regression_gives_the_figures_of_torch():
    output = run_example("keras_logistic_regression", CRITEO, needs="tensorflow")
    assert figures("AUC", output) == pytest.approx([0.75055], abs=1e-4)
    assert figures("log loss", output) == pytest.approx([0.46562], abs=1e-4)


def test_workers_follow_the_trainer_and_recommend_as_it_would():
    output = run_example("online_serving", MOVIELENS)
    precisions = figures("precision", output)
    assert precisions == sorted(precisions) and precisions[-1] > 0.15
    assert min(figures("shared with the trainer", output)) > 0.98
    assert figures("shared by the workers", output) == [1] * 5


def test_skip_gram_learns_which_words_go_together():
    text = importlib.util.find_spec("pydoc_data.topics").origin  # Python's manual: real English
    output = run_example("skip_gram", text)
    assert figures("words", output)[0] > 2000
    assert figures("AUC", output)[0] > 0.6


def test_bpr_ranks_as_well_as_implicit():
    assert figures("AUC", run_example("bpr", MOVIELENS)) == pytest.approx([0.69], abs=0.01)


def test_online_logistic_regression_matches_minibatches():
    output = run_example("online_logistic_regression", CRITEO)
    assert figures("AUC", output) == pytest.approx([0.74905], abs=1e-4)
    assert figures("log loss", output)[0] < 0.46562  # what batches of 256 give
