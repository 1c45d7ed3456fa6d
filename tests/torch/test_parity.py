"""The modules beside torch's own, from the same rows and on the same batches."""

import numpy as np
import pytest

from fastemb import optim
from tests.torch.helpers import (
    DIM,
    ROWS,
    as_key,
    assert_close,
    column,
    ft,
    ids,
    random_table,
    torch,
    weight_of,
    zero_table,
)

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
PADDING = 3
RULES = {
    "SGD": (optim.SGD(0.05), lambda p: torch.optim.SGD(p, 0.05)),
    "Adagrad": (
        optim.Adagrad(0.05),
        lambda p: torch.optim.Adagrad(p, 0.05, initial_accumulator_value=0.1),
    ),
    "SparseAdam": (optim.Adam(0.01), lambda p: torch.optim.SparseAdam(p, 0.01)),
}


class Twins:
    """One of our modules and torch's, with their optimizers."""

    def __init__(self, kind, rule="SGD", *, padded=False, sparse=True, **options):
        ours, theirs = RULES[rule]
        self.table, self.padded = random_table(ours), padded
        padding, key = (PADDING, as_key(PADDING)) if padded else (None, None)
        self.ours = getattr(ft, kind)(self.table, padding_idx=key, **options)
        self.theirs = getattr(nn, kind).from_pretrained(
            self.rows(), freeze=False, sparse=sparse, padding_idx=padding, **options
        )
        self.optimizers = ft.Optimizer(self.ours), theirs(self.theirs.parameters())
        torch.manual_seed(0)

    def rows(self):
        weight = weight_of(self.table)
        if self.padded:
            weight[PADDING] = 0
        return weight

    def backward(self, rows, *offsets, weights=None):
        outputs, weight_grads = [], []
        for module, keys in (self.ours, as_key(rows)), (self.theirs, rows):
            own = (
                None if weights is None else weights.detach().requires_grad_(weights.requires_grad)
            )
            extra = {} if own is None else {"per_sample_weights": own}
            outputs.append(module(keys, *offsets, **extra))
            if len(outputs) == 1:
                target = torch.randn(outputs[0].shape)
            ((outputs[-1] - target) ** 2 / 2).sum().backward()
            weight_grads.append(None if own is None else own.grad)
        assert_close(*outputs)
        assert_close(*weight_grads)

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def check(self, steps):
        assert_close(self.rows(), self.theirs.weight.detach())
        assert self.table.step == steps
        assert not (self.padded and self.table.contains(as_key(PADDING)))


def ragged(include_last_offset=False):
    offsets = torch.cat([ids(0), torch.randint(0, 4, (6,)).cumsum(0)])
    rows = torch.randint(ROWS, (int(offsets[-1]),))
    return rows, offsets if include_last_offset else offsets[:-1]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("padded", [False, True])
def test_embedding_matches_torch_over_100_steps(rule, padded):
    twins = Twins("Embedding", rule, padded=padded)
    for step in range(100):
        twins.backward(torch.randint(ROWS, [(9,), (3, 4), (2, 2, 3)][step % 3]))
        twins.step()
    twins.check(100)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(("padded", "last"), [(False, False), (True, True)])
def test_embedding_bag_matches_torch_over_100_steps(rule, mode, padded, last):
    twins = Twins("EmbeddingBag", rule, mode=mode, padded=padded, include_last_offset=last)
    for step in range(100):
        twins.backward(*(ragged(last) if step % 2 else [torch.randint(ROWS, (4, 3))]))
        twins.step()
    twins.check(100)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_per_sample_weights_and_their_gradient_match_torch(padded, learned):
    twins = Twins("EmbeddingBag", "Adagrad", mode="sum", padded=padded)
    for step in range(30):
        batch = ragged() if step % 2 else [torch.randint(ROWS, (4, 3))]
        twins.backward(*batch, weights=torch.randn(batch[0].shape, requires_grad=learned))
        twins.step()
    twins.check(30)


