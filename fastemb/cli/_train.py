"""``fastemb train``: logistic regression or a factorization machine on a click log."""

import argparse
import dataclasses
import json
import os
import time
from typing import Any

import fastemb
from fastemb.cli import _flags
from fastemb.cli._curve import Curve, check_plot, draw
from fastemb.cli._epoch import count_training_rows, run_epoch
from fastemb.cli._errors import CommandError
from fastemb.cli._generated import GeneratedLog
from fastemb.cli._model import OPTIMIZERS, Model, Settings
from fastemb.cli._progress import note, progress
from fastemb.cli._reading.columns import Choice, Schema, check_choice
from fastemb.cli._reading.layout import Format
from fastemb.cli._reading.log import FileLog, Log

_FIXED_BY_FIRST_RUN = ("factors", "optimizer", "seed", "min_count", "max_rows", "dtype")


def add_command(commands: Any) -> None:
    summary = "train logistic regression or a factorization machine on a click log"
    parser = commands.add_parser("train", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(run=_run)
    whole, path = _flags.whole, _flags.path
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="CSV, TSV or Parquet, compressed or not; without one, a generated log is used",
    )

    columns = "A column is a name or a number from 0. COLS takes lists and ranges: id,1-13"
    add = parser.add_argument_group("columns", columns).add_argument
    add("--label", metavar="COL", help="default: the one named label or click, or else column 0")
    add("--ignore", metavar="COLS", action=_Join, help="columns to leave out")
    add("--numeric", metavar="COLS", action=_Join, help="numbers to put in logarithmic buckets")

    add = parser.add_argument_group("training").add_argument
    add("--factors", type=whole(0, 1024), metavar="N", help="default 8; 0 is logistic regression")
    add(
        "--optimizer",
        type=_optimizer_name,
        choices=OPTIMIZERS,
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)}; default adagrad",
    )
    add("--learning-rate", type=_flags.positive, metavar="RATE", help="default 0.05 for adagrad")
    add("--epochs", type=whole(1, 10**6), default=1, metavar="N", help="default 1")
    add("--batch-size", type=whole(1, 10**7), metavar="ROWS", help="default 256")
    add(
        "--holdout", type=_flags.fraction, metavar="SHARE", help="last rows to test on; default 0.2"
    )
    add("--seed", type=whole(0, 2**63 - 1), metavar="N", help="for the first values; default 0")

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


class _Join(argparse.Action):
    """Lets a flag that takes a list be repeated."""

    def __call__(self, parser: Any, args: Any, value: Any, option_string: Any = None) -> None:
        setattr(args, self.dest, ",".join(filter(None, (getattr(args, self.dest), value))))


def _optimizer_name(text: str) -> str:
    """Accept ``RowwiseAdagrad`` and ``rowwise_adagrad`` for ``rowwise-adagrad``."""
    names = {name.replace("-", ""): name for name in OPTIMIZERS}
    return names.get(text.lower().replace("-", "").replace("_", ""), text)


def _run(args: argparse.Namespace) -> None:
    if args.plot:
        check_plot(args.plot)
    if args.save:
        _check_destination(args.save)
    model = _resume(args) if args.resume else None
    started = time.perf_counter()
    log = _open_log(args, model.schema if model else None)
    model = model or Model.create(log.schema, Settings(**_flags.given(args, Settings)))
    rows = log.count_rows()
    training = count_training_rows(log, rows, model.settings.holdout)
    for message in log.notes:
        note(message)

    curve = Curve(training * args.epochs)
    saved: tuple[str, ...] = ()
    try:
        for epoch in range(1, args.epochs + 1):
            with progress(f"epoch {epoch}/{args.epochs}", rows) as advance:
                held_out = run_epoch(model, log, rows, training, curve, advance)
            if args.save:
                model.save(args.save)
                saved = (f"{args.save} holds the last whole checkpoint",)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(*saved) from None
    seconds = time.perf_counter() - started

    result = {
        "auc": held_out and held_out.auc(),
        "log_loss": held_out and held_out.log_loss(),
        "rows": rows,
        "keys": model.keys,
        "train_rows": training,
        "holdout_rows": rows - training,
        "epochs": model.epochs,
        "nbytes": model.table.nbytes,
        "seconds": round(seconds, 3),
        "rows_per_second": round(rows * args.epochs / seconds),
        "generated": not args.files,
    }
    if args.plot:
        auc = f": held-out AUC {result['auc']:.4f}" if held_out else ""
        draw(curve, args.plot, _describe_model(model).capitalize() + auc)
    print(json.dumps(result) if args.json else _summarize(result, model, log))


def _check_destination(path: str) -> None:
    """Refuse now what ``fastemb.save`` would refuse after an epoch."""
    names = os.listdir(path) if os.path.isdir(path) else []
    # These may be the remains of a save that was killed, which the next save clears away.
    others = [n for n in names if not (n.startswith(".") or n.endswith((".json", ".safetensors")))]
    if others or os.path.isfile(path):
        try:
            fastemb.read_metadata(path)
        except (fastemb.CheckpointError, OSError) as error:
            raise CommandError(f"--save {path}: it exists and is not a checkpoint") from error
    folder = os.path.abspath(path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise CommandError(f"--save {path}: cannot write in {folder}")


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
        if choice != Choice() or stated != Format():
            raise CommandError("flags about columns and file formats need a FILE")
        log = GeneratedLog()
        if schema not in (None, log.schema):
            raise CommandError(f"{args.resume} was trained on a file; name the FILE to go on with")
        return log
    if schema is not None:
        check_choice(choice, schema, args.resume)
    return FileLog(args.files, stated, schema or choice, labelled=True)


def _describe_model(model: Model) -> str:
    factors = model.settings.factors
    return f"factorization machine with {factors} factors" if factors else "logistic regression"


def _summarize(result: dict[str, Any], model: Model, log: Log) -> str:
    schema = model.schema
    lines = {
        "data": f"{log.name}: {result['train_rows']:,} rows trained on, "
        f"{result['holdout_rows']:,} held out",
        "columns": f"label in {schema.describe(schema.label)}; {len(schema.features)} features, "
        f"{len(schema.numeric)} of them numeric",
        "model": f"{_describe_model(model)}, {model.settings.optimizer}, "
        f"{model.epochs} epoch{'s' * (model.epochs != 1)}",
    }
    if result["auc"] is not None:
        lines["held-out AUC"] = f"{result['auc']:.5f}"
        lines["held-out log loss"] = f"{result['log_loss']:.5f}"
    lines["keys stored"] = f"{result['keys']:,} ({result['nbytes'] / 1e6:,.1f} MB)"
    lines["rows a second"] = f"{result['rows_per_second']:,}"
    return "\n".join(f"{name:<19}{text}" for name, text in lines.items())
