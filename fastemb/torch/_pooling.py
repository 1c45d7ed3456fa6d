"""Pooling in torch, for the gradients that depend on each key's own row."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad


def pool_by_maximum(rows: Tensor, bounds: Tensor, kept: Tensor | None) -> Tensor:
    """Bag `b` has the `kept` ones of ``rows[bounds[b]:bounds[b + 1]]``."""
    places = torch.arange(rows.shape[0], device="cpu")
    if kept is None:
        return embedding_bag(places, rows, bounds[:-1], mode="max")
    places, rows = (places + 1) * kept, pad(rows, (0, 0, 1, 0))
    return embedding_bag(places, rows, bounds[:-1], mode="max", padding_idx=0)


def pool_by_weights(rows: Tensor, bounds: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """Pool as `Bags` does, with a gradient for `weights`."""
    places = torch.arange(rows.shape[0], device="cpu")
    weights = shares(bounds, weights.float(), combiner)
    return embedding_bag(places, rows, bounds[:-1], mode="sum", per_sample_weights=weights)


def shares(bounds: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """Divide each key's weight by its bag's divisor, differentiably."""
    if combiner == "sum":
        return weights
    bag_of = torch.repeat_interleave(bounds[1:] - bounds[:-1], output_size=weights.shape[0])
    wide = weights.double()  # squares of float32 weights may overflow or vanish
    terms = wide if combiner == "mean" else wide.square()
    totals = wide.new_zeros(bounds.shape[0] - 1).index_add(0, bag_of, terms)
    is_void = totals == 0
    totals = totals.masked_fill(is_void, 1)
    divisors = totals if combiner == "mean" else totals.sqrt()
    return (wide / divisors[bag_of]).masked_fill(is_void[bag_of], 0).to(weights.dtype)


def needs_gradient(weights: Tensor | None) -> bool:
    return weights is not None and weights.requires_grad and torch.is_grad_enabled()
