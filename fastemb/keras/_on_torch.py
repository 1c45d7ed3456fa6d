"""The torch backend; `_backends` describes these functions."""

from collections.abc import Callable
from typing import Any

import torch

from fastemb.keras._steps import Call


def run(function: Callable[[], None]) -> None:
    function()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Any, call: Call, keys: Any, mask: Any) -> torch.Tensor:
        rows, ctx.ticket = call.read(*_to_numpy(keys, mask))
        ctx.call = call
        ctx.save_for_backward(keys, mask)
        return torch.from_numpy(rows).to(keys.device)

    @staticmethod
    def backward(ctx: Any, grads: torch.Tensor) -> Any:
        grads_array, *inputs = _to_numpy(grads, *ctx.saved_tensors)
        ctx.call.record(grads_array, ctx.ticket, *inputs)
        return grads.new_zeros(()), None, None, None


def lookup(call: Call, keys: Any, mask: Any, stand_in: Any) -> Any:
    return _Lookup.apply(stand_in, call, keys, mask)


def _to_numpy(*tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.numpy(force=True) for tensor in tensors]


def is_replicated() -> bool:
    distributed = torch.distributed
    joined = distributed.is_available() and distributed.is_initialized()
    return joined and distributed.get_world_size() > 1
