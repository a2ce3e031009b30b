import numpy as np
import pyarrow as pa
import pytest
import torch

from ctrforge.engines.embedded.forward import forward
from ctrforge.engines.embedded.randomness import DropoutMask
from ctrforge.graph import (
    batch_norm,
    cross,
    embedding,
    flatten,
    fused_mlp,
    linear,
    reduce_sum,
    softmax,
    weight_multiply,
)
from ctrforge.graph.declare import declare
from ctrforge.graph.layers.base import LAYER_TYPES
from ctrforge.graph.layers.elementwise import PReLU_Dice
from ctrforge.graph.layers.losses import EntireSpaceLoss
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import TableRows
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import as_batch, make_network, make_schema, random_table, save_network
from tests.support.oracle import Oracle

both_paths = pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])


def test_the_cases_use_every_layer():
    graphs = [declared_case(name, 0.5)[0].graph for name in CASES]
    used = {type(node.layer) for g in graphs for node in [*g.tables, *g.nodes]}
    # Dice has the next test, and test_losses.py holds ESMM's loss to its formula on both paths.
    assert {*used, PReLU_Dice, EntireSpaceLoss} == set(LAYER_TYPES.values())


def test_dice_follows_each_value_to_its_own_row_only():
    def dice(x):
        p = 1 / (1 + np.exp((x.mean(0) - x) / np.sqrt(x.var(0) + 0.01)))
        return p * x + (1 - p) * 0.2 * x

    x = np.random.default_rng(0).standard_normal((6, 3))
    tensor = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    (result,) = forward(PReLU_Dice(0.2, 0.01), [tensor])
    result.sum().backward()
    own_slopes = [
        (dice(x + nudge[:, None]) - dice(x))[row] / 1e-7 for row, nudge in enumerate(1e-7 * np.eye(6))
    ]
    np.testing.assert_allclose(result.detach(), dice(x), atol=1e-6)
    np.testing.assert_allclose(tensor.grad, own_slopes, atol=1e-5)


@both_paths
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_scores_equal_numpy_on_the_saved_files(name, tuned, tmp_path):
    declared, schema = declared_case(name, 0.3)
    network = make_network(declared, tuned)
    for seed in range(5):
        network.train(as_batch(random_table(schema, 5, seed), declared.schema), 0.05)
    unseen = random_table(schema, 61, seed=99)
    expected, _ = Oracle(save_network(network, declared.schema, tmp_path)).run(unseen, declared.schema)
    np.testing.assert_allclose(network.scores(as_batch(unseen, declared.schema)), expected, atol=2e-6)


@both_paths
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_gradients_equal_numerical_ones(name, tuned, tmp_path):
    declared, schema = declared_case(name, 0)
    table = random_table(schema, 9)
    network, batch = make_network(declared, tuned, Optimizer("sgd")), as_batch(table, declared.schema)
    network.train(batch, 0.5)
    before = Oracle(save_network(network, declared.schema, tmp_path))
    loss = network.train(batch, 1.0)
    after = Oracle(save_network(network, declared.schema, tmp_path))

    def loss_at(change):
        return before.run(table, declared.schema, before.parameters + change, training=True)[1]

    numerical = [(loss_at(nudge) - loss_at(-nudge)) / 2e-7 for nudge in 1e-7 * np.eye(len(before.parameters))]
    assert loss == pytest.approx(loss_at(0), rel=1e-5)
    np.testing.assert_allclose(before.parameters - after.parameters, numerical, atol=2e-6, rtol=1e-4)


@both_paths
def test_batch_norm_keeps_pytorchs_running_statistics(tuned):
    declared = declare(lambda x: linear(batch_norm(x.dense, momentum=0.3), 1), make_schema((), dense=3))
    network, schema = make_network(declared, tuned), declared.schema
    peer = torch.nn.BatchNorm1d(3, momentum=0.3)
    for seed in range(4):
        batch = as_batch(random_table(schema, 10, seed), schema)
        network.train(batch, 0.01)
        network.scores(batch)
        peer(torch.from_numpy(batch.dense))
    (ours,) = network.state.statistics.values()
    np.testing.assert_allclose(ours, torch.stack([peer.running_mean, peer.running_var]), atol=1e-6)


def summed_vectors(x, dim=1, **options):
    return reduce_sum(flatten(embedding(x.sparse, dim, **options)))


@both_paths
@pytest.mark.parametrize(("combiner", "expected"), [("sum", [0, 1, 4, 2]), ("mean", [0, 1, 4 / 3, 1])])
def test_pooling_by_hand(combiner, expected, tuned):
    declared = declare(summed_vectors, make_schema((9,), 0, lists=(0,)), combiner=combiner)
    network = make_network(declared, tuned, Optimizer("sgd"))
    network.state.tables[0].load(TableRows(np.array([3, 4]), None, np.array([[1], [2]], np.float32)), 0)
    rows = pa.table({"c0": [[], [3], [3, 4, 3], [4, 8]], "label": [0, 1, 0, 1]})  # 8 is unknown
    scores = network.scores(as_batch(rows, declared.schema))[:, 0]
    np.testing.assert_allclose(np.log(scores / (1 - scores)), expected, atol=1e-5)
    assert len(network.state.tables[0]) == 2


