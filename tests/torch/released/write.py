"""Wrote the files beside it, with fastemb at commit ff631ac. They must load for ever.

Tests import the model and its loop from here, and never write the files again.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fastemb.torch
from fastemb import Collection, Table, optim, policies


def new_model():
    torch.manual_seed(0)
    shared = Table(2, optimizer=optim.Adam(0.1))
    limits = {"admission": policies.MinCount(3), "eviction": policies.LFU(8)}
    tables = {
        "a": Table(2, optimizer=optim.Adagrad(0.1), seed=1, **limits),
        "a.b": Table(2, optimizer=optim.SGD(0.1), seed=2, dtype="bfloat16"),
    }
    features = {"x": "a", "y": "a.b", "z": "a"}
    return nn.ModuleDict(
        {
            "plain": fastemb.torch.Embedding(shared, padding_idx=3),
            "bag": fastemb.torch.EmbeddingBag(shared, mode="sqrtn"),
            "many": fastemb.torch.EmbeddingCollection(Collection(tables, features=features)),
            "frozen": fastemb.torch.Embedding(Table(2, optimizer=optim.SGD(1.0), seed=3)),
            "head": nn.Linear(2, 1),
        }
    )


def new_optimizers(model):
    return torch.optim.Adam(model.parameters(), 0.01), fastemb.torch.Optimizer(model)


def train(model, optimizers, steps):
    for step in steps:
        keys = (torch.arange(12).view(4, 3) * (step + 1)) % 17
        rows = model["plain"](keys) + model["frozen"](keys)
        rows = rows + sum(model["many"]({"x": keys, "y": keys, "z": keys + 1}).values())
        model["head"](rows.sum(1) + model["bag"](keys)).square().mean().backward()
        fastemb.torch.clip_grad_norm_(model, 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def main(folder):
    model = new_model()
    model["frozen"].requires_grad_(False)
    optimizers = new_optimizers(model)
    train(model, optimizers, range(3))
    optimizers[1].param_groups[0]["lr"] = 0.02
    torch.save([part.state_dict() for part in (model, *optimizers)], folder / "states.pt")
    torch.save((model, optimizers), folder / "objects.pt")
    train(model, optimizers, range(3, 6))
    torch.save(model.state_dict(), folder / "three_steps_later.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
