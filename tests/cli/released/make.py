"""Wrote the files of this folder, when run in it with fastemb 0.1.0. Never run it with another."""

import contextlib
import io
import json
import random
import uuid
from pathlib import Path

MODELS = {
    "log.csv": "--numeric price --factors 2 --batch-size 16",
    "uuids.parquet": "--factors 0 --batch-size 16",
    "pipes.txt": "--label 0 --factors 0 --batch-size 16",  # looks like Vowpal Wabbit text
}
FLAGS = [
    "--batch-size 1",
    "--batch-size 1 --factors 0 --epochs 2",
    "--batch-size 7 --factors 20 --seed 3 --holdout 0.35",
    "--batch-size 16 --optimizer adam --epochs 2",
    "--batch-size 16 --optimizer ftrl --learning-rate 0.3",
    "--batch-size 16 --min-count 4 --epochs 2",
    "--batch-size 16 --max-rows 20",
    "--batch-size 16 --dtype bfloat16",
]


def write_logs():
    import pyarrow as pa
    import pyarrow.parquet

    rng = random.Random(0)
    sites = [rng.randrange(8) for _ in range(120)]
    rows = [(int(rng.random() < site / 8), rng.randrange(30), site) for site in sites]
    lines = [f"{click},u{user},s{site},{user**2 / 8}\n" for click, user, site in rows]
    Path("log.csv").write_text("click,user,site,price\n" + "".join(lines))
    Path("pipes.txt").write_text("".join(f"{c} |f site=s{site} a\n" for c, _, site in rows))
    ids = pa.array([uuid.UUID(int=site * 7**44).bytes for site in sites], pa.uuid())
    table = pa.table({"click": [row[0] for row in rows], "site": ids})
    pyarrow.parquet.write_table(table, "uuids.parquet")


def run(line):
    from fastemb.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(line.split()) == 0
    return output.getvalue()


def train(line):
    result = json.loads(run(f"train {line} --json"))
    return {name: result[name] for name in ("auc", "log_loss", "keys", "train_rows", "epochs")}


if __name__ == "__main__":
    write_logs()
    expected = {"flags": {f: train(f"log.csv --numeric price {f}") for f in FLAGS}, "models": {}}
    for log, flags in MODELS.items():
        model = Path(log).stem
        train(f"{log} {flags} --save {model}")
        expected["models"][log] = {
            "predicted": run(f"predict {model} {log}").split()[:12],
            "resumed": train(f"{log} --resume {model}"),
        }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
