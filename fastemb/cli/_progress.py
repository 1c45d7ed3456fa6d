"""What a person sees on standard error while a command runs."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from fastemb.cli import _interrupt


def note(message: str) -> None:
    print(f"fastemb: note: {message}", file=sys.stderr)


@contextlib.contextmanager
def progress(
    title: str, total: int | None, *, show: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each number of rows done. It draws a bar on a terminal."""
    bar = None
    if show and sys.stderr.isatty():
        with contextlib.suppress(ImportError):
            from tqdm import tqdm

            bar = tqdm(desc=title, total=total, unit=" rows", unit_scale=True, leave=False)

    def advance(rows: int) -> None:
        _interrupt.check()
        if bar is not None:
            bar.update(rows)

    with contextlib.nullcontext() if bar is None else bar:
        yield advance
