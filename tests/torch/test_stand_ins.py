"""What a stand-in adds to a module, and what is said when a table without one is missed."""

import warnings

import numba
import pytest

from fastemb import Bags, Collection, optim, policies
from tests.torch.helpers import (
    Handle,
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


@pytest.mark.parametrize("wrap", [lambda table: table, Handle])
@pytest.mark.parametrize("sums_first", [True, False])
def test_a_stand_in_changes_no_bit_even_in_a_dense_optimizer(wrap, sums_first):
    models = []
    for as_parameter in True, False:
        rule = optim.Adagrad(0.1, use_gradient_accumulation=sums_first)
        table = random_table(rule, admission=policies.MinCount(3))
        models.append(model := small_model(wrap(table), as_parameter=as_parameter))
        optimizers = torch.optim.AdamW(model.parameters(), 0.1), ft.Optimizer(model)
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
    many = ft.EmbeddingCollection(collection, as_parameter=True)
    model = nn.ModuleList([ft.Embedding(table, as_parameter=True), many])
    sum([model[0](ids(1, 2)), *many({"x": ids(1, 2), "y": ids(1, 1)}).values()]).sum().backward()
    shared, unused = model.parameters()
    assert (shared.grad.norm().item(), unused.grad) == (pytest.approx(20**0.5), None)
    assert not any("stand_in" in name for name in model.state_dict())


def test_clipping_gives_the_same_bits_at_any_thread_count():
    keys, models = torch.randint(2**15, (2**16,)), []
    most = numba.get_num_threads()
    for threads in 1, most:
        numba.set_num_threads(threads)
        models.append(model := small_model(random_table(), as_parameter=True))
        model(keys).square().sum().backward()
        ft.clip_grad_norm_(model, 10.0)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        ft.Optimizer(model).step()
    assert_same_state(*models)


@pytest.mark.parametrize("check_finite", [True, False])
def test_a_nan_is_refused_after_its_norm_was_read_unless_the_table_allows_it(check_finite):
    module = ft.Embedding(zero_table(check_finite=check_finite), as_parameter=True)
    module(ids(4, 5)).backward(torch.tensor([[1], [torch.nan]]))
    assert module.stand_in.grad.isnan().all()
    refusal = pytest.raises(ValueError, match="key 5 in the table is nan")
    with refusal if check_finite else pytest.warns(RuntimeWarning, match="NaN"):
        ft.Optimizer(module).step()
    assert len(module.table) == (0 if check_finite else 2)


def test_like_a_weight_a_table_with_no_gradient_sits_the_step_out():
    tables = zero_table(), Handle(zero_table())
    ft.Optimizer([ft.Embedding(table, as_parameter=True) for table in tables]).step()
    assert [table.step for table in tables] == [0, 1]  # other trainers may wait for a handle


@pytest.mark.parametrize("as_parameter", [False, True])
def test_taking_the_optimizer_away_freezes_the_table(as_parameter):
    model = small_model(as_parameter=as_parameter)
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
    many = ft.EmbeddingCollection(Collection({"a": random_table()}), as_parameter=True)
    bag = ft.EmbeddingBag(random_table(), mode=combiner, as_parameter=True)
    ours, expected = (torch.tensor([0.5, 2, 1], requires_grad=True) for _ in range(2))
    bags = make(ours, combiner=combiner)
    many({"a": bags})["a"].square().sum().backward()
    bag(ids(1, 2, 1), ids(0, 2), expected).square().sum().backward()
    ft.Optimizer([many, bag]).step()
    assert_close(ours.grad, expected.grad)
    assert_close(many.state_dict()["a.values"], bag.state_dict()["values"])
    with pytest.warns(UserWarning, match="as_parameter=True"):
        ft.EmbeddingCollection(many.collection)({"a": bags})


def freeze(model):
    model.requires_grad_(False)


def zero_grad(model):
    model.zero_grad()
    (0 * model(ids(2))).sum().backward()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


@pytest.mark.parametrize(
    ("habit", "message"), [(freeze, "frozen"), (zero_grad, "zero_grad"), (clip, "clipped")]
)
def test_without_a_stand_in_the_table_is_missed_with_one_warning(habit, message):
    model = small_model()
    nn.init.ones_(model[1].weight)
    optimizer = ft.Optimizer(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            model(ids(1)).sum().backward()
            habit(model)
            optimizer.step()
    (warning,) = caught
    assert message in str(warning.message) and "as_parameter=True" in str(warning.message)
    assert column(model[0].table, [1]) == [-6]


def test_without_a_stand_in_a_grad_scaler_on_the_dense_optimizer_warns():
    model, scaler = small_model(), torch.amp.GradScaler("cpu")
    dense, sparse = torch.optim.SGD(model.parameters(), 0.1), ft.Optimizer(model)
    scaler.scale(model(ids(1)).sum()).backward()
    scaler.step(dense)
    with pytest.warns(UserWarning, match="unscaled"):
        sparse.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_without_a_stand_in_a_right_loop_is_silent(set_to_none):
    model = small_model()
    optimizers = torch.optim.Adam(model.parameters()), ft.Optimizer(model)
    for _ in range(3):
        for _ in range(8):
            model(ids(1)).sum().backward()
        ft.clip_grad_norm_(model, 0.01)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert model[0].table.step == 3


def test_without_a_stand_in_a_forgotten_optimizer_warns_within_a_few_steps():
    model = small_model()
    with pytest.warns(UserWarning, match="nothing steps it") as caught:
        for _ in range(3):
            model(ids(1)).sum().backward()
    assert len(caught) == 1
