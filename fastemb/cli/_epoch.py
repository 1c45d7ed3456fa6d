"""One pass over a log: train on its first rows, then score the rest."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

from fastemb.cli._batches import SCORING_ROWS, Batch, Batcher, read_ahead
from fastemb.cli._curve import Curve
from fastemb.cli._errors import CommandError
from fastemb.cli._metrics import HeldOut
from fastemb.cli._model import Model
from fastemb.cli._reading.log import Log


def count_training_rows(log: Log, rows: int, holdout: float) -> int:
    # As a decimal fraction, because in floats 10 * (1 - 0.9) is just under 1.
    training = math.floor(rows * (1 - Fraction(str(holdout))))
    if not training:
        raise CommandError(f"--holdout {holdout} leaves none of the {rows} row(s) of {log.name}")
    return training


def run_epoch(
    model: Model, log: Log, rows: int, training: int, curve: Curve, advance: Callable[[int], None]
) -> HeldOut | None:
    """Train on ``training`` of the ``rows`` rows. Return the scores of the others, if any."""
    held_out, done = HeldOut(rows - training), 0
    with read_ahead(_read(model, log, training)) as groups:
        for batches in groups:
            start = done
            for batch in batches:
                done += len(batch.labels)
                if done <= training:
                    curve.add_batch(len(batch.labels), model.train(batch))
                elif done <= rows:
                    held_out.add(model.score(batch), batch.labels)
            advance(done - start)
    if done != rows:
        raise CommandError(f"{log.name} changed while it was read: {rows:,} rows became {done:,}")
    model.epochs += 1
    if training == rows:
        return None
    if not held_out.clicks or not held_out.others:
        raise CommandError(
            f"the {rows - training:,} held-out row(s) of {log.name} are all of one class "
            f"({'clicks' if held_out.clicks else 'no clicks'}), so AUC is undefined; "
            "shuffle the rows, raise --holdout, or pass --holdout 0"
        )
    curve.add_held_out(held_out.log_loss())
    return held_out


def _read(model: Model, log: Log, training: int) -> Iterator[list[Batch]]:
    batcher = Batcher(log.blocks())
    # MinCount counts occurrences, so it must see each of them.
    merge = model.settings.min_count == 1
    yield from batcher.take(model.settings.batch_size, rows=training, merge=merge)
    yield from batcher.take(SCORING_ROWS, merge=False)
