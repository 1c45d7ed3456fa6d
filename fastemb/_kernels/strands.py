"""Run the kernels of several tables side by side, each table's in order on one thread.

A small batch is not worth sharing out, but many of them are. Their launches are packed on a tape,
and one parallel kernel plays it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastemb._kernels import loops
from fastemb._kernels.float_mode import enter_float_mode, leave_float_mode
from fastemb._kernels.launch import Call, Strand, kernel, loop_address
from fastemb._kernels.loops import run_task
from fastemb._kernels.pointers import Pointer, address_of, advance, move_bytes, words_at

_RELAY, _BODY, _TASKS, _FLUSH, _ARGUMENTS = range(5)
_SLOT_WORDS = _ARGUMENTS + loops.MAX_ARGUMENT_BYTES // 8
_NEVER_SHARED = 4096  # keys


def assign_threads(sizes: Sequence[int], threads: int) -> list[int]:
    """Return the threads for each of several batches: a strand if it is a small part of all."""
    if threads == 1 or len(sizes) == 1:
        return [threads] * len(sizes)
    most = max(_NEVER_SHARED, sum(sizes) // (2 * threads))
    return [Strand(threads) if size <= most else threads for size in sizes]


def _pack(relay: int, body: int, arguments: int, tasks: int, slot: int, flush: bool) -> None:
    """Stands in for a loop, with the address of a slot on the tape in place of the threads."""
    words = words_at(slot)
    words[_RELAY], words[_BODY], words[_TASKS], words[_FLUSH] = relay, body, tasks, flush
    move_bytes(advance(words, _ARGUMENTS), words_at(arguments), loops.MAX_ARGUMENT_BYTES)


@kernel
def _play(strand: int, tape: Pointer, starts: Pointer) -> None:
    for slot in range(starts[strand], starts[strand + 1]):
        words = advance(tape, slot * _SLOT_WORDS)
        arguments = address_of(advance(words, _ARGUMENTS))
        mode = enter_float_mode(words[_FLUSH] != 0)
        for task in range(words[_TASKS]):
            run_task(words[_RELAY], words[_BODY], arguments, task, 0)
        leave_float_mode(mode)


def side_by_side(strands: Sequence[Sequence[Any]], threads: int) -> Call:
    """Join lists of launches, bound for one thread, into one launch."""
    starts = np.cumsum([0, *map(len, strands)], dtype=np.int64)
    tape = np.empty(starts[-1] * _SLOT_WORDS, np.int64)
    pack, slot = loop_address(_pack), tape.ctypes.data
    for launches in strands:
        for launch in launches:
            _, body, flush, tasks, _, arguments = launch.args
            launch.func(pack, body, flush, tasks, slot, arguments)
            slot += 8 * _SLOT_WORDS
    play = _play.bind(len(strands), threads, tape, starts)
    vars(play)["launches"] = strands  # the tape holds bare addresses of their arrays
    return play


def run_strands(assigned: Sequence[int], threads: int) -> None:
    """Run what the strands among `assigned` have put off."""
    if strands := [strand for strand in assigned if isinstance(strand, Strand)]:
        side_by_side([strand.launches for strand in strands], threads)()
        for strand in strands:
            for call in strand.afterwards:
                call()
