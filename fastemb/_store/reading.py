"""Copy rows and slots out of records."""

import numpy as np
from numpy.typing import NDArray

from fastemb._checks import Float32s, Int64s
from fastemb._kernels.gather import gather, pool
from fastemb._kernels.initialize import Start
from fastemb._kernels.launch import tasks_for
from fastemb._kernels.pointers import LINE
from fastemb._kernels.records import Field
from fastemb._store.batch import NO_FLOATS, Batch

_LEAST_STREAMED = 24 << 20  # bytes; such a result would leave the caches before it is read


def read_batch(
    records: NDArray[np.uint8],
    field: Field,
    start: Start,
    batch: Batch,
    keys: Int64s,
    rows: Int64s,
    out: Float32s,
    threads: int,
) -> None:
    """Fill `out` with the field of each of the batch's `keys`, at `rows`, or of each bag."""
    tasks, flat = tasks_for(threads, len(rows)), out.ravel()
    if batch.offsets is None:
        streams = out.nbytes >= _LEAST_STREAMED and _is_in_whole_lines(out)
        gather(len(rows), field.width, field.format)(
            tasks, threads, tasks, records, field, start, keys, rows, len(rows), flat, streams
        )
        return
    weights, divisors = batch.weights, batch.divisors
    pool(len(rows), field.width, field.format)(
        *(tasks, threads, tasks, records, field, start, keys, rows),
        *(batch.offsets, batch.shape[0]),
        *(NO_FLOATS if weights is None else weights, weights is not None),
        *(NO_FLOATS if divisors is None else divisors, divisors is not None),
        flat,
    )


def _is_in_whole_lines(out: Float32s) -> bool:
    return 4 * out.shape[-1] % LINE == 0 and out.ctypes.data % LINE == 0
