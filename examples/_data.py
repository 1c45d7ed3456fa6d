"""What the examples share: readers for Criteo and MovieLens, batching and scores."""

import argparse
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastemb

COUNT_COLUMNS = 13


class Clicks(NamedTuple):
    labels: np.ndarray  # (rows,) float32
    counts: np.ndarray  # (rows, 13) float32, on a log scale
    keys: np.ndarray  # (rows, 39) int64: the bucketed counts, then the 26 categories


def data_file(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", type=Path, help="the data file, gzipped or not")
    path = parser.parse_args().file
    if not path.is_file():
        parser.error(f"there is no file {path}")
    return path


def read_lines(path: Path) -> list[str]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return file.read().splitlines()


def read_criteo(path: Path) -> tuple[Clicks, Clicks]:
    """Return the first four fifths of a Criteo log to train on, and the rest to hold out."""
    labels, counts, texts = [], [], []
    for line in read_lines(path):
        label, *cells = line.split("\t")
        labels.append(int(label))
        counts.append([max(int(cell or 0), 0) for cell in cells[:COUNT_COLUMNS]])
        cells[:COUNT_COLUMNS] = map(bucket, cells[:COUNT_COLUMNS])
        texts += [f"{column}={cell}" for column, cell in enumerate(cells)]
    keys = fastemb.hash_keys(texts).reshape(len(labels), -1)
    columns = np.float32(labels), np.log1p(np.float32(counts)), keys
    cut = len(labels) * 4 // 5
    return Clicks(*(c[:cut] for c in columns)), Clicks(*(c[cut:] for c in columns))


def bucket(count: str) -> str:
    return count if int(count or 0) <= 2 else f"b{int(np.log(int(count)) ** 2)}"


def read_movielens(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the users, movies and ratings of a MovieLens ratings.csv, in time order."""
    fields = [("user", "i8"), ("movie", "i8"), ("rating", "f4"), ("time", "i8")]
    log = np.loadtxt(read_lines(path), fields, delimiter=",", skiprows=1)
    log = log[np.argsort(log["time"], kind="stable")]
    return log["user"], log["movie"], log["rating"]


def batches(*columns: np.ndarray, size: int = 256) -> Iterator[list[np.ndarray]]:
    for start in range(0, len(columns[0]), size):
        yield [column[start : start + size] for column in columns]


def log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(np.logaddexp(0, logits) - labels * logits))


def print_scores(logits: np.ndarray, labels: np.ndarray) -> None:
    clicked, others = logits[labels == 1], np.sort(logits[labels == 0])
    beaten = (others.searchsorted(clicked, "left") + others.searchsorted(clicked, "right")) / 2
    print(f"held-out AUC {beaten.mean() / len(others):.5f}")
    print(f"held-out log loss {log_loss(logits, labels):.5f}")
