"""Look for NaN and infinity at the speed of memory."""

from fastemb._kernels.lanes import LANES, add_lanes, fill, load
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import Pointer

_STREAMS = 4  # the hardware fetches further ahead when it follows several


@kernel
def find_non_finite(task: int, tasks: int, values: Pointer, count: int, found: Pointer) -> None:
    start, stop = share(task, tasks, count)
    length = (stop - start) // (_STREAMS * LANES) * LANES
    total = fill(0)  # times zero, only a finite value is not NaN
    for i in range(start, start + length, LANES):
        part = fill(0)
        for stream in range(_STREAMS):
            place = i + stream * length
            part = part + load(values, place, place + LANES) * 0.0
        total = total + part
    for i in range(start + _STREAMS * length, stop, LANES):
        total = total + load(values, i, stop) * 0.0
    if add_lanes(total) != 0:
        found[0] = 1
