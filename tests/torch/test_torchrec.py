"""EmbeddingBagCollection beside TorchRec's."""

import copy
import functools

import pytest

from examples._data import COUNT_COLUMNS, read_criteo
from fastemb import optim
from tests.test_examples import CRITEO, DATA
from tests.torch.helpers import ROWS, SGD, assert_close, ft, ids, torch

torchrec = pytest.importorskip("torchrec")
Config, Jagged = torchrec.EmbeddingBagConfig, torchrec.KeyedJaggedTensor
pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastemb")
FEATURES = ["seen", "unused", "users", "shown"]


def configs(pooling=torchrec.PoolingType.MEAN):
    return [
        Config(ROWS, 4, "films", feature_names=["shown", "seen"], pooling=pooling),
        Config(ROWS, 3, "users"),
        Config(ROWS, 17, "topics", feature_names=["seen"]),
    ]


def draw(size, weights=None, longest=3):
    lengths = torch.randint(longest + 1, (len(FEATURES) * size,), dtype=torch.int32)
    values = torch.randint(ROWS, (int(lengths.sum()),))
    if weights is not None:
        weights = torch.rand(values.shape, requires_grad=weights == "learned")
    if size % 2:
        return Jagged(FEATURES, values.int(), weights, lengths=lengths)
    return Jagged(FEATURES, values, weights, offsets=torch.cat([ids(0), lengths.cumsum(0)]))


def twins(is_weighted=False):
    torch.manual_seed(0)
    tables = configs(torchrec.PoolingType.SUM) if is_weighted else configs()
    theirs = torchrec.EmbeddingBagCollection(tables, is_weighted)
    ours = ft.EmbeddingBagCollection(tables, optimizer=optim.SGD(0.1), is_weighted=is_weighted)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_train_alike(ours, theirs, batches, run=None):
    optimizers = ft.Optimizer(ours), torch.optim.SGD(theirs.parameters(), 0.1)
    for features in batches:
        results, weights = [], features.weights_or_none()
        for module, call, optimizer in zip(
            (ours, theirs), (ours if run is None else run, theirs), optimizers, strict=True
        ):
            optimizer.zero_grad()
            pooled = call(features)
            (pooled.values() - 1).square().sum().backward()
            norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 10)
            optimizer.step()
            results.append([pooled.to_dict(), norm, None if weights is None else weights.grad])
            if weights is not None:
                weights.grad = None
        assert_close(*results)
        assert list(results[0][0]) == list(results[1][0])
    for name, bag in theirs.embedding_bags.items():
        assert_close(ours.state_dict()[f"embedding_bags.{name}.values"], bag.weight.detach())


@pytest.mark.parametrize("weights", [None, "fixed", "learned"])
def test_it_trains_as_torchrec_does(weights):
    ours, theirs = twins(weights is not None)
    assert_train_alike(ours, theirs, [draw(size, weights) for size in (5, 8, 1, 2, 64)])


@pytest.mark.parametrize(
    ("grad", "weight", "factor"),
    [(torch.nan, None, 1), (2.0**32, None, 1), (2.0**30, 4.0, 1), (2.0**30, None, 4)],
)
def test_one_bad_gradient_among_the_columns_steps_no_table(grad, weight, factor):
    module, _ = twins(weight is not None)
    weights = None if weight is None else torch.full((4,), weight)
    pooled = module(Jagged(FEATURES, ids(1, 2, 3, 4), weights, lengths=ids(1, 1, 1, 1))).values()
    grads = torch.ones_like(pooled)
    grads[0, -1] = grad
    pooled.backward(grads)
    for stand_in in module.parameters():
        stand_in.gradient.scale(factor)  # as a GradScaler does, with no sums taken
    with pytest.raises(ValueError, match=r"key 1 in the table .*topics.* must be below 2\*\*32"):
        ft.Optimizer(module).step()
    assert [bag.table.step for bag in module.embedding_bags.values()] == [0, 0, 0]


def test_bags_of_one_key_and_a_frozen_table():
    ours, theirs = twins()
    for module in ours, theirs:
        module.embedding_bags["users"].requires_grad_(False)
    ones = torch.ones(24, dtype=torch.int64)
    assert_train_alike(ours, theirs, [Jagged(FEATURES, torch.randint(9, (24,)), lengths=ones)])


def test_features_with_batch_sizes_of_their_own():
    inverse = ["seen", "users", "shown"], ids(0, 1, 0, 0, 0, 0, 1, 1, 0).view(3, 3)
    features = Jagged(
        inverse[0],
        torch.arange(7),
        lengths=ids(2, 1, 1, 0, 3),
        stride_per_key_per_rank=[[2], [1], [2]],
        inverse_indices=inverse,
    )
    assert_train_alike(*twins(), [features])


def test_each_table_may_have_its_own_missing():
    module = ft.EmbeddingBagCollection(configs(), optimizer=SGD, missing="zeros")
    features = Jagged(FEATURES, torch.arange(4), lengths=ids(1, 1, 1, 1))
    assert not module(features).values().any()
    module.embedding_bags["users"].missing = "init"
    assert [name for name, rows in module(features).to_dict().items() if rows.any()] == ["users"]


def test_it_compiles_to_one_graph():
    ours, theirs = twins()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_train_alike(ours, theirs, [draw(5), draw(7)], compiled)


