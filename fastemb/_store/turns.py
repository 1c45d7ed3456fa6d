"""Lookups run together and updates take turns, in order of arrival.

Each operation holds a lock of its own, its turn, and waits for the earlier turns that it conflicts
with. A built-in lock's ``with`` is released even by Ctrl-C, which a lock written in Python cannot
promise, and joining several queues at once cannot deadlock::

    with (turn := Turn()):
        wait_to_write(turn, queue)
"""

import os
import threading
import weakref
from typing import Any

# Its fork hook must be registered first, to run last: a running update may still need to compile.
import fastemb._kernels.threads  # noqa: F401
from fastemb._errors import FastembError

Turn = threading.RLock

_joining = threading.RLock()
_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()
_forking = threading.local()


class Queue:
    def __init__(self) -> None:
        self.turns: list[tuple[weakref.ref[Any], bool]] = []  # with whether each writes
        self.inherited = False
        with _joining:
            _queues.add(self)


def wait_to_read(turn: Any, *queues: Queue) -> None:
    _wait(turn, False, queues)


def wait_to_write(turn: Any, *queues: Queue) -> None:
    for queue in queues:
        if queue.inherited:
            raise FastembError(
                "this table was made before the process forked, so changes here would never "
                "reach the parent. Change it there, or work on copy.deepcopy(table)"
            )
    _wait(turn, True, queues)


def _wait(turn: Any, writes: bool, queues: tuple[Queue, ...], *, forking: bool = False) -> None:
    ahead, mine = [], (weakref.ref(turn), writes)
    with _joining:
        for queue in queues:
            if len(queue.turns) == 1 and queue.turns[0][0]() is None:  # the usual case: all alone
                queue.turns = [mine]
                continue
            live, conflicts, nested = [], [], False
            for entry in queue.turns:
                other = entry[0]()
                if other is None or other is turn:
                    continue
                live.append(entry)
                nested = nested or other._is_owned()
                if writes or entry[1]:
                    conflicts.append(other)
                    if other._is_owned() and not forking:
                        raise FastembError(
                            "this thread is already inside a call on this table; a signal handler "
                            "or an optimizer's hook cannot use the table that is running it"
                        )
            if not nested:  # a writer in between is waiting for this very thread
                ahead += conflicts
            live.append(mine)
            queue.turns = live
    for other in ahead:
        with other:
            pass


def _before_fork() -> None:
    """Let running updates finish, so that the child inherits whole steps."""
    _forking.turn = turn = Turn()
    turn.acquire()
    with _joining:
        queues = tuple(_queues)
    _wait(turn, False, queues, forking=True)


def _after_fork_in_parent() -> None:
    vars(_forking).pop("turn").release()


def _after_fork_in_child() -> None:
    global _joining
    _joining = threading.RLock()
    for queue in _queues:
        queue.turns, queue.inherited = [], True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
