"""Clip dense and table gradients by one norm."""

from collections.abc import Iterable

import torch

from fastemb import GradientBuffer
from fastemb._checks import check_bool, check_real
from fastemb.torch._base import check_modules, outside_graphs, trained_tables
from fastemb.torch._pending import join


@outside_graphs
def clip_grad_norm_(
    model: torch.nn.Module | Iterable[torch.nn.Module],
    max_norm: float,
    *,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` over the parameters and the tables of `model`.

    A key's gradients are summed before the norm is taken, as they are in a dense embedding.
    Returns the norm before clipping.
    """
    module = check_modules(model)
    max_norm = check_real("max_norm", max_norm, low=0, infinite=True)
    norm_type = check_real("norm_type", norm_type, above=0, infinite=True)
    check_bool("error_if_nonfinite", error_if_nonfinite)
    tables = trained_tables(module)
    dense = [p.grad for p in module.parameters() if p.grad is not None]
    summed = [grad.coalesce().values() if grad.is_sparse else grad for grad in dense]
    for trained in tables:
        if pending := trained.pending():
            buffer = GradientBuffer(trained.table.dim)
            buffer.add(*join(pending, trained.table.dim))
            summed.append(torch.from_numpy(buffer.grads))
    with torch.no_grad():
        norms = [float(torch.linalg.vector_norm(g, norm_type)) for g in summed if g.numel()]
        total = torch.linalg.vector_norm(torch.tensor([0.0, *norms], device="cpu"), norm_type)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
        factor = max_norm / (float(total) + 1e-6)
        if not factor >= 1:  # as in torch, a NaN norm spreads to every gradient
            for grad in dense:
                grad.mul_(factor)
            for part in (part for trained in tables for part in trained.pending()):
                part.scale(factor)
    return total
