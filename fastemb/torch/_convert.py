"""Swap a model's embeddings for modules over tables."""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn

from fastemb import Table, optim
from fastemb.torch._base import TableModule
from fastemb.torch._embeddings import Embedding, EmbeddingBag, OneTable, fill
from fastemb.torch._torchrec import EmbeddingBagCollection, initializer_of, seed_of

_Model = TypeVar("_Model", bound=nn.Module)
_Held = tuple[str, nn.Module, torch.Tensor]  # a path, the module there, and its tensor
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def convert(model: _Model, *, optimizer: optim.Optimizer | None) -> _Model:
    """Swap every ``nn.Embedding``, ``nn.EmbeddingBag`` and TorchRec ``EmbeddingBagCollection``.

    Each weight becomes a table with keys 0 to n - 1, which then takes any int64. Ties, padding,
    dtype and frozen state are kept, and every table gets a stand-in. If anything cannot be kept,
    a `ValueError` names it and the model is unchanged.

    Parameters
    ----------
    model : torch.nn.Module
        Changed in place. Make its dense optimizer afterwards.
    optimizer : optim.Optimizer or None
        The rule of every table. Without one they are frozen.

    Returns
    -------
    torch.nn.Module
        `model`, or its replacement if it is itself an embedding.

    Examples
    --------
    >>> from torch import nn
    >>> from fastemb import optim
    >>> model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 1))
    >>> model = convert(model, optimizer=optim.Adagrad(0.1))
    >>> len(model[0].table)
    100
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(optimizer, optim.Optimizer | None):
        raise TypeError(
            "optimizer must be a fastemb.optim.Optimizer such as fastemb.optim.Adagrad(0.1), "
            f"got {type(optimizer).__name__}"
        )
    if reasons := list(_refusals(model)):
        raise ValueError(f"cannot convert the model, which is unchanged: {'; '.join(reasons)}")
    replacements = _replacements(model, optimizer)
    if not replacements and not any(isinstance(m, TableModule) for m in model.modules()):
        raise ValueError("model has no nn.Embedding, nn.EmbeddingBag or EmbeddingBagCollection")
    for parent in list(_modules_outside_collections(model)):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
    return cast(_Model, replacements.get(model, model))


def _torchrec_class(name: str) -> Any:
    """Return a class for `isinstance`. A model can hold one only if TorchRec is imported."""
    return getattr(sys.modules.get("torchrec.modules.embedding_modules"), name, ())


def _modules_outside_collections(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, _torchrec_class("EmbeddingBagCollection")):
        yield module
        for child in module.children():
            yield from _modules_outside_collections(child)


def _replacements(model: nn.Module, optimizer: Any) -> dict[Any, nn.Module]:
    collections: list[Any] = [
        m for m in model.modules() if isinstance(m, _torchrec_class("EmbeddingBagCollection"))
    ]
    initializers = {
        collection.embedding_bags[config.name]: initializer_of(config)
        for collection in collections
        for config in collection.embedding_bag_configs()
    }
    tables: dict[torch.Tensor, Table] = {}
    replacements: dict[Any, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, _EMBEDDINGS):
            weight = module.weight
            if weight not in tables:
                tables[weight] = Table(
                    weight.shape[1],
                    optimizer=optimizer,
                    initializer=initializers.get(module),
                    seed=seed_of(path),
                    dtype=_DTYPES.get(weight.dtype, "float32"),
                )
                if not weight.is_meta:
                    fill(tables[weight], weight)
            replacements[module] = _twin_of(module, tables[weight])
    for collection in collections:
        bags = {name: replacements[bag] for name, bag in collection.embedding_bags.items()}
        twin = EmbeddingBagCollection._around(collection, bags)
        replacements[collection] = twin.train(collection.training)
    return replacements


def _twin_of(module: Any, table: Table) -> OneTable:
    twin: OneTable
    options = {"padding_idx": module.padding_idx, "as_parameter": True}
    if isinstance(module, nn.Embedding):
        twin = Embedding(table, **options)
        twin._reads_padding_row = module.padding_idx is not None and not module.weight.is_meta
    else:
        last = module.include_last_offset
        twin = EmbeddingBag(table, mode=module.mode, include_last_offset=last, **options)
    twin.num_embeddings = module.num_embeddings  # models read it, though it limits nothing
    twin.requires_grad_(module.weight.requires_grad and table.optimizer is not None)
    return twin.to(module.weight.dtype).train(module.training)


def _refusals(model: nn.Module) -> Iterator[str]:
    """Name everything that a table could not keep."""
    held = list(_held_tensors(model))
    collection_class = _torchrec_class("EmbeddingBagCollection")
    for path, module in model.named_modules():
        name = repr(path) if path else "the model"
        if isinstance(module, nn.parallel.DistributedDataParallel):
            yield f"{name} is a DistributedDataParallel, so convert before wrapping"
        if isinstance(module, _torchrec_class("EmbeddingBagCollectionInterface")) and not any(
            isinstance(part, collection_class) for part in module.modules()
        ):
            yield f"{name} is a {type(module).__name__}, not a plain EmbeddingBagCollection"
        if not isinstance(module, (*_EMBEDDINGS, collection_class)):
            continue
        if type(module) not in (*_EMBEDDINGS, collection_class):
            yield f"{name} is a {type(module).__name__}, whose own behaviour would be lost"
        elif any(getattr(module, hooks) for hooks in _HOOKS):
            yield f"{name} has hooks, so register them after converting"
        elif isinstance(module, _EMBEDDINGS):
            yield from (f"{name} {reason}" for reason in _weight_refusals(module, held))


def _weight_refusals(module: Any, held: list[_Held]) -> Iterator[str]:
    weight = module.weight
    if module.max_norm is not None:
        yield "has max_norm"
    if module.scale_grad_by_freq:
        yield "has scale_grad_by_freq"
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        yield "has hooks on its weight"
    if extra := [key for key in module.state_dict() if key != "weight"]:
        yield f"also holds {extra}"
    for path, holder, tensor in held:
        is_kept = tensor is weight and isinstance(holder, _EMBEDDINGS)
        if not is_kept and _overlap(tensor, weight):
            yield f"has its weight tied to {path!r}, of a {type(holder).__name__}"
    if weight.is_meta:
        return
    if weight.device.type != "cpu":
        yield f"is on {weight.device}, but tables live in CPU memory"
    elif not weight.isfinite().all():
        yield "has a weight that is NaN or infinite"
    elif weight.dtype == torch.float64 and not torch.equal(weight.float().double(), weight):
        yield "has float64 weights that float32 would round, so call .float() first"


def _held_tensors(model: nn.Module) -> Iterator[_Held]:
    for path, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(tensor, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), module, tensor


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Weights may be separate slices of one buffer, so sharing a storage is not enough."""
    one, other = _addresses(first), _addresses(second)
    return first is second or max(one.start, other.start) < min(one.stop, other.stop)


def _addresses(tensor: torch.Tensor) -> range:
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return range(0)
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
