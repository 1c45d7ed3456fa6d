"""Says when a trained model is of little use, with the likely cause and the flag to try."""

from collections.abc import Iterator, Sequence

from fastemb._clicks.model.epochs import Epoch, Scores
from fastemb._clicks.model.metrics import Metrics
from fastemb._clicks.model.model import Model
from fastemb._clicks.model.settings import Settings
from fastemb._clicks.reading.doubts import list_columns
from fastemb._clicks.reading.log import FileLog

_MARGIN = 0.001  # a smaller relative difference of losses is none
_CHANCE_AUC = 0.51
_FEW_STEPS = 50
_TELLING_ROWS = 100
_TELLING_VALUES = 20  # fewer may all be new by chance
_CHECKED_ROWS = 1000
_OUTLIER = "one label, {:g}, dwarfs all the others; if its row holds totals, remove it"


def loss_name(squared: bool) -> str:
    return "RMSE" if squared else "log loss"


def is_useless(scores: Scores) -> bool:
    ranks_by_chance = scores.auc is not None and scores.auc < _CHANCE_AUC
    return ranks_by_chance or scores.loss >= scores.constant_loss * (1 - _MARGIN)


def describe_useless(scores: Scores, squared: bool) -> str:
    figures = f"{loss_name(squared)} {scores.loss:.5f} against {scores.constant_loss:.5f}"
    auc = "" if scores.auc is None else f", AUC {scores.auc:.3f}"
    return f"the model is no better than a constant ({figures}{auc})"


def diagnose(
    kept: Epoch, history: Sequence[Epoch], settings: Settings, *, doubtful: bool
) -> Iterator[str]:
    """Yield notes about the epoch that was `kept`, out of all those in `history`.

    `doubtful` says that a note has cast doubt on some columns.
    """
    training = next(epoch.training for epoch in history if epoch.training)
    if training.has_one_label:
        seen = "one label" if training.squared else "one class"
        yield (
            f"training saw {seen} only ({training.mean_label:g}); check --label, and if the file "
            "is sorted by it, pass --holdout 0 --shuffle"
        )
        return
    scores = kept.watched or Scores.of(kept.training or training, None)
    causes = list(_sure_causes(kept, history, training, settings))
    if not is_useless(scores):
        yield from causes
        return
    cause = "; ".join(causes) or _likely_cause(kept, training, settings, doubtful)
    yield f"{describe_useless(scores, training.squared)}: {cause}"


def _sure_causes(
    kept: Epoch, history: Sequence[Epoch], training: Metrics, settings: Settings
) -> Iterator[str]:
    """Yield the faults that are worth a note even if the model beats a constant."""
    if training.looks_sorted and training.rows >= _TELLING_ROWS and not settings.shuffle:
        yield "the rows seem to be sorted by their label; pass --shuffle"
    if outlier := training.outlier or (kept.watched and kept.watched.outlier):
        yield _OUTLIER.format(outlier)
    best = min(history, key=Epoch.watched_loss)
    if (loss := best.watched_loss()) < kept.watched_loss() * (1 - _MARGIN):
        yield (
            f"epoch {best.number} was better ({loss_name(training.squared)} {loss:.5f}), so the "
            "model overfits; pass --early-stop 1 to keep the best epoch, or add --l2"
        )


def _likely_cause(kept: Epoch, first: Metrics, settings: Settings, doubtful: bool) -> str:
    last, steps = kept.training or first, kept.number * -(-first.rows // settings.batch_size)
    fit = last.loss / last.constant_loss(None)
    if doubtful:
        return "see the note on its columns"
    if not kept.keys:
        return "it stored no key; lower --min-count, or check the features"
    if fit > (1.05 if steps >= _FEW_STEPS else 2.5):
        return (
            "it fits even its training rows badly; try another --learning-rate, most likely lower"
        )
    if kept.watched and fit < 0.95 and kept.number > 1:
        return "it overfits; pass --early-stop 1, fewer --epochs, or --l2"
    if kept.watched and fit < 0.95:
        return (
            "the rows scored differ from those trained on; if the files are sorted, mix their rows"
        )
    if steps < _FEW_STEPS:
        return f"it took only {steps} step(s); lower --batch-size, or raise --epochs"
    if settings.l1 or settings.l2:
        return "its penalty may be too strong; lower --l1 or --l2"
    return "the features may say nothing of the label; check --label, or raise --learning-rate"


def about_scores(scores: Scores, squared: bool, name: str) -> Iterator[str]:
    """Yield notes about a saved model's results on the log called `name`."""
    if scores.auc is None and not squared:
        yield f"the rows of {name} are all of one class, so AUC is undefined"
    elif scores.outlier:
        yield _OUTLIER.format(scores.outlier)
    elif is_useless(scores):
        advice = "check that these rows are like those it was trained on, or train with --valid"
        yield f"{describe_useless(scores, squared)}: {advice}"


def unknown_values(model: Model, log: FileLog) -> Iterator[str]:
    """Unknown keys count as zero, so a misread file would still get likely-looking scores."""
    for encoder in log.encoders:
        source, cells = encoder.source, next(encoder.source.blocks())[:_CHECKED_ROWS]
        strange, in_first_row, in_other_rows = [], False, False
        by_feature = zip(model.schema.features, encoder.keys_by_feature(cells), strict=True)
        for column, found in by_feature:
            known = model.table.contains(found.keys)
            in_first_row |= bool(known[: found.starts[1]].any())
            in_other_rows |= bool(known[found.starts[1] :].any())
            if len(known) >= _TELLING_VALUES and not known.any():
                strange.append(column)
        if not source.names and in_other_rows and not in_first_row:
            yield (
                f"{source.path}: the model knows no value in the first row; "
                "if it is a header, pass --header"
            )
        if strange:
            yield (
                f"{source.path}: in the first {len(cells):,} rows, the model knows no value of "
                f"{list_columns(model.schema, strange)}; check that they are written as in training"
            )
