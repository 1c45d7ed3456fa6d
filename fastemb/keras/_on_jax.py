"""The JAX backend; `_backends` describes these functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fastemb.jax._host_call import call_on_host
from fastemb.keras._steps import Call


def run(function: Callable[[], None]) -> None:
    call_on_host(lambda _: function(), None, writes=True)


def lookup(call: Call, keys: Any, mask: Any, stand_in: Any) -> Any:
    def read(out: Any, keys: Any, mask: Any) -> None:
        _, out[1][...] = call.read(keys, mask, out=out[0])

    def record(_: None, *arrays: Any) -> None:
        call.record(*arrays)

    @jax.custom_vjp
    def tap(rows: Any, stand_in: Any, *saved: Any) -> Any:
        return rows

    def backward(saved: Any, grads: Any) -> Any:
        call_on_host(record, None, grads, *saved, writes=True)
        return None, jnp.zeros((), np.float32), None, None, None

    tap.defvjp(lambda rows, stand_in, *saved: (rows, saved), backward)
    results = (
        jax.ShapeDtypeStruct(call.rows_shape(keys.shape), np.float32),
        jax.ShapeDtypeStruct((), np.int32),
    )
    rows, ticket = call_on_host(read, results, keys, mask, writes=False)
    return rows if stand_in is None else tap(rows, stand_in, ticket, keys, mask)


def is_replicated() -> bool:
    return False  # `call_on_host` itself refuses several devices
