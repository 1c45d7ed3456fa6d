"""``fastemb train``: a linear model or a factorization machine on a click log."""

import argparse
import dataclasses
import json
import time
from typing import Any

from fastemb._checkpoint import Draft
from fastemb._clicks.errors import CommandError
from fastemb._clicks.model import diagnosis
from fastemb._clicks.model.curve import check_plot, draw
from fastemb._clicks.model.epochs import Epoch, Trainer
from fastemb._clicks.model.model import Model
from fastemb._clicks.model.settings import OPTIMIZERS, WITH_L1, Settings
from fastemb._clicks.reading.columns import Choice, Schema, check_choice
from fastemb._clicks.reading.generated import GeneratedLog
from fastemb._clicks.reading.inputs import is_pipe
from fastemb._clicks.reading.layout import Format
from fastemb._clicks.reading.log import FileLog, Log
from fastemb.cli import _flags, _report

_FIXED_BY_FIRST_RUN = ("factors", "optimizer", "seed", "min_count", "max_rows", "dtype")
_EPOCHS_WITH_EARLY_STOP = 100


def add_command(commands: Any) -> None:
    summary = "train logistic regression or a factorization machine on a click log"
    parser = commands.add_parser("train", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(run=_run)
    whole, path = _flags.whole, _flags.path
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a file, a folder, or - for standard input; without one, a generated log is used",
    )

    columns = "A column is a name or a number from 0. COLS takes lists and ranges: id,1-13"
    add = parser.add_argument_group("columns", columns).add_argument
    add("--label", metavar="COL", help="default: the one named label or click, or else column 0")
    add("--ignore", metavar="COLS", action=_flags.Join, help="columns to leave out")
    add(
        "--numeric",
        metavar="COLS",
        action=_flags.Join,
        help="numbers to put in logarithmic buckets",
    )
    add("--real", metavar="COLS", action=_flags.Join, help="numbers that scale their key's row")
    add("--multi", metavar="COLS", action=_flags.Join, help="cells that list values, as in a|b|c")
    add("--separator", type=_flags.separator, metavar="MARK", help="within those; default |")
    add("--weight", metavar="COL", help="how much each row counts")

    add = parser.add_argument_group("training").add_argument
    add("--loss", choices=("logistic", "squared"), help="squared is for ratings")
    add("--factors", type=whole(0, 1024), metavar="N", help="default 8; 0 is logistic regression")
    add(
        "--optimizer",
        type=_optimizer_name,
        choices=OPTIMIZERS,
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)}; default adagrad",
    )
    add("--learning-rate", type=_flags.positive, metavar="RATE", help="default 0.05 for adagrad")
    add("--epochs", type=whole(1, 10**6), metavar="N", help="default 1, or 100 with --early-stop")
    add("--batch-size", type=whole(1, 10**7), metavar="ROWS", help="default 256")
    add("--l1", type=_flags.penalty, metavar="X", help=f"for {', '.join(WITH_L1)}")
    add("--l2", type=_flags.penalty, metavar="X", help="penalty on the keys that each row uses")
    add("--shuffle", action=argparse.BooleanOptionalAction, help="mix the training rows each epoch")
    add("--seed", type=whole(0, 2**63 - 1), metavar="N", help="for first values and --shuffle")

    add = parser.add_argument_group("choosing a model").add_argument
    add(
        "--holdout", type=_flags.fraction, metavar="SHARE", help="last rows to test on; default 0.2"
    )
    add("--valid", type=path, action="append", metavar="FILE", help="rows to test on instead")
    add(
        "--early-stop",
        type=whole(1, 10**6),
        metavar="N",
        help="stop after N epochs without a lower loss, and keep the best",
    )

    add = parser.add_argument_group("memory").add_argument
    add("--min-count", type=whole(1, 10**9), metavar="N", help="store only keys seen N times")
    add("--max-rows", type=whole(1, 10**12), metavar="N", help="keep the N keys updated last")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="of rows; default float32")

    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--plot", type=path, metavar="FILE", help="draw the learning curve (.png, .svg, .pdf)")
    add("--save", type=path, metavar="DIR", help="write a checkpoint after each epoch")
    add("--resume", type=path, metavar="DIR", help="train a saved model for --epochs more")
    _flags.add_format_flags(parser)


def _optimizer_name(text: str) -> str:
    """Accept ``RowwiseAdagrad`` and ``rowwise_adagrad`` for ``rowwise-adagrad``."""
    names = {name.replace("-", ""): name for name in OPTIMIZERS}
    return names.get(text.lower().replace("-", "").replace("_", ""), text)


