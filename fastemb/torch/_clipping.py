"""Clip dense and table gradients by one norm."""

from collections.abc import Iterable

import torch

from fastemb._checks import check_bool, check_real
from fastemb.torch._base import check_modules, trained_tables
from fastemb.torch._compiler import outside_graphs
from fastemb.torch._gradient import merge_sums
from fastemb.torch._stand_in import StandIn


@outside_graphs
def clip_grad_norm_(
    model: torch.nn.Module | Iterable[torch.nn.Module],
    max_norm: float,
    *,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any norm, and for tables with or without a stand-in.

    A key's gradients are summed before the norm is taken, as they are in a dense embedding.

    Parameters
    ----------
    model : torch.nn.Module, or a list of them
    max_norm : float
    norm_type : float
        Above 0; may be infinite.
    error_if_nonfinite : bool
        Raise if the norm is NaN or infinite.

    Returns
    -------
    torch.Tensor
        The norm before clipping.

    Examples
    --------
    >>> import torch
    >>> from fastemb import Table, optim
    >>> from fastemb.torch import Embedding, clip_grad_norm_
    >>> model = Embedding(Table(2, optimizer=optim.SGD(0.1)), as_parameter=True)
    >>> model(torch.tensor([7, 7, 8])).sum().backward()
    >>> clip_grad_norm_(model, 1.0, norm_type=1)
    tensor(6.)
    """
    module = check_modules(model)
    max_norm = check_real("max_norm", max_norm, low=0, infinite=True)
    norm_type = check_real("norm_type", norm_type, above=0, infinite=True)
    check_bool("error_if_nonfinite", error_if_nonfinite)
    parameters = [p for p in module.parameters() if not isinstance(p, StandIn)]
    dense = [p.grad for p in parameters if p.grad is not None]
    summed = [grad.coalesce().values() if grad.is_sparse else grad for grad in dense]
    tables, gradients = trained_tables(module), []
    for trained in tables:
        for gradient in trained.gradients():
            gradient.settle()
        if own := [gradient for gradient in trained.gradients() if not gradient.is_empty()]:
            sums = merge_sums([gradient.sums() for gradient in own], own[0].dim)
            # The order of the keys depends on the thread count, and the norm must not.
            summed.append(torch.from_numpy(sums.grads[sums.keys.argsort()]))
            gradients += own
    with torch.no_grad():
        norms = [float(torch.linalg.vector_norm(g, norm_type)) for g in summed if g.numel()]
        total = torch.linalg.vector_norm(torch.tensor([0.0, *norms], device="cpu"), norm_type)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
        factor = max_norm / (float(total) + 1e-6)
        if not factor >= 1:  # as in torch, a NaN norm spreads to every gradient
            for grad in dense:
                grad.mul_(factor)
            for gradient in gradients:
                gradient.scale(factor)
    for reader in (reader for trained in tables for reader in trained.modules_without_stand_in()):
        if reader._watch is not None:
            reader._watch.forget()
    return total
