"""The native path from Python to a body: an entry point, a loop over the tasks, and a relay.

They call each other by address. So each is compiled once, and the costly parallel loop serves
bodies of any signature.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from fastemb._kernels.float_mode import enter_float_mode, leave_float_mode
from fastemb._kernels.pointers import as_pointers, fetch_add, on_stack

_LONG = ir.IntType(64)
_RELAY = ir.FunctionType(ir.VoidType(), [_LONG] * 4)

MAX_ARGUMENT_BYTES = 256
SIGNATURE = types.none(*[types.int64] * 5, types.boolean)
"""Of a loop, whose first three numbers are addresses."""


def serial(relay: int, body: int, arguments: int, tasks: int, threads: int, flush: bool) -> None:
    mode = enter_float_mode(flush)
    for task in range(tasks):
        run_task(relay, body, arguments, task, 0)
    leave_float_mode(mode)


def parallel(relay: int, body: int, arguments: int, tasks: int, threads: int, flush: bool) -> None:
    claimed = on_stack(0)
    for worker in prange(threads):
        mode = enter_float_mode(flush)
        task = fetch_add(claimed, 1)
        while task < tasks:
            run_task(relay, body, arguments, task, numba.int64(worker))
            task = fetch_add(claimed, 1)
        leave_float_mode(mode)


@intrinsic
def run_task(_: Any, relay: Any, body: Any, arguments: Any, task: Any, worker: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], _RELAY.as_pointer()), values[1:])

    return types.void(*[types.int64] * 5), generate


def _call(context: Any, builder: Any, address: Any, kinds: Any, values: Any) -> None:
    callee = builder.inttoptr(
        address, context.call_conv.get_function_type(types.none, kinds).as_pointer()
    )
    context.call_conv.call_function(builder, callee, types.none, kinds, values)


def _define_relay(context: Any, module: Any, kind: Any, per_worker: bool) -> Any:
    """Define the function that unpacks a tuple of `kind` and calls a body with it."""
    relay = ir.Function(module, _RELAY, module.get_unique_name("relay"))
    relay.linkage = "internal"
    builder = ir.IRBuilder(relay.append_basic_block())
    body, address, task, worker = relay.args
    packed = builder.inttoptr(address, context.get_data_type(kind).as_pointer())
    values = cgutils.unpack_tuple(builder, context.unpack_value(builder, kind, packed))
    numbers = [task, worker] if per_worker else [task]
    _call(context, builder, body, (*[types.int64] * len(numbers), *kind), [*numbers, *values])
    builder.ret_void()
    return relay


def make_entry(per_worker: bool) -> Callable[..., None]:
    @intrinsic
    def run_loop(
        _: Any, loop: Any, body: Any, pointers: Any, tasks: Any, threads: Any, flush: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            kind = context.get_data_type(pointers)
            assert context.get_abi_sizeof(kind) <= MAX_ARGUMENT_BYTES
            room = cgutils.alloca_once(builder, ir.ArrayType(_LONG, MAX_ARGUMENT_BYTES // 8))
            context.pack_value(
                builder, pointers, values[2], builder.bitcast(room, kind.as_pointer())
            )
            relay = _define_relay(context, builder.module, pointers, per_worker)
            addresses = [relay.ptrtoint(_LONG), values[1], builder.ptrtoint(room, _LONG)]
            _call(context, builder, values[0], SIGNATURE.args, [*addresses, *values[3:]])

        return types.void(loop, body, pointers, tasks, threads, flush), generate

    def entry(loop: int, body: int, flush: bool, tasks: int, threads: int, arguments: Any) -> None:
        run_loop(loop, body, as_pointers(arguments), tasks, threads, flush)

    return entry