@both_paths
def test_a_batch_of_empty_lists_trains(tuned):
    declared = declare(summed_vectors, make_schema((9,), 0, lists=(0,)))
    rows = pa.table({"c0": pa.array([[], []], pa.list_(pa.int64())), "label": [0, 1]})
    assert make_network(declared, tuned).train(as_batch(rows, declared.schema), 0.1) == pytest.approx(
        np.log(2)
    )


def test_dropout_keeps_the_right_share_independently():
    def kept(seed=0, step=1, layer=0, rows=1000):
        return DropoutMask.draw(0.3, seed, step, layer).kept(rows, 400, torch.device("cpu")).numpy()

    mask = kept()
    assert mask.mean() == pytest.approx(0.7, abs=0.003)
    assert np.abs(mask.mean(0) - 0.7).max() < 0.07
    others = [kept(seed=1), kept(step=2), kept(layer=1), np.roll(mask, 1, 0), np.roll(mask, 1, 1)]
    assert [(mask & other).mean() for other in others] == pytest.approx([0.49] * 5, abs=0.004)
    assert (kept(rows=10) == mask[:10]).all()
    assert DropoutMask.draw(0.3, 0, 1, 0).scale == pytest.approx(1 / 0.7)


FAN_IN, FAN_OUT = 30, 4000
S = 2 / (FAN_IN + FAN_OUT)


def assert_uniform(values, limit):
    assert (np.abs(values).max(), values.std()) == pytest.approx((limit, limit / 3**0.5), rel=0.03)
    assert np.abs(values).max() <= np.float32(limit)


def assert_truncated_normal(values, sigma):
    assert (np.abs(values).max(), values.std()) == pytest.approx((2 * sigma, 0.8796 * sigma), rel=0.03)


@pytest.mark.parametrize(
    ("init", "weight", "bias"),
    [
        ("default", (assert_truncated_normal, S**0.5 / 0.8796), (assert_truncated_normal, FAN_OUT**-0.5)),
        ("uniform", (assert_uniform, 1 / (FAN_IN + FAN_OUT)), (assert_uniform, 1 / FAN_OUT)),
        ("xavier_uniform", (assert_uniform, (3 * S) ** 0.5), (assert_uniform, (6 / FAN_OUT) ** 0.5)),
        ("zero", (assert_uniform, 0), (assert_uniform, 0)),
    ],
)
def test_linear_initialisers(init, weight, bias):
    def model(x):
        return reduce_sum(linear(x.dense, FAN_OUT, weight_init=init, bias_init=init))

    values = make_network(declare(model, make_schema((), FAN_IN)), tuned=False).state.dense[0].numpy()
    for (check, size), part in zip([weight, bias], np.split(values, [FAN_IN * FAN_OUT]), strict=True):
        check(part, size)


def test_mlp_and_cross_initialisers():
    def initial(model):
        return make_network(declare(model, make_schema((), 100)), tuned=False).state.dense[0].numpy()

    assert_uniform(initial(lambda x: reduce_sum(fused_mlp(x.dense, [300]))), 0.1)
    matrices, bias = np.split(initial(lambda x: reduce_sum(cross(x.dense, 1, rank=300))), [60_000])
    assert matrices.std() == pytest.approx((2 / 400) ** 0.5, rel=0.02)
    assert not bias.any()


def test_weight_multiply_initialiser():
    declared = declare(lambda x: reduce_sum(weight_multiply(x.dense, 200)), make_schema((), 30))
    assert_uniform(make_network(declared, tuned=False).state.dense[0].numpy(), (6 / (30 + 6000)) ** 0.5)


@pytest.mark.parametrize(("init", "limits"), [("default", [0.05, 0.05]), ("cardinality", [0.1, 0.02])])
def test_a_rows_initial_value_follows_from_seed_and_key(init, limits):
    declared = declare(summed_vectors, make_schema((100, 2500), 0), dim=64, init=init)

    def vectors(keys, seed=0):
        table = make_network(declared, tuned=False, seed=seed).state.tables[0]
        rows = table.find_or_add(keys, (keys >= 100).astype(int), 0)
        return table.blocks[rows, 0].numpy()

    keys = np.arange(2600)
    assert_uniform(vectors(keys)[:100], limits[0])
    assert_uniform(vectors(keys)[100:], limits[1])
    np.testing.assert_array_equal(vectors(keys[::-3].copy()), vectors(keys)[::-3])
    assert (vectors(keys, seed=1) != vectors(keys)).mean() > 0.999


@both_paths
def test_layers_stay_right_where_hugectrs_kernels_go_wrong(tuned):
    def model(x):
        return reduce_sum(linear(x.dense, 2, weight_init="zero", bias_init="zero") * softmax(x.dense))

    declared = declare(model, make_schema((), dense=2))
    network = make_network(declared, tuned, Optimizer("sgd"))
    network.train(as_batch(pa.table({"d0": [100.0], "d1": [0.0], "label": [1]}), declared.schema), 1.0)
    # The softmax is (1, 0) without overflowing, and the gradient of -0.5 passes through a product of 0.
    np.testing.assert_allclose(network.state.dense[0], [50, 0, 0, 0, 0.5, 0], atol=1e-6)
    warned = {node.layer.type for node in declared.graph.nodes if node.layer.hugectr_caveat((1, 2))}
    assert warned == {"Softmax", "ElementwiseMultiply"}
