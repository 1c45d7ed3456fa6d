"""Logistic regression, or a factorization machine, on one table."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastemb
from fastemb import init, optim, policies
from fastemb.cli._batches import BIAS_KEY, Batch
from fastemb.cli._errors import CommandError
from fastemb.cli._maths import build_pass
from fastemb.cli._reading.columns import Schema

# Name: class, default learning rate, other arguments. The loss is summed over a batch, so rules
# that do not scale their steps need small rates.
OPTIMIZERS: dict[str, tuple[str, float, dict[str, Any]]] = {
    "adagrad": ("Adagrad", 0.05, {"initial_accumulator": 1.0}),
    "rowwise-adagrad": ("RowwiseAdagrad", 0.05, {"initial_accumulator": 1.0}),
    "proximal-adagrad": ("ProximalAdagrad", 0.05, {"initial_accumulator": 1.0}),
    "adagrad-momentum": ("AdagradMomentum", 0.02, {}),
    "ftrl": ("FTRL", 0.05, {"initial_accumulator": 1.0}),
    "sgd": ("SGD", 0.002, {}),
    "momentum": ("Momentum", 0.0005, {}),
    "adam": ("Adam", 0.005, {}),
    "adamw": ("AdamW", 0.005, {}),
    "rmsprop": ("RMSProp", 0.005, {}),
    "adadelta": ("Adadelta", 1.0, {"epsilon": 1e-6}),
    "proximal-yogi": ("ProximalYogi", 0.001, {}),
}
_METADATA_KEY, _FORMAT = "fastemb_train", 1
_NO_GRADS = np.empty((0, 1), np.float32)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that are saved with a model."""

    factors: int = 8
    optimizer: str = "adagrad"
    learning_rate: float | None = None
    batch_size: int = 256
    holdout: float = 0.2
    seed: int = 0
    min_count: int = 1
    max_rows: int | None = None
    dtype: str = "float32"


class Model:
    def __init__(
        self, table: fastemb.Table, schema: Schema, settings: Settings, epochs: int = 0
    ) -> None:
        self.table, self.schema, self.settings, self.epochs = table, schema, settings, epochs
        self._run_pass = build_pass(table.dim)

    @classmethod
    def create(cls, schema: Schema, settings: Settings) -> "Model":
        table = fastemb.Table(
            1 + settings.factors,
            optimizer=_build_optimizer(settings),
            initializer=init.Normal(0, 0.01) if settings.factors else init.Constant(0),
            seed=settings.seed,
            dtype=settings.dtype,
            admission=policies.MinCount(settings.min_count) if settings.min_count > 1 else None,
            eviction=policies.LRU(settings.max_rows + 1) if settings.max_rows else None,
        )
        table.assign([BIAS_KEY], np.zeros((1, table.dim)))
        return cls(table, schema, settings)

    @property
    def keys(self) -> int:
        """The number of keys stored, the bias aside."""
        return len(self.table) - 1

    @classmethod
    def load(cls, path: str) -> "Model":
        saved = fastemb.read_metadata(path).get(_METADATA_KEY)
        if not isinstance(saved, dict):
            raise CommandError(f"{path} is a checkpoint, but not one saved by fastemb train")
        if saved.get("format") != _FORMAT:
            raise CommandError(f"{path} was saved by a newer fastemb train; upgrade fastemb")
        table: Any = fastemb.load(path)
        try:
            schema, settings = Schema(**saved["schema"]), Settings(**saved["settings"])
            return cls(table, schema, settings, int(saved["epochs"]))
        except (KeyError, TypeError, AttributeError) as error:
            raise CommandError(f"{path} does not hold a whole model: {error!r}") from error

    def save(self, path: str) -> None:
        saved = {
            "format": _FORMAT,
            "schema": dataclasses.asdict(self.schema),
            "settings": dataclasses.asdict(self.settings),
            "epochs": self.epochs,
        }
        fastemb.save(self.table, path, metadata={_METADATA_KEY: saved})

    def change_settings(self, settings: Settings) -> None:
        self.settings = settings
        self.table.optimizer = _build_optimizer(settings)

    def train(self, batch: Batch) -> float:
        """Take one step, and return the batch's summed log loss before it."""
        rows = self.table.lookup(batch.keys)
        grads, logits = np.empty_like(rows), np.empty(len(batch.labels), np.float32)
        loss = self._run_pass(rows, batch.positions, batch.labels, logits, grads)
        if not math.isfinite(loss):
            raise self._diverged()
        self.table.apply_gradients(batch.keys, grads)
        return loss

    def score(self, batch: Batch) -> NDArray[np.float32]:
        """Return each row's logit. A key that training never stored counts as zero."""
        rows = self.table.lookup(batch.keys, missing="zeros")
        logits = np.empty(len(batch.labels), np.float32)
        self._run_pass(rows, batch.positions, batch.labels, logits, _NO_GRADS)
        if not np.isfinite(logits).all():
            raise self._diverged()
        return logits

    def _diverged(self) -> CommandError:
        step = self.table.step
        return CommandError(f"the model diverged by step {step:,}; lower --learning-rate")


def _build_optimizer(settings: Settings) -> optim.Optimizer:
    name, rate, arguments = OPTIMIZERS[settings.optimizer]
    optimizer: optim.Optimizer = getattr(optim, name)(settings.learning_rate or rate, **arguments)
    return optimizer
