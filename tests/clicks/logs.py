"""A small click log, and ways to rewrite it."""

import csv
import io
import random
from itertools import pairwise
from pathlib import Path

from fastemb._clicks.reading.columns import Choice
from fastemb._clicks.reading.layout import Format
from fastemb._clicks.reading.log import FileLog

DATA = Path(__file__).parents[3] / "shared" / "data"
HEADER = ["click", "user_id", "price", "site", "note"]
FLAGS = ["--label", "0", "--numeric", "2"]


def _make_rows():
    rng = random.Random(0)
    rows = []
    for _ in range(300):
        site = rng.choice(["news", "café", "a, b", 'say "hi"', "x;y", "日本"])
        price = rng.choice(["", "-1", "0", "0.5", "2", "3", "12.5", "1382", "250000"])
        click = rng.random() < (0.8 if site == "news" else 0.2)
        user = 2**63 + rng.randrange(20)
        rows.append([str(int(click)), str(user), price, site, rng.choice(["", "7", "two\nlines"])])
    return rows


ROWS = _make_rows()


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def changed(column, change, rows=ROWS):
    return [[*row[:column], change(row[column]), *row[column + 1 :]] for row in rows]


def site_rows(count=3000, seed=0):
    """Return (click, user, site) rows in which the site decides the click, for an AUC near 0.85."""
    rng = random.Random(seed)
    sites = [rng.randrange(10) for _ in range(count)]
    return [(int(rng.random() < site / 9), rng.randrange(50), site) for site in sites]


def read_examples(*paths, stated=None, **columns):
    """Return each row's label, weight, keys and values."""
    log = FileLog(paths, stated or Format(), Choice(**columns), labelled=True)
    rows = [
        (label, weight, block.keys[start:end].tolist(), block.values[start:end].tolist())
        for block in log.blocks()
        for label, weight, (start, end) in zip(
            block.labels.tolist(), block.weights.tolist(), pairwise(block.starts), strict=True
        )
    ]
    assert log.count_rows() == len(rows)
    return rows
