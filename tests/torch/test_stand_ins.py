"""What a stand-in adds to a module."""

import contextlib

import numba
import pytest

from fastemb import Bags, Collection, optim, policies
from tests.torch.helpers import (
    as_handle,
    assert_close,
    assert_same_state,
    column,
    ft,
    ids,
    random_table,
    torch,
    zero_table,
)

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def small_model(table=None, **options):
    torch.manual_seed(0)
    table = zero_table() if table is None else table
    return nn.Sequential(ft.Embedding(table, **options), nn.Linear(table.dim, 2))


@pytest.mark.parametrize("wrap", [lambda table: table, as_handle])
@pytest.mark.parametrize("sums_first", [True, False])
def test_a_dense_optimizer_that_holds_a_stand_in_changes_no_bit(wrap, sums_first):
    models = []
    for is_held in True, False:
        rule = optim.Adagrad(0.1, use_gradient_accumulation=sums_first)
        table = random_table(rule, admission=policies.MinCount(3))
        models.append(model := small_model(wrap(table)))
        dense = torch.optim.AdamW((model if is_held else model[1]).parameters(), 0.1)
        optimizers = dense, ft.Optimizer(model)
        for step in range(5):
            for keys in ids(1, 1, step), ids(step, 7, 1):
                model(keys).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    assert 1 < len(table) < 6
    assert_same_state(*models)


def test_a_table_has_one_stand_in_with_the_norm_of_its_summed_gradient():
    table, other = zero_table(), zero_table()
    collection = Collection({"a.b": table, "a_b": other}, features={"x": "a.b", "y": "a.b"})
    many = ft.EmbeddingCollection(collection)
    model = nn.ModuleList([ft.Embedding(table), many])
    sum([model[0](ids(1, 2)), *many({"x": ids(1, 2), "y": ids(1, 1)}).values()]).sum().backward()
    shared, unused = model.parameters()
    assert (shared.grad.norm().item(), unused.grad) == (pytest.approx(20**0.5), None)
    assert not any("weight" in name for name in model.state_dict())


def test_each_norm_follows_its_own_table_when_several_were_measured_at_once():
    many = ft.EmbeddingCollection(Collection({"a": zero_table(), "b": zero_table()}))
    a, b = many.parameters()
    sum(many({"a": ids(1, 2), "b": ids(1, 1)}).values()).sum().backward()
    assert a.grad.norm().item() == pytest.approx(2**0.5)
    a.grad.mul_(2)
    many({"b": ids(1)})["b"].sum().backward()
    assert b.grad.norm().item() == 3
    many({"a": ids(1)})["a"].sum().backward()
    with torch.inference_mode():
        assert a.grad.norm().item() == pytest.approx(13**0.5)
    assert a.grad.mul_(2).norm().item() == pytest.approx(52**0.5)


def test_clipping_gives_the_same_bits_at_any_thread_count():
    keys, models = torch.randint(2**15, (2**16,)), []
    most = numba.get_num_threads()
    for threads in 1, most:
        numba.set_num_threads(threads)
        models.append(model := small_model(random_table()))
        model(keys).square().sum().backward()
        ft.clip_grad_norm_(model, 10.0)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        ft.Optimizer(model).step()
    assert_same_state(*models)


@pytest.mark.parametrize("check_finite", [True, False])
def test_a_nan_is_refused_after_its_norm_was_read_unless_the_table_allows_it(check_finite):
    module = ft.Embedding(zero_table(check_finite=check_finite))
    module(ids(4, 5)).backward(torch.tensor([[1], [torch.nan]]))
    assert next(module.parameters()).grad.isnan().all()
    refusal = pytest.raises(ValueError, match="key 5 in the table is nan")
    with refusal if check_finite else contextlib.nullcontext():
        ft.Optimizer(module).step()
    assert len(module.table) == (0 if check_finite else 2)


def test_like_a_weight_a_table_with_no_gradient_sits_the_step_out():
    tables = zero_table(), as_handle(zero_table())
    ft.Optimizer([ft.Embedding(table) for table in tables]).step()
    assert [table.step for table in tables] == [0, 1]  # other trainers may wait for a handle


def test_taking_the_optimizer_away_freezes_the_table():
    model = small_model()
    optimizer = ft.Optimizer(model)
    for rule in optim.SGD(1.0), None:
        model[0].table.optimizer = rule
        optimizer.zero_grad()
        model(ids(1)).sum().backward()
        optimizer.step()
    assert model[0].table.step == 1 and not model[0](ids(1)).requires_grad


@pytest.mark.parametrize("missing", ["zeros", "error"])
def test_missing_is_that_of_lookup(missing):
    table = random_table()
    table.assign([1], [[1, 2, 3, 4]])
    many = ft.EmbeddingCollection(Collection({"a": table}), missing=missing)
    plain, bag = ft.Embedding(table, missing=missing), ft.EmbeddingBag(table, missing=missing)
    for call in plain, lambda keys: bag(keys[:, None]), lambda keys: many({"a": keys})["a"]:
        assert call(ids(1)).tolist() == [[1, 2, 3, 4]]
        if missing == "zeros":
            assert call(ids(2)).tolist() == [[0] * 4]
        else:
            with pytest.raises(KeyError, match="2"):
                call(ids(2))


PADDED = ids(1, 2, 0, 1).view(2, 2)
MAKE_BAGS = [
    lambda w, **options: Bags([1, 2, 1], [0, 2, 3], weights=w, **options),
    lambda w, **options: Bags.from_lengths([1, 2, 1], [2, 1], weights=w, **options),
    lambda w, **options: Bags.from_lists([[1, 2], [1]], weights=w, **options),
    lambda w, **options: Bags.from_padded(
        PADDED, mask=PADDED != 0, weights=w[ids(0, 1, 1, 2).view(2, 2)], **options
    ),
]


def test_bags_stay_frozen():
    bags = Bags([1], [0, 1])
    for name, value in ("keys", [2]), ("weights", [1.0]), ("combiner", "mean"), ("other", 1):
        with pytest.raises(AttributeError, match=name):
            setattr(bags, name, value)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("make", MAKE_BAGS)
def test_the_weights_of_bags_get_their_gradient(combiner, make):
    many = ft.EmbeddingCollection(Collection({"a": random_table()}))
    bag = ft.EmbeddingBag(random_table(), mode=combiner)
    ours, expected = (torch.tensor([0.5, 2, 1], requires_grad=True) for _ in range(2))
    bags = make(ours, combiner=combiner)
    many({"a": bags})["a"].square().sum().backward()
    bag(ids(1, 2, 1), ids(0, 2), expected).square().sum().backward()
    ft.Optimizer([many, bag]).step()
    assert_close(ours.grad, expected.grad)
    assert_close(many.state_dict()["a.values"], bag.state_dict()["values"])


def test_a_constant_adds_no_parameter_and_takes_no_optimizer():
    constant = ft.Embedding(table := zero_table(None), as_parameter=False)
    assert not list(constant.parameters()) and not constant(ids(1)).requires_grad
    table.optimizer = optim.SGD(1.0)
    for attempt in lambda: constant(ids(1)), lambda: ft.Embedding(table, as_parameter=False):
        with pytest.raises(ValueError, match="makes a constant"):
            attempt()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_each_optimizer_may_step_and_zero_before_the_next(set_to_none, order):
    model = small_model()
    nn.init.ones_(model[1].weight)
    optimizers = torch.optim.SGD(model.parameters(), 0), ft.Optimizer(model)
    for _ in range(3):
        model(ids(1)).sum().backward()
        for optimizer in optimizers[::order]:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert column(model[0].table, [1]) == [-6]
