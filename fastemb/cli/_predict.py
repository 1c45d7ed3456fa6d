"""``fastemb predict``: one click probability a row."""

import argparse
import sys
from typing import Any

import numpy as np

from fastemb.cli import _flags
from fastemb.cli._batches import SCORING_ROWS, Batcher, read_ahead
from fastemb.cli._model import Model
from fastemb.cli._progress import note, progress
from fastemb.cli._reading.log import FileLog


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
    with (
        progress("predicting", None, show=not sys.stdout.isatty()) as advance,
        read_ahead(Batcher(log.blocks()).take(SCORING_ROWS, merge=False)) as groups,
    ):
        for batches in groups:
            for batch in batches:
                chances = np.exp(-np.logaddexp(0, -model.score(batch).astype(float)))
                sys.stdout.write("%.7g\n" * len(chances) % tuple(chances.tolist()))
                advance(len(chances))
