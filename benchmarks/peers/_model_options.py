"""The flags of the benchmarks that time a small model's steps inside a framework."""

import argparse

from .__main__ import _positive

FIELDS = 16  # keys in an example


def parse_options(
    module: str, description: str | None, *, steps: int, repeats: int
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.peers.{module}", description=description
    )
    add = parser.add_argument
    add("--dim", type=_positive, default=16, help="default: %(default)s")
    add("--rows", type=_positive, default=1_000_000, help="the vocabulary (default: %(default)s)")
    add("--keys", type=_positive, default=16_384, help="a step (default: %(default)s)")
    add("--steps", type=_positive, default=steps, help="a turn (default: %(default)s)")
    add("--repeats", type=_positive, default=repeats, help="turns a side (default: %(default)s)")
    options = parser.parse_args()
    if options.keys % FIELDS:
        parser.error(f"--keys must be a multiple of {FIELDS}")
    return options