@pytest.mark.parametrize("padded", [False, True])
def test_max_matches_torch(padded):
    twins = Twins("EmbeddingBag", mode="max", padded=padded, sparse=False)
    for _ in range(30):
        twins.backward(*ragged())
        twins.step()
    twins.check(30)


@pytest.mark.parametrize("mode", ["mean", "sqrtn"])
def test_learned_weights_follow_the_formula_of_bags(mode):
    keys, offsets = ids(1, 2, 3, 4, 5), ids(0, 3, 3)  # an empty bag, then one whose divisor is 0
    weights = torch.tensor([0.5, 2, 1, 0, 0], requires_grad=True)
    bag = ft.EmbeddingBag(random_table(), mode=mode)
    pooled = bag(keys, offsets, weights)
    assert_close(pooled, bag(keys, offsets, weights.detach()))
    pooled.sum().backward()
    plain = weights.detach()[:3].requires_grad_()
    divisor = plain.sum() if mode == "mean" else plain.norm()
    (plain @ torch.from_numpy(bag.table.lookup([1, 2, 3])) / divisor).sum().backward()
    assert_close(weights.grad, torch.cat([plain.grad, torch.zeros(2)]))


def test_jagged_input_matches_offsets():
    bag, keys, weights = ft.EmbeddingBag(random_table(), mode="sum"), ids(5, 6, 7), torch.rand(3)
    nested = [torch.nested.nested_tensor_from_jagged(v, ids(0, 2, 2, 3)) for v in (keys, weights)]
    expected = bag(keys, ids(0, 2, 2), weights)
    assert torch.equal(bag(nested[0], per_sample_weights=nested[1]), expected)


@pytest.mark.parametrize("rule", RULES)
def test_several_backward_calls_make_one_step(rule):
    twins = Twins("EmbeddingBag", rule)
    for _ in range(10):
        for _ in range(3):
            twins.backward(*ragged())
        twins.step()
    twins.check(10)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.StepLR(o, 3, 0.5),
        lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: step / 6),
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.2, 13, cycle_momentum=False),
    ],
)
def test_schedulers_drive_the_rate(schedule):
    twins = Twins("Embedding", "Adagrad")
    schedulers = [schedule(optimizer) for optimizer in twins.optimizers]
    for _ in range(12):
        twins.backward(torch.randint(ROWS, (9,)))
        twins.step()
        for scheduler in schedulers:
            scheduler.step()
    twins.check(12)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
@pytest.mark.parametrize("max_norm", [0.5, 1e4])
def test_clipping_matches_torch_on_a_dense_embedding(norm_type, max_norm):
    twins = Twins("EmbeddingBag", sparse=False)
    models = [nn.ModuleList([bag, nn.Linear(DIM, 1)]) for bag in (twins.ours, twins.theirs)]
    for _ in range(5):
        twins.backward(*ragged())
        twins.backward(*ragged())
        dense_grad = torch.randn(1, DIM)
        for model in models:
            model[1].weight.grad = dense_grad.clone()
        norm = ft.clip_grad_norm_(models[0], max_norm, norm_type=norm_type)
        assert_close(norm, nn.utils.clip_grad_norm_(models[1].parameters(), max_norm, norm_type))
        assert_close(*(model[1].weight.grad for model in models))
        twins.step()
    twins.check(5)


def test_a_tiny_gradient_matches_torch_with_its_adagrad_settings():
    ours = ft.Embedding(zero_table(optim.Adagrad(0.1, initial_accumulator=0)))
    theirs = nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False)
    pairs = (ours, ft.Optimizer(ours)), (theirs, torch.optim.Adagrad(theirs.parameters(), 0.1))
    for module, optimizer in pairs:
        (module(ids(0)) * 1e-9).sum().backward()
        optimizer.step()
    np.testing.assert_allclose(column(ours.table, [0]), theirs.weight.item(), rtol=1e-6)
