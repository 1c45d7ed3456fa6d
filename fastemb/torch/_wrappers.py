"""Meet the torch modules that wrap a model and know only its parameters."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from fastemb import FastembError
from fastemb.torch._base import trained_tables
from fastemb.torch._distributed import replicate_tables


def on_new_submodule(parent: torch.nn.Module, name: str, model: Any) -> None:
    """Torch calls this for every new submodule. It is the only notice that a model is wrapped."""
    if name != "module" or model is None:
        return
    if isinstance(parent, DistributedDataParallel):
        replicate_tables(parent, model)
    elif isinstance(parent, AveragedModel):
        _refuse_averaging(model)


def _refuse_averaging(model: torch.nn.Module) -> None:
    if names := [trained.name for trained in trained_tables(model) if not trained.is_frozen()]:
        raise FastembError(
            f"AveragedModel cannot average the tables {names}, whose rows are not parameters; "
            "average only the dense modules"
        )
