"""Passes over logs: train on the first rows, score the rest, and keep the epoch that counts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fastemb._checkpoint import Progress
from fastemb._clicks import interrupt
from fastemb._clicks.ahead import read_ahead
from fastemb._clicks.errors import CommandError
from fastemb._clicks.examples import Examples, split_at
from fastemb._clicks.model.curve import Curve
from fastemb._clicks.model.metrics import Metrics
from fastemb._clicks.model.model import Model
from fastemb._clicks.model.shuffling import shuffled
from fastemb._clicks.reading.log import Log


@dataclass(frozen=True)
class Scores:
    """A model's results on some rows."""

    rows: int
    loss: float  # log loss or RMSE
    constant_loss: float
    auc: float | None
    outlier: float | None

    @classmethod
    def of(cls, metrics: Metrics, constant: float | None) -> "Scores":
        losses = metrics.loss, metrics.constant_loss(constant)
        return cls(metrics.rows, *losses, metrics.auc, metrics.outlier)


@dataclass(frozen=True)
class Epoch:
    """A model as it was after an epoch."""

    number: int
    keys: int
    nbytes: int
    training: Metrics | None  # of each row before its step; None for a model just loaded
    held_out: Scores | None
    valid: Scores | None

    @property
    def watched(self) -> Scores | None:
        return self.valid or self.held_out

    def watched_loss(self) -> float:
        return self.watched.loss if self.watched else math.inf


class Trainer:
    def __init__(self, model: Model, log: Log, valid: Log | None) -> None:
        self.model, self.log, self._valid = model, log, valid
        self.curve = Curve(squared=model.schema.real_label)
        self._rows = log.count_rows()
        self._training_rows = None
        if self._rows is not None:
            # As a decimal fraction, because in floats 10 * (1 - 0.9) is just under 1.
            holdout = model.settings.holdout
            self._training_rows = math.floor(self._rows * (1 - Fraction(str(holdout))))
            if not self._training_rows:
                rows = f"{self._rows} row(s) of {log.name}"
                raise CommandError(f"--holdout {holdout} leaves none of the {rows}")

    @property
    def scores_unseen_rows(self) -> bool:
        return self._valid is not None or self._rows != self._training_rows

    def run_epoch(self, title: str, *, trains: bool = True) -> Epoch:
        model, log = self.model, self.log
        training = Metrics(squared=model.schema.real_label, ranked=False)
        held_out, done = Metrics(squared=model.schema.real_label), 0
        with Progress(title, self._rows) as bar, read_ahead(self._read()) as groups:
            for is_held_out, group in groups:
                if is_held_out:
                    held_out.add(model.score(group), group.labels, group.weights)
                elif trains:
                    losses = training.add(model.train(group), group.labels, group.weights)
                    self.curve.add_rows(losses, group.weights)
                done += len(group)
                interrupt.check()
                bar.advance(len(group))
        if self._rows not in (None, done):
            rows = f"{self._rows:,} rows became {done:,}"
            raise CommandError(f"{log.name} changed while it was read: {rows}")
        if trains:
            _refuse_weightless(training, f"training row of {log.name}")
            model.epochs, model.mean_label = model.epochs + 1, training.mean_label
        epoch = Epoch(
            number=model.epochs,
            keys=model.keys,
            nbytes=model.table.nbytes,
            training=training if trains else None,
            held_out=self._held_out_scores(held_out, training),
            valid=evaluate(model, self._valid) if self._valid else None,
        )
        if epoch.watched:
            self.curve.add_unseen(epoch.watched.loss)
        return epoch

    def _read(self) -> Iterator[tuple[bool, Examples]]:
        """Yield groups of rows, and whether they are held out."""
        model, training = self.model, self.log.blocks()
        held_out: Iterator[Examples] = iter(())
        if self._training_rows is not None:
            training, held_out = split_at(training, self._training_rows)
        if model.settings.shuffle:  # seeded by the epoch, so that resuming changes nothing
            training = shuffled(
                training, np.random.default_rng([model.settings.seed, model.epochs])
            )
        yield from ((False, group) for group in model.training_groups(training))
        yield from ((True, group) for group in held_out)

    def _held_out_scores(self, held_out: Metrics, training: Metrics) -> Scores | None:
        if not held_out.rows:
            return None
        _refuse_weightless(held_out, f"held-out row of {self.log.name}")
        if held_out.has_one_label and not held_out.squared:
            advice = "raise --holdout, or pass --holdout 0 or --valid FILE"
            if training.rows and training.has_one_label:
                advice = "training saw one class too, so check --label, or shuffle the file"
            raise CommandError(
                f"the {held_out.rows:,} held-out row(s) of {self.log.name} are all of one class "
                f"({'clicks' if held_out.mean_label else 'no clicks'}), so AUC is undefined; "
                + advice
            )
        return Scores.of(held_out, self.model.mean_label)


def evaluate(model: Model, log: Log) -> Scores:
    metrics = Metrics(squared=model.schema.real_label)
    with Progress("scoring", None) as bar, read_ahead(log.blocks()) as blocks:
        for block in blocks:
            metrics.add(model.score(block), block.labels, block.weights)
            interrupt.check()
            bar.advance(len(block))
    _refuse_weightless(metrics, f"row of {log.name}")
    return Scores.of(metrics, model.mean_label)


def _refuse_weightless(metrics: Metrics, row: str) -> None:
    if not metrics.weight:
        raise CommandError(f"every {row} has weight 0")
