"""``fastemb predict``: one click probability a row."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastemb.cli import _flags
from fastemb.cli._batches import SCORING_ROWS, Batcher, read_ahead
from fastemb.cli._model import Model
from fastemb.cli._progress import note, progress
from fastemb.cli._reading.log import FileLog

_TELLING_ROWS = 20  # fewer may all be new by chance
_CHECKED_ROWS = 1000


def add_command(commands: Any) -> None:
    summary = "print a click probability for each row of a log"
    parser = commands.add_parser("predict", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("model", metavar="DIR", help="a folder written by fastemb train --save")
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="the training columns; the label may be absent"
    )
    _flags.add_format_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    model = Model.load(args.model)
    log = FileLog(args.files, _flags.read_format(args), model.schema, labelled=False)
    for message in log.notes:
        note(message)
    for message in _doubts(model, log):
        note(message)
    with (
        progress("predicting", None, show=not sys.stdout.isatty()) as advance,
        read_ahead(Batcher(log.blocks()).take(SCORING_ROWS, merge=False)) as groups,
    ):
        for batches in groups:
            for batch in batches:
                chances = np.exp(-np.logaddexp(0, -model.score(batch).astype(float)))
                sys.stdout.write("%.7g\n" * len(chances) % tuple(chances.tolist()))
                advance(len(chances))


def _doubts(model: Model, log: FileLog) -> Iterator[str]:
    """Unknown keys count as zero, so a misread file would still get likely-looking scores."""
    for source, block in log.first_blocks():
        known = model.table.contains(block.keys[:_CHECKED_ROWS])
        if not source.names and not known[0].any() and known[1:].any():
            yield (
                f"{source.path}: the model knows no value in the first row; "
                "if it is a header, pass --header"
            )
        strange = [model.schema.features[f] for f in np.flatnonzero(~known.any(axis=0))]
        if strange and len(known) >= _TELLING_ROWS:
            columns = ", ".join(map(model.schema.describe, strange[:10]))
            more = f" and {len(strange) - 10} more" if len(strange) > 10 else ""
            yield (
                f"{source.path}: in the first {len(known):,} rows, the model knows no value of "
                f"{columns}{more}; check that they are written as in training"
            )
