"""Ctrl-C at a chosen time, by a real signal."""

import signal


def interrupted(delay, action, *arguments):
    """Return the KeyboardInterrupt that stopped `action` after `delay` seconds, if one did."""
    is_armed = True

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        action(*arguments)
        is_armed = False
    except KeyboardInterrupt as error:
        return error
    finally:
        is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return None
