"""PyTorch modules over tables, and the optimizer that steps them."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "fastemb.torch needs PyTorch: pip install 'fastemb[torch]'", name="torch"
    ) from _error

from fastemb.torch._clipping import clip_grad_norm_
from fastemb.torch._modules import Embedding, EmbeddingBag, EmbeddingCollection
from fastemb.torch._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "Optimizer", "clip_grad_norm_"]

for _class in (Embedding, EmbeddingBag, EmbeddingCollection, Optimizer):
    _class.__module__ = __name__  # pickles then name the public module
