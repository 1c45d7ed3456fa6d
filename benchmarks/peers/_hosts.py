"""Where contenders live: in this process, or in a child with its own environment."""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from ._contender import Contender
from ._workload import Shape

_ROOT = Path(__file__).parents[2]


class Host:
    """Holds contenders by name."""

    def __init__(self) -> None:
        self._contenders: dict[str, Contender] = {}

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args)

    def create(self, name: str, make: Callable[[Shape], Contender], shape: Shape) -> None:
        self._contenders[name] = make(shape)

    def ask(self, name: str, method: str, *args: Any) -> Any:
        return getattr(self._contenders[name], method)(*args)

    def clear(self) -> None:
        self._contenders.clear()
        gc.collect()

    def versions(self, packages: tuple[str, ...]) -> dict[str, str]:
        """Return the versions of those packages that are installed."""
        found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
        return {name: package.version for name, package in found.items() if package}

    def close(self) -> None:
        self.clear()


class ChildHost:
    """A `Host` in another interpreter, which waits on a pipe while others take their turn.

    It imports the fastemb of `checkout`, and always these benchmarks.
    """

    def __init__(self, python: str, environment: dict[str, str], checkout: Path = _ROOT) -> None:
        program = (
            f"import sys, benchmarks; sys.path[0] = sys.argv[1]; import {__name__} as h; h.serve()"
        )
        self._process = subprocess.Popen(
            [python, "-c", program, checkout],
            cwd=_ROOT,
            env=environment | dict(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def call(self, method: str, *args: Any) -> Any:
        pickle.dump((method, args), self._process.stdin)
        self._process.stdin.flush()
        try:
            result, error = pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(f"a peer's process ended with {self._process.wait()}") from None
        if error:
            raise RuntimeError(f"a peer failed:\n{error}")
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def serve() -> None:
    # Libraries print, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    host = Host()
    while sys.stdin.buffer.peek(1):
        method, args = pickle.load(sys.stdin.buffer)
        try:
            reply = host.call(method, *args), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
