"""Sets up the process of the ``fastemb`` command, while the package is still being imported.

Python imports the whole package before any of the command's own code, so this module comes first.
It does nothing in any other program.
"""

import atexit
import gc
import os
import signal
import sys

INTERRUPTED = 130


def quit_at_once(*_: object) -> None:
    # Not by an exception, which an extension module that is loading may turn into another.
    os.write(2, b"fastemb: interrupted\n")
    os._exit(INTERRUPTED)


def _is_the_command() -> bool:
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # as it is until Python has found the module to run
        return sys.orig_argv[-len(arguments)] in ("fastemb", "-mfastemb")
    return os.path.basename(arguments[0]) == "fastemb"


if _is_the_command():
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, quit_at_once)
    # Searching Numba's many objects for cycles would take a third of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
