"""Time whole training loops beside gensim and implicit, and Block.update beside a loop by hand.

Contenders take turns, sampling is timed on every side, and compiling is not. Speed is over the
fastest peer's, and a target is met only if the held-out AUC is level with that peer's or better.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from ..._command_line import Some, parse
from ._race import report

_NEEDS = {"skip-gram": "gensim", "movielens": "implicit", "users": "implicit", "update": "numba"}


def _run(job: str, options: argparse.Namespace) -> str:
    if not importlib.util.find_spec(_NEEDS[job]):
        return f"Skipped {job}: {_NEEDS[job]} is not installed.\n"
    small, repeats = options.small, options.repeats
    if job == "update":
        from . import _update

        return _update.report(1000 if small else 50_000, 3 * repeats)
    if job == "skip-gram":
        from . import _skip_gram

        with tempfile.TemporaryDirectory() as folder:
            words = 50_000 if small else 1_000_000
            return report(_skip_gram.make_job(words, 2, Path(folder)), repeats)
    from . import _bpr

    if job == "users":
        pairs = _bpr.planted_pairs(10_000 if small else 1_000_000)
        return report(
            _bpr.make_job("planted communities", pairs, _bpr.PLANTED, target=1.2), repeats
        )
    if options.movielens is None:
        return "Skipped movielens: give its ratings.csv as --movielens.\n"
    pairs = _bpr.movielens_pairs(options.movielens)
    return report(_bpr.make_job("MovieLens", pairs, _bpr.MOVIELENS, target=1.3), repeats)


def main() -> None:
    options = parse(__doc__, jobs=Some(_NEEDS), movielens=Path, repeats=3, small=False)
    if options.movielens and not options.movielens.is_file():
        sys.exit(f"there is no file {options.movielens}")
    for job in options.jobs:
        print(_run(job, options), flush=True)


if __name__ == "__main__":
    main()
