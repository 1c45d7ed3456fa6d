"""Makes Ctrl-C reliable. Inside Numba's compiler it can be swallowed or turn into another error."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_pressed = False


@contextlib.contextmanager
def watch() -> Iterator[None]:
    """Remember Ctrl-C, and turn whatever error follows from it back into KeyboardInterrupt."""
    global _pressed
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _on_signal)
    try:
        yield
    except Exception:
        check()
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _pressed = False


def check() -> None:
    """Raise KeyboardInterrupt again if an earlier one was lost."""
    if _pressed:
        raise KeyboardInterrupt


def _on_signal(*_: object) -> None:
    global _pressed
    _pressed = True
    raise KeyboardInterrupt
