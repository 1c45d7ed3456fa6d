import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

from fastemb.cli._metrics import HeldOut
from fastemb.cli._model import OPTIMIZERS, Settings, _build_optimizer
from fastemb.cli._reading import text
from tests.cli.logs import ROWS


@pytest.mark.parametrize(
    ("name", "epochs", "auc", "log_loss", "keys"),
    [
        ("criteo", 1, 0.75055, 0.46562, 37_794),
        ("criteo", 3, 0.74701, 0.46515, 37_794),
        ("avazu", 1, 0.70059, 0.41462, 9_480),
        ("avazu", 3, 0.71764, 0.40896, 9_480),
    ],
)
def test_logistic_regression_matches_pytorch(name, epochs, auc, log_loss, keys, cli, real):
    result = cli.train(*real(name), "--factors", 0, "--epochs", epochs)
    assert (result["auc"], result["log_loss"]) == pytest.approx((auc, log_loss), abs=1e-5)
    assert result["keys"] == keys


@pytest.mark.parametrize(
    ("name", "aucs", "losses"),
    [("criteo", (0.7437, 0.7535), (0.4633, 0.4689)), ("avazu", (0.7109, 0.7119), (0.4153, 0.4162))],
)
def test_factors_land_in_pytorchs_range_in_any_precision(name, aucs, losses, cli, real):
    result = cli.train(*real(name))
    assert aucs[0] - 0.005 < result["auc"] < aucs[1] + 0.005
    assert losses[0] - 0.005 < result["log_loss"] < losses[1] + 0.005
    for dtype in ("bfloat16", "float16"):
        half = cli.train(*real(name), "--dtype", dtype)
        assert 0 < abs(half["auc"] - result["auc"]) < 0.002
        assert half["nbytes"] < result["nbytes"]


@pytest.mark.parametrize(("size", "block"), [(1, 1 << 20), (50, 999), (1000, 999)])
def test_training_matches_a_plain_factorization_machine(size, block, cli, clean, monkeypatch):
    import fastemb

    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    result = cli.train(clean, "--batch-size", size, "--learning-rate", 0.3, "--seed", 4)

    first = fastemb.Table(9, initializer=fastemb.init.Normal(0, 0.01), seed=4)
    salts = fastemb.hash_keys(["0", "1", "2", "3"], seed=1)
    keys = fastemb.hash_keys([row[1:] for row in ROWS]) + salts
    labels = np.array([row[0] == "1" for row in ROWS])
    rows = {key: first.lookup([key])[0].astype(float) for key in keys[:240].flat} | {"bias": 0.0}
    squares = defaultdict(lambda: 1.0)

    def logit(row_keys):
        own = np.array([rows.get(key, np.zeros(9)) for key in row_keys])
        return rows["bias"] + own[:, 0].sum() + np.triu(own[:, 1:] @ own[:, 1:].T, 1).sum()

    for start in range(0, 240, size):
        grads = defaultdict(float)
        for at in range(start, min(start + size, 240)):
            error = 1 / (1 + np.exp(-logit(keys[at]))) - labels[at]
            grads["bias"] += error
            for key in keys[at]:
                others = sum(rows[other][1:] for other in keys[at] if other != key)
                grads[key] += error * np.append(1, others)
        for key, grad in grads.items():
            squares[key] += grad**2
            rows[key] = rows[key] - 0.3 * grad / np.sqrt(squares[key])
    logits = np.array([logit(row_keys) for row_keys in keys[240:]])
    loss = np.logaddexp(0, np.where(labels[240:], -logits, logits)).mean()
    assert result["log_loss"] == pytest.approx(loss, abs=1e-4)
    assert (result["keys"], result["rows"], result["train_rows"]) == (len(rows) - 1, 300, 240)


def test_auc_counts_ties_as_half():
    rng = np.random.default_rng(0)
    logits, labels = rng.integers(0, 5, 200).astype(np.float32), rng.random(200) < 0.3
    held_out = HeldOut(200)
    for part in (slice(0, 7), slice(7, 200)):
        held_out.add(logits[part], labels[part])
    pairs = np.sign(logits[labels, None] - logits[~labels])
    assert held_out.auc() == pytest.approx((pairs.mean() + 1) / 2)


def test_min_count_counts_occurrences_and_max_rows_bounds_the_keys(cli, clean):
    counts = Counter(cell for row in ROWS[:240] for cell in enumerate(row[1:]))
    frequent = sum(count >= 15 for count in counts.values())
    assert cli.train(clean, "--min-count", 15)["keys"] == frequent < len(counts)
    assert cli.train(clean, "--max-rows", 10)["keys"] == 10


def test_holdout_is_exact_and_may_be_zero(cli, clean):
    assert cli.train(clean, "--holdout", 0.9)["train_rows"] == 30
    result = cli.train(clean, "--holdout", 0)
    assert (result["auc"], result["log_loss"], result["train_rows"]) == (None, None, 300)


def test_the_seed_decides_the_result(cli, clean):
    assert cli.train(clean, "--seed", 1) == cli.train(clean, "--seed", 1) != cli.train(clean)


def test_every_optimizer_can_be_built_and_chosen(cli, clean):
    for name in OPTIMIZERS:
        optimizer = _build_optimizer(Settings(optimizer=name))
        assert type(optimizer).__name__.lower() == name.replace("-", "")
    assert "sgd, 1 epoch" in cli.output("train", clean, "--optimizer", "SGD")


def test_the_summary_and_notes(cli, write, clean):
    result = cli.train(clean)
    summary = cli.output("train", write("Report\n" + Path(clean).read_text()))
    for figure in (
        f"{result['auc']:.5f}",
        f"{result['log_loss']:.5f}",
        "column 'click'",
        "a second",
    ):
        assert figure in summary
    assert cli.err == "fastemb: note: log.csv: skipped 1 title line(s)\n"


def test_a_terminal_gets_a_progress_bar(cli, clean, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    cli.train(clean)
    assert "epoch 1/1" in cli.err


def test_plot(cli, clean):
    pytest.importorskip("matplotlib")
    result = cli.train(clean, "--epochs", 2, "--batch-size", 16, "--plot", "curve.SVG")
    assert f"held-out AUC {result['auc']:.4f}" in Path("curve.SVG").read_text()


def test_the_generated_log_needs_no_extra():
    script = """if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys(["pyarrow", "tqdm", "matplotlib", "pandas"]))
        sys.stderr.isatty = lambda: True
        sys.argv = ["fastemb", "train", "--json"]
        runpy.run_module("fastemb", run_name="__main__")
    """
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    assert "generated" in done.stderr
    assert json.loads(done.stdout)["auc"] > 0.7
