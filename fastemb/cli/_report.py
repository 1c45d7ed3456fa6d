"""How results are printed."""

import sys
from collections.abc import Sequence
from typing import Any

from fastemb._clicks.model.diagnosis import loss_name
from fastemb._clicks.model.epochs import Epoch, Scores
from fastemb._clicks.model.model import Model
from fastemb._clicks.reading import sparse
from fastemb._clicks.reading.log import Log


def note(*messages: str) -> None:
    for message in messages:
        print(f"fastemb: note: {message}", file=sys.stderr)


def print_lines(lines: dict[str, str]) -> None:
    print("\n".join(f"{name:<18} {text}" for name, text in lines.items()))


def as_json(scores: Scores | None, squared: bool) -> dict[str, Any]:
    loss = scores and scores.loss
    losses = {"log_loss": None, "rmse": loss} if squared else {"log_loss": loss}
    return {
        "auc": scores and scores.auc,
        **losses,
        "constant_loss": scores and scores.constant_loss,
    }


def as_lines(title: str, scores: Scores | None, squared: bool) -> dict[str, str]:
    if scores is None:
        return {}
    lines = {} if scores.auc is None else {f"{title}AUC": f"{scores.auc:.5f}"}
    loss = f"{scores.loss:.5f} (a constant gets {scores.constant_loss:.5f})"
    return lines | {title + loss_name(squared): loss}


def print_epoch(epoch: Epoch, squared: bool) -> None:
    lines = _unseen_lines(epoch, squared)
    if epoch.training:
        lines = {f"training {loss_name(squared)}": f"{epoch.training.loss:.5f}"} | lines
    figures = ", ".join(f"{name} {text.split()[0]}" for name, text in lines.items())
    print(f"epoch {epoch.number}: {figures}", file=sys.stderr)


def training_result(kept: Epoch, history: Sequence[Epoch], seconds: float) -> dict[str, Any]:
    """Return what ``train --json`` prints."""
    trained = [epoch.training for epoch in history if epoch.training]
    first, held_out = trained[0], kept.held_out.rows if kept.held_out else 0

    def scores(epoch: Epoch) -> dict[str, Any]:
        main = as_json(epoch.held_out or epoch.valid, first.squared)
        return main | ({"valid": as_json(epoch.valid, first.squared)} if epoch.valid else {})

    return scores(kept) | {
        "progressive_loss": first.loss,
        "rows": first.rows + held_out,
        "keys": kept.keys,
        "train_rows": first.rows,
        "holdout_rows": held_out,
        "epochs": kept.number,
        "history": [{"epoch": epoch.number, **scores(epoch)} for epoch in history],
        "nbytes": kept.nbytes,
        "seconds": round(seconds, 3),
        "rows_per_second": round((first.rows + held_out) * len(history) / seconds),
    }


def training_summary(
    result: dict[str, Any], kept: Epoch, history: Sequence[Epoch], model: Model, log: Log
) -> dict[str, str]:
    schema, squared = model.schema, model.schema.real_label
    columns = (
        f"label in {schema.describe(schema.label)}; {len(schema.features)} features, "
        f"{len(schema.numeric) + len(schema.real)} of them numeric"
    )
    epochs = f"{kept.number} epoch{'s' * (kept.number != 1)}"
    if kept is not history[-1]:
        epochs += f" (the best of {history[-1].number})"
    first = next(epoch.training for epoch in history if epoch.training)
    progressive = as_lines("progressive ", Scores.of(first, None), squared)
    return {
        "data": f"{log.name}: {result['train_rows']:,} rows trained on, "
        f"{result['holdout_rows']:,} held out",
        "columns": f"{title} text" if (title := sparse.TITLES.get(schema.format)) else columns,
        "model": f"{describe_model(model)}, {model.settings.optimizer}, {epochs}",
        **({} if kept.held_out else {"progressive loss": progressive.popitem()[1]}),
        **_unseen_lines(kept, squared),
        "keys stored": f"{kept.keys:,} ({kept.nbytes / 1e6:,.1f} MB)",
        "rows a second": f"{result['rows_per_second']:,}",
    }


def describe_model(model: Model) -> str:
    if factors := model.settings.factors:
        return f"factorization machine with {factors} factors"
    return "linear regression" if model.schema.real_label else "logistic regression"


def plot_title(model: Model, kept: Epoch) -> str:
    title, scores = describe_model(model).capitalize(), kept.watched
    if scores and scores.auc is not None:
        title += f": {'valid' if kept.valid else 'held-out'} AUC {scores.auc:.4f}"
    return title


def _unseen_lines(epoch: Epoch, squared: bool) -> dict[str, str]:
    return as_lines("held-out ", epoch.held_out, squared) | as_lines("valid ", epoch.valid, squared)