def test_first_values_follow_the_config():
    ranged = Config(4, 64, "ranged", weight_init_min=2.0, weight_init_max=3.0)
    custom = Config(4, 2, "custom", init_fn=functools.partial(torch.nn.init.constant_, val=7))
    half = Config(100, 64, "small", data_type=torchrec.DataType.FP16)
    module = ft.EmbeddingBagCollection([ranged, custom, half], optimizer=SGD)
    rows = module(Jagged(["ranged", "custom", "small"], ids(2**62, 3, -1), lengths=ids(1, 1, 1)))
    assert 2 <= rows["ranged"].min() < 2.2 and 2.8 < rows["ranged"].max() < 3
    assert rows["custom"].tolist() == [[7, 7]] and 0.08 < rows["small"].abs().max() < 0.1001
    assert torch.equal(rows["small"], rows["small"].half().float())


def test_a_module_on_the_meta_device_converts_to_empty_tables():
    meta = torchrec.EmbeddingBagCollection(configs(), device=torch.device("meta"))
    module = ft.convert(meta, optimizer=SGD)
    assert [len(bag.table) for bag in module.embedding_bags.values()] == [0, 0, 0]
    assert 0 < module(draw(8))["shown"].abs().max() <= ROWS**-0.5


def test_copies_and_the_plain_twin_read_the_same():
    ours, _ = twins()
    for bag in ours.embedding_bags.values():
        bag.missing = "zeros"
    plain = ft.to_plain(ours)
    assert type(plain) is torchrec.EmbeddingBagCollection
    features = draw(6)
    for twin in plain, copy.deepcopy(ours):
        assert_close(twin(features).to_dict(), ours(features).to_dict())


def call_with(lengths, values=4, names=FEATURES, **options):
    module = ft.EmbeddingBagCollection(configs(), optimizer=SGD, is_weighted="weights" in options)
    module(Jagged(names, torch.arange(values), lengths=ids(*lengths), **options))


def make_with(**settings):
    ft.EmbeddingBagCollection([Config(4, 2, "a"), Config(4, 2, **settings)], optimizer=SGD)


def convert_a_fused_module():
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    fused = FusedEmbeddingBagCollection(
        [Config(4, 4, "a", feature_names=["a"])], torch.optim.SGD, {}
    )
    ft.convert(torch.nn.Sequential(fused, torch.nn.Embedding(1, 1)), optimizer=SGD)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: call_with([1, 1, 1, 2]), ValueError, "add up to the number of keys, 4"),
        (lambda: call_with([5, -3, 1, 1]), ValueError, "must be from 0"),
        (lambda: call_with([2**62] * 4, values=0), ValueError, "must be from 0"),
        (lambda: call_with([1, 1, 1, 1, 0]), ValueError, "5 bags"),
        (lambda: call_with([2, 2], names=FEATURES[:2]), KeyError, "lacks 'shown'"),
        (lambda: call_with([1] * 4, weights=None), ValueError, "no weights"),
        (lambda: call_with([1] * 4, weights=torch.ones(3)), ValueError, "weights must have shape"),
        (lambda: call_with([1] * 4, weights=torch.ones(4) / 0), ValueError, "finite"),
        (lambda: twins()[0]({"seen": ids(1)}), TypeError, "KeyedJaggedTensor"),
        (lambda: make_with(name="items"), ValueError, "not 'items'"),
        (lambda: make_with(name="a"), ValueError, "distinct names"),
        (lambda: make_with(name="b", pooling=torchrec.PoolingType.NONE), ValueError, "'b' has"),
        (lambda: make_with(name="b", data_type=torchrec.DataType.INT8), ValueError, "'b' has"),
        (lambda: ft.EmbeddingBagCollection([3], optimizer=SGD), TypeError, "EmbeddingBagConfig"),
        (convert_a_fused_module, ValueError, "'0' is a FusedEmbeddingBagCollection"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_the_dlrm_of_torchrec_keeps_its_losses_on_criteo():
    from torchrec.models.dlrm import DLRM

    if not (DATA / CRITEO).exists():
        pytest.skip(f"the data file {CRITEO} is absent")
    labels, counts, keys = map(torch.from_numpy, read_criteo(DATA / CRITEO)[0])
    rows, names = keys[:, COUNT_COLUMNS:] % 1000, [f"category{n}" for n in range(26)]
    torch.manual_seed(0)
    tables = torchrec.EmbeddingBagCollection([Config(1000, 8, name) for name in names])
    original = DLRM(tables, COUNT_COLUMNS, [16, 8], [32, 1])
    converted = ft.convert(copy.deepcopy(original), optimizer=optim.Adagrad(0.05))
    assert isinstance(converted.sparse_arch.embedding_bag_collection, ft.EmbeddingBagCollection)

    def losses(model, wrap):
        optimizer = wrap(torch.optim.Adagrad(model.parameters(), 0.05, 0, 0, 0.1))
        for batch in torch.arange(len(labels)).split(250):
            values = rows[batch].T.flatten()
            logits = model(counts[batch], Jagged(names, values, lengths=torch.ones_like(values)))
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels[batch])
            optimizer.zero_grad()
            (loss * len(batch)).backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(original, lambda dense: dense))
    actual = list(losses(converted, lambda dense: ft.Optimizer(converted, dense=dense)))
    assert actual == pytest.approx(expected, abs=1e-4)
    assert sum(actual[-8:]) / 8 < 0.53  # the click rate alone gives 0.536
