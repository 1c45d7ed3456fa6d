"""A small click log, and ways to rewrite it."""

import csv
import io
import random
from pathlib import Path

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
