"""A linear model, or a factorization machine, on one table."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

import fastemb
from fastemb._checks import Float32s
from fastemb._clicks.errors import CommandError
from fastemb._clicks.examples import Examples, regroup
from fastemb._clicks.model import maths
from fastemb._clicks.model.repeats import merge_repeats
from fastemb._clicks.model.settings import Settings
from fastemb._clicks.reading.columns import Schema

# The bias is a row of the model's table, since a second table would double the calls in a step.
# Eviction takes the smaller of equally old keys, so the largest key, in every batch, stays.
BIAS_KEY = 2**63 - 1

_METADATA_KEY, _FORMAT = "fastemb_train", 2
_DIVERGED = "the model diverged; lower --learning-rate, or scale large values"
_TRAINING_KEYS, _SCORING_KEYS, _MOST_FLOATS = 1 << 19, 1 << 16, 1 << 23  # handled at a time


@dataclass
class Model:
    table: fastemb.Table
    schema: Schema
    settings: Settings
    epochs: int = 0
    offset: float = 0.0  # a fixed part of the bias, so that ratings need not climb from 0
    mean_label: float | None = None  # in training: the constant that the model should beat

    @classmethod
    def create(cls, schema: Schema, settings: Settings) -> "Model":
        table = settings.build_table()
        table.assign([BIAS_KEY], np.zeros((1, table.dim)))
        return cls(table, schema, settings)

    @classmethod
    def load(cls, path: str) -> "Model":
        saved = fastemb.read_metadata(path).get(_METADATA_KEY)
        if not isinstance(saved, dict):
            raise CommandError(f"{path} is a checkpoint, but not one saved by fastemb train")
        if saved.get("format") not in (1, _FORMAT):
            raise CommandError(f"{path} was saved by a newer fastemb train; upgrade fastemb")
        table = fastemb.load(path)
        try:
            schema, settings = Schema(**saved["schema"]), Settings(**saved["settings"])
            learned = int(saved["epochs"]), saved.get("offset", 0.0), saved.get("mean_label")
            return cls(table, schema, settings, *learned)
        except (KeyError, TypeError, AttributeError) as error:
            raise CommandError(f"{path} does not hold a whole model: {error!r}") from error

    def save(self, path: str) -> None:
        saved = {
            "format": _FORMAT,
            "schema": dataclasses.asdict(self.schema),
            "settings": dataclasses.asdict(self.settings),
            "epochs": self.epochs,
            "offset": self.offset,
            "mean_label": self.mean_label,
        }
        fastemb.save(self.table, path, metadata={_METADATA_KEY: saved})

    @property
    def keys(self) -> int:
        """The number of keys stored, the bias aside."""
        return len(self.table) - 1

    def change_settings(self, settings: Settings) -> None:
        self.settings = settings
        self.table.optimizer = settings.build_optimizer()

    def training_groups(self, blocks: Iterable[Examples]) -> Iterator[Examples]:
        """Cut rows into what `train` takes: whole batches, and many of them."""
        size = min(_TRAINING_KEYS, _MOST_FLOATS // self.table.dim)
        return regroup(blocks, size, self.settings.batch_size)

    def train(self, examples: Examples) -> Float32s:
        """Take a step for each batch, and return each row's score from before its step."""
        table, size = self.table, self.settings.batch_size
        if self.schema.real_label and not table.step and examples.weights.any():
            self.offset = float(np.average(examples.labels.astype(float), weights=examples.weights))
        if not self.settings.steps_only_update:
            batches = (examples[at : at + size] for at in range(0, len(examples), size))
            return np.concatenate([self._train_borrowed(batch) for batch in batches])
        # One loan serves all the batches. The table counts it as one step, so correct the count.
        step, scores = table.step - (-len(examples) // size), self._train_borrowed(examples)
        table.load(fastemb.Rows(keys=[], values=np.empty((0, table.dim)), step=step))
        return scores

    def _train_borrowed(self, examples: Examples) -> Float32s:
        settings, (keys, index) = self.settings, merge_repeats(BIAS_KEY, examples.keys)
        if settings.min_count > 1:  # it must see every occurrence
            keys = np.append(keys[:1], examples.keys)
        loss = maths.Loss(self.schema.real_label, np.float32(self.offset), np.float32(settings.l2))
        try:
            with self.table.borrow(keys) as block:
                return _finite(maths.train(block, index, examples, settings.batch_size, loss))
        except ValueError as error:  # the table refuses rows and slots that are not finite
            raise CommandError(_DIVERGED) from error

    def score(self, examples: Examples) -> Float32s:
        """Return each row's logit or rating. A key that training never stored counts as zero."""
        bias = self.table.lookup([BIAS_KEY])[0, 0] + np.float32(self.offset)
        groups = regroup([examples], min(_SCORING_KEYS, _MOST_FLOATS // self.table.dim))
        parts = [maths.score(self.table.lookup(g.keys, missing="zeros"), g, bias) for g in groups]
        return _finite(np.concatenate(parts))


def _finite(scores: Float32s) -> Float32s:
    if not np.isfinite(scores).all():
        raise CommandError(_DIVERGED)
    return scores
