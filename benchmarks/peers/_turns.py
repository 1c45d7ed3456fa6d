"""Time calls that take turns in one process."""

import statistics
import time
from collections.abc import Callable

_SETTLE = 0.03  # the last side's idle threads spin for a while
_BURST = 0.06


def median_seconds(calls: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Return each call's median time over its turns. A turn is a burst of at least one call."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            time.sleep(_SETTLE)
            burst: list[float] = []
            while sum(burst) < _BURST:
                start = time.perf_counter()
                call()
                burst.append(time.perf_counter() - start)
            times[name].append(statistics.median(burst))
    return {name: statistics.median(seconds) for name, seconds in times.items()}
