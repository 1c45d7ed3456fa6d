"""A model of little use gets a note that names the likely cause and the flag."""

import random

import pytest

from tests.clicks.logs import site_rows

ROWS = site_rows()
FINE = "--batch-size", 32


def with_column(make, name="extra"):
    rng = random.Random(0)
    return [["click", name], *([click, make(rng, site)] for click, _, site in ROWS)]


def test_a_good_model_gets_no_note(cli, write):
    assert cli.train(write(ROWS), *FINE)["auc"] > 0.8
    assert cli.err == ""


@pytest.mark.parametrize(
    ("make", "flag"),
    [
        (lambda rng, site: f"t{site}|t{rng.randrange(10, 999)}", "--multi"),
        (lambda rng, site: round(rng.gauss(site / 3 - 1.5, 0.1), 6), "--real"),
    ],
)
def test_a_column_read_as_the_wrong_kind(make, flag, cli, write):
    path = write(with_column(make))
    cli.train(path, *FINE)
    note = cli.err.splitlines()[0]
    assert "column 'extra'" in note and flag in note
    assert cli.train(path, *FINE, flag, "extra")["auc"] > 0.8
    assert cli.err == ""


def test_ids_are_noted_even_beside_a_good_column(cli, write):
    cli.train(write([[*row, f"id{at}", at % 1500] for at, row in enumerate(ROWS)]), *FINE)
    (note,) = cli.err.splitlines()
    assert "note: column 3: values hardly ever recur" in note and "--ignore" in note


def test_sparse_features_that_never_recur(cli, write):
    cli.train(write("".join(f"{row[0]} |f price={at / 7}\n" for at, row in enumerate(ROWS))))
    assert "hardly ever recur; write numbers as NAME:VALUE" in cli.err


def test_large_reals(cli, write):
    cli.train(write(with_column(lambda rng, site: rng.randrange(10**5))), "--real", 1)
    assert "column 'extra': --real suits numbers near 1" in cli.err


@pytest.mark.parametrize(
    ("rows", "flags", "advice"),
    [
        ([(at % 7 % 2, *row[1:]) for at, row in enumerate(ROWS)], "--batch-size 32", "--label"),
        (ROWS, "--learning-rate 1e-5 --factors 0", "only 10 step(s); lower --batch-size"),
        (ROWS, "--learning-rate 30 --batch-size 32", "--learning-rate"),
        (ROWS, "--min-count 9999", "lower --min-count"),
        (ROWS[:2400] + [(1 - c, u, s) for c, u, s in ROWS[2400:]], "--batch-size 8", "differ"),
        (ROWS, "--holdout 0 --optimizer ftrl --l1 9999 --batch-size 32", "lower --l1"),
    ],
)
def test_a_model_no_better_than_a_constant(rows, flags, advice, cli, write):
    cli.train(write(rows), *flags.split())
    (note,) = cli.err.splitlines()
    assert "no better than a constant" in note and advice in note


def test_one_class_in_training(cli, write):
    path = write([(0, *row[1:]) for row in ROWS[:2400]] + ROWS[2400:])
    cli.train(path)
    assert "training saw one class only (0); check --label" in cli.err
    assert "training saw one class too" in cli.error("train", write([(0, 1, 2)] * 9))


def test_overfitting_on_criteo_is_noted_and_can_be_avoided(cli, real):
    result = cli.train(*real("criteo"), "--epochs", 5)
    assert result["constant_loss"] == pytest.approx(0.53598, abs=1e-5)
    assert "no better than a constant" in cli.err and "pass --early-stop" in cli.err
    assert cli.train(*real("criteo"), "--epochs", 5, "--early-stop", 1)["log_loss"] < 0.47
    assert "note" not in cli.err


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_a_totals_row_among_ratings(holdout, cli, write):
    ratings = [["user", "rating"], *([user, 1 + user % 5] for _, user, _ in ROWS)]
    flags = "--loss", "squared", "--holdout", holdout
    cli.train(write(ratings), *flags)
    assert cli.err == ""
    cli.train(write([*ratings, ["Total", 9000]]), *flags)
    assert "one label, 9000, dwarfs all the others" in cli.err
