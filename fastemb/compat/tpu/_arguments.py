"""TensorFlow's order of arguments for the ``all`` methods, beside fastemb's."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_ORDER = ("num_tables", "config", "num_shards", "shard_id")


def also_in_tensorflow_order(
    *, arrays: int
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Let a method take ``[num_tables,] config, num_shards, shard_id`` after its `arrays`."""

    def decorate(method: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(method)
        def either_order(self: Any, *args: Any, **kwargs: Any) -> _Result:
            address = args[arrays:]
            names = _names_of(address, kwargs)
            if not 0 < len(address) <= len(names):
                return method(self, *args, **kwargs)
            return method(self, *args[:arrays], **dict(zip(names, address, strict=False)), **kwargs)

        return either_order

    return decorate


def _names_of(address: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[str, ...]:
    """Tell the order by ``config``, the only string. Return no names for fastemb's order."""
    is_text = [isinstance(value, str | bytes) for value in address[:2]]
    if is_text[:1] == [True]:
        return _ORDER[1:]
    if is_text == [False, True] or (is_text == [False] and "num_shards" in keywords):
        return _ORDER
    return ()
