"""A JAX primitive that runs Python on XLA's own buffers, once each time and in program order.

JAX's callbacks each lack a part: `io_callback` is ordered but copies every array, and
`buffer_callback` copies nothing but is unordered. This joins the ordered effect of the first to the
handler of the second.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core
from jax.interpreters import ad, batching, mlir

from fastemb.jax._effect import EFFECTS, ORDERED

_HANDLER = "xla_buffer_python_cpu_callback"

_host_call = core.Primitive("fastemb_host_call")
_host_call.multiple_results = True


def call_on_host(function: Callable[..., None], results: Any, *args: Any, writes: bool) -> Any:
    """Run ``function(out, *args)`` on NumPy arrays that are valid only until it returns.

    `args` are pytrees, and `function` fills `out`, whose shapes and dtypes are those of the pytree
    `results`. Unless it `writes` to a table, `vmap` gives all of them a leading axis.
    """
    inputs, input_tree = jax.tree.flatten(args)
    shapes, output_tree = jax.tree.flatten(results)

    def run(flat_inputs: list[np.ndarray], flat_outputs: list[np.ndarray]) -> None:
        out = jax.tree.unflatten(output_tree, flat_outputs)
        function(out, *jax.tree.unflatten(input_tree, flat_inputs))

    avals = tuple(core.ShapedArray(result.shape, result.dtype) for result in shapes)
    outputs = _host_call.bind(*inputs, run=run, avals=avals, writes=writes)
    return jax.tree.unflatten(output_tree, outputs)


@_host_call.def_effectful_abstract_eval
def _abstract(*inputs: Any, avals: Any, **params: Any) -> Any:
    return avals, EFFECTS


@_host_call.def_impl
def _run_eagerly(*inputs: Any, run: Any, avals: Any, writes: bool) -> list[jax.Array]:
    outputs = [np.empty(aval.shape, aval.dtype) for aval in avals]
    run([np.asarray(array) for array in inputs], outputs)
    return [jnp.asarray(output) for output in outputs]


def _lower(ctx: Any, *inputs: Any, run: Any, avals: Any, writes: bool) -> Any:
    module = ctx.module_context
    # On several devices, each would take the step.
    if tuple(module.platforms) != ("cpu",) or getattr(module.axis_context, "num_devices", 0) != 1:
        raise ValueError(
            "a table can be called only in a computation on one CPU device, and outside pmap and "
            "shard_map; call the table itself on the host, between compiled steps"
        )
    count = len(inputs)

    def handle(_context: Any, *buffers: Any) -> tuple[()]:
        # The inputs come first, then the outputs, and each begins with the token.
        run([*map(np.asarray, buffers[1 : count + 1])], [*map(np.asarray, buffers[count + 2 :])])
        return ()

    module.add_host_callback(handle)
    with_token = ctx.replace(
        avals_in=[core.abstract_token, *ctx.avals_in],
        avals_out=[core.abstract_token, *ctx.avals_out],
    )
    token, *outputs = jax.ffi.ffi_lowering(_HANDLER, has_side_effect=True)(
        with_token,
        ctx.tokens_in.get(ORDERED),
        *inputs,
        index=np.uint64(len(module.host_callbacks) - 1),
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token})))
    return outputs


def _batch(axis: Any, inputs: Any, dims: Any, *, run: Any, avals: Any, writes: bool) -> Any:
    if writes:
        raise ValueError(
            "apply_gradients cannot be under vmap, since one call is one step: return the "
            "gradients from the mapped function, and apply them all outside it"
        )
    inputs = [batching.bdim_at_front(x, at, axis.size) for x, at in zip(inputs, dims, strict=True)]
    avals = tuple(core.ShapedArray((axis.size, *aval.shape), aval.dtype) for aval in avals)
    return _host_call.bind(*inputs, run=run, avals=avals, writes=False), [0] * len(avals)


def _differentiate(*primals_and_tangents: Any, writes: bool, **params: Any) -> Any:
    if writes:
        raise TypeError(
            "apply_gradients has no derivative: call it outside the function that you differentiate"
        )
    raise TypeError(
        "a lookup has no derivative with respect to weights: look up without a combiner and pool "
        "the rows in JAX, or pass jax.lax.stop_gradient(weights)"
    )


mlir.register_lowering(_host_call, _lower, cacheable=False)
batching.fancy_primitive_batchers[_host_call] = _batch
ad.primitive_jvps[_host_call] = _differentiate
