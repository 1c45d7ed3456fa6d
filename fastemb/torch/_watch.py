"""Notice when torch's tools act on a model's parameters and miss a table that has no stand-in."""

import warnings
from collections.abc import Iterable

import torch

from fastemb.torch._stand_in import StandIn

_SAMPLE = 64  # elements of one gradient


class DenseWatch:
    """Follows one dense gradient from each backward pass to the tables' step, and warns once."""

    def __init__(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        dense = [p for p in parameters if not isinstance(p, StandIn)]
        self._parameters = [p for p in dense if not torch.nn.parameter.is_lazy(p)]
        self._has_warned = False
        self.forget()

    def forget(self) -> None:
        """The tables' gradients were dropped, used or clipped along with the dense ones."""
        self._seen: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def after_backward(self) -> None:
        if self._has_warned or (torch.distributed.is_available() and _is_distributed()):
            return
        if self._seen is not None and self._seen[0].grad is not self._seen[1]:
            self._warn("zero_grad() dropped the dense gradients")
        for parameter in reversed(self._parameters):
            grad = parameter.grad
            if grad is not None and not grad.is_sparse and not grad.requires_grad:
                self._seen = parameter, grad, _sample(grad).clone()
                break

    def before_step(self) -> None:
        if self._parameters and not any(p.requires_grad for p in self._parameters):
            self._warn("the model's parameters are frozen")
        elif self._seen is not None:
            now, before = _sample(self._seen[1]), self._seen[2]
            if not torch.equal(now, before) and now.any() and before.isfinite().all():
                self._warn("the dense gradients were clipped or unscaled")
        self.forget()

    def _warn(self, event: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{event}, but that missed a table, which is not among model.parameters(); "
                "make its module with as_parameter=True",
                stacklevel=2,
            )


def _is_distributed() -> bool:
    """DistributedDataParallel rewrites gradients after the pass, which looks like clipping."""
    return torch.distributed.is_initialized()


def _sample(grad: torch.Tensor) -> torch.Tensor:
    return grad.reshape(-1)[:_SAMPLE]