def _run(args: argparse.Namespace) -> None:
    args.epochs = args.epochs or (_EPOCHS_WITH_EARLY_STOP if args.early_stop else 1)
    _check_pipes(args)
    if args.plot:
        check_plot(args.plot)
    if args.save:
        with Draft(args.save):  # refuses now what saving would refuse after an epoch
            pass
    resumed = _resume(args) if args.resume else None
    settings = resumed.settings if resumed else _new_settings(args)
    started = time.perf_counter()
    log = _open_log(args, resumed.schema if resumed else None)
    model = resumed or Model.create(log.schema, settings)
    valid = args.valid and FileLog(args.valid, _flags.read_format(args), log.schema, labelled=True)
    trainer = Trainer(model, log, valid)
    if args.early_stop and not trainer.scores_unseen_rows:
        raise CommandError("--early-stop needs rows to watch; pass --valid FILE or --holdout")
    _report.note(*log.notes, *(valid.notes if valid else ()))

    kept, history = _fit(trainer, args)
    result = _report.training_result(kept, history, time.perf_counter() - started)
    doubts = log.doubtful_columns()
    _report.note(*doubts, *diagnosis.diagnose(kept, history, settings, doubtful=bool(doubts)))
    if args.plot:
        draw(trainer.curve, args.plot, _report.plot_title(model, kept))
    if args.json:
        print(json.dumps(result | {"generated": not args.files}))
    else:
        _report.print_lines(_report.training_summary(result, kept, history, model, log))


def _fit(trainer: Trainer, args: argparse.Namespace) -> tuple[Epoch, list[Epoch]]:
    """Return the epoch that is kept, which is the last or with --early-stop the best, and all."""
    model, history = trainer.model, []
    saved: tuple[str, ...] = ()
    # A resumed model may be better than any epoch to come, so it is scored first, as turn 0.
    first_turn = 0 if args.resume and args.early_stop else 1
    try:
        for turn in range(first_turn, args.epochs + 1):
            history.append(
                epoch := trainer.run_epoch(f"epoch {turn}/{args.epochs}", trains=turn > 0)
            )
            if args.epochs > 1:
                _report.print_epoch(epoch, model.schema.real_label)
            kept = min(history, key=Epoch.watched_loss) if args.early_stop else epoch
            if kept is epoch and args.save:
                model.save(args.save)
                saved = (f"{args.save} holds the last whole checkpoint",)
            if epoch.number - kept.number == args.early_stop:
                break
    except KeyboardInterrupt:
        raise KeyboardInterrupt(*saved) from None
    return kept, history


def _check_pipes(args: argparse.Namespace) -> None:
    pipes = [path for path in args.files if is_pipe(path)]
    valid_pipes = [path for path in args.valid or () if is_pipe(path)]
    if len({*pipes, *valid_pipes}) < len(pipes) + len(valid_pipes):
        raise CommandError("a pipe is named twice, but can be read only once")
    if pipes and args.holdout:
        raise CommandError(f"{pipes[0]} is a pipe, whose end --holdout cannot foresee; use --valid")
    if (pipes or valid_pipes) and (args.epochs > 1 or args.early_stop):
        flag = "--early-stop" if args.early_stop else f"--epochs {args.epochs}"
        raise CommandError(
            f"{[*pipes, *valid_pipes][0]} is a pipe, which {flag} cannot read again; "
            "save it to a file"
        )


def _new_settings(args: argparse.Namespace) -> Settings:
    defaults: dict[str, Any] = {"holdout": 0.0} if args.valid else {}
    return Settings(**defaults | _flags.given(args, Settings))


def _resume(args: argparse.Namespace) -> Model:
    model = Model.load(args.resume)
    settings = dataclasses.replace(model.settings, **_flags.given(args, Settings))
    for name in _FIXED_BY_FIRST_RUN:
        if (new := getattr(settings, name)) != (old := getattr(model.settings, name)):
            flag = "--" + name.replace("_", "-")
            was = f"without {flag}" if old is None else f"with {flag} {old}"
            raise CommandError(f"{flag} {new} cannot change {args.resume}, which was trained {was}")
    model.change_settings(settings)
    return model


def _open_log(args: argparse.Namespace, schema: Schema | None) -> Log:
    choice, stated = Choice(**_flags.given(args, Choice)), _flags.read_format(args)
    if not args.files:
        if choice not in (Choice(), Choice(loss="logistic")) or stated != Format():
            raise CommandError("flags about columns, labels and file formats need a FILE")
        log = GeneratedLog()
        if schema not in (None, log.schema):
            raise CommandError(f"{args.resume} was trained on a file; name the FILE to go on with")
        return log
    if schema is not None:
        check_choice(choice, schema, args.resume)
    return FileLog(args.files, stated, schema or choice, labelled=True)
