import numba
import numpy as np
import pytest
import torch

from ctrforge import graph as g
from ctrforge.engines.embedded.kernels import products
from ctrforge.engines.embedded.kernels.products import sparse_product
from ctrforge.engines.embedded.table import Table
from ctrforge.graph.declare import declare
from ctrforge.models import deepfm
from ctrforge.optimizer import Optimizer
from tests.graphs import CASES, declared_case
from tests.helpers import as_batch, make_network, make_schema, random_table, save_network, weight_files
from tests.oracle import Oracle


def trained(name, tuned, optimizer, folder, evaluate_between=False):
    declared, schema = declared_case(name, 0.25)
    network = make_network(declared, tuned, optimizer)
    unseen = as_batch(random_table(schema, 77, seed=999), declared.schema)
    for step in range(100):
        rows = (33, 1, 33, 130)[step % 4]
        network.train(as_batch(random_table(schema, rows, step), declared.schema), 0.004)
        if evaluate_between and step % 7 == 0:
            network.scores(unseen)
            network.scores(unseen.slice(0, 33))
            save_network(network, declared.schema, folder)
    return network.scores(unseen), Oracle(save_network(network, declared.schema, folder))


@pytest.mark.parametrize("kind", ["adam", "nesterov"])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_reference_path_after_many_steps(name, kind, tmp_path):
    expected_scores, expected = trained(name, False, Optimizer(kind), tmp_path)
    scores, files = trained(name, True, Optimizer(kind), tmp_path)
    assert files.keys == expected.keys
    np.testing.assert_allclose(files.parameters, expected.parameters, atol=1e-5)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_product_that_skips_zeros_equals_numpys(seed):
    random = np.random.default_rng(seed)
    rows, inner, columns = random.choice([1, 5, 63, 64, 65, 80, 128, 131, 400], 3)
    left = (random.normal(size=(rows, inner)) * (random.random((rows, inner)) < seed / 11)).astype(np.float32)
    right, start = (random.normal(size=(size, columns)).astype(np.float32) for size in (inner, rows))
    results = []
    for transposed, add, blocks in [(False, False, 1), (True, False, 7), (False, True, 2), (True, True, 3)]:
        out = start.copy()
        sparse_product(
            np.ascontiguousarray(left.T) if transposed else left, transposed, right, out, add, blocks
        )
        np.testing.assert_allclose(out, left.astype(float) @ right + add * start, atol=1e-4)
        results.append(out)
    np.testing.assert_array_equal(*results[:2])


def wide(x):
    """Wide enough for every product to skip zeros, with a hidden layer that two others read."""
    vectors = g.embedding(x.sparse, 19)
    features = g.interaction(g.linear(x.dense, 19), vectors)
    hidden = g.mlp(g.concat(features, g.cross(features, 2)), [83], dropout=0.3, activate_last=True)
    return g.mlp(hidden, [64, 50, 1], dropout=0.7) + g.mlp(hidden, [49, 1])


def test_wide_layers_equal_the_reference_path(tmp_path, monkeypatch):
    schema, found, kinds = make_schema((9,) * 18), [], set()
    declared = declare(wide, schema)
    monkeypatch.setattr(products, "IS_SUPPORTED", True)
    monkeypatch.setattr(products, "sparse_product", lambda *a: kinds.add((a[1], a[4])) or sparse_product(*a))
    for tuned in (False, True):
        network = make_network(declared, tuned, Optimizer("momentum"))
        for step in range(20):
            network.train(as_batch(random_table(schema, 70, step), schema), 0.01)
        found.append(Oracle(save_network(network, schema, tmp_path)).parameters)
    np.testing.assert_allclose(*found, atol=1e-5)
    assert kinds == {(False, False), (False, True), (True, False)}


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])
def test_evaluating_and_saving_leave_training_unchanged(tuned, tmp_path):
    trained("two tables", tuned, Optimizer(), tmp_path / "quiet")
    trained("two tables", tuned, Optimizer(), tmp_path / "busy", evaluate_between=True)
    assert weight_files(tmp_path / "busy") == weight_files(tmp_path / "quiet") != {}


def test_kernels_give_the_same_bits_on_any_count_of_threads(tmp_path):
    before, schema = numba.get_num_threads(), make_schema((9,) * 18, lists=(0,))
    try:
        for name, threads in {"one": 1, "all": numba.config.NUMBA_NUM_THREADS}.items():
            numba.set_num_threads(threads)
            trained("deepfm, multi-hot", True, Optimizer(), tmp_path / name)
            network = make_network(declare(wide, schema), True)
            for step in range(5):
                network.train(as_batch(random_table(schema, 130, step), schema), 0.01)
            save_network(network, schema, tmp_path / name / "wide")
    finally:
        numba.set_num_threads(before)
    assert weight_files(tmp_path / "one") == weight_files(tmp_path / "all") != {}


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])
def test_a_table_holds_only_the_keys_seen(tuned, tmp_path):
    schema = make_schema((10**15, 10**15), dense=0)
    network = make_network(declare(deepfm, schema, hidden=(4,)), tuned)
    table = random_table(schema, 50)
    network.train(as_batch(table, schema), 0.01)
    saved = save_network(network, schema, tmp_path) / "m0_sparse_0.model"
    slot_of = dict(zip(np.fromfile(saved / "key", "<i8"), np.fromfile(saved / "slot_id", "<u8"), strict=True))
    first, second = (table[name].to_pylist() for name in ("c0", "c1"))
    assert slot_of == {**dict.fromkeys(first, 0), **{value + 10**15: 1 for value in second}}
    assert len(network.state.tables[0].blocks) <= 200


def test_a_table_maps_any_key_and_keeps_its_rows_as_it_grows():
    random, limits = np.random.default_rng(0), np.iinfo(np.int64)
    keys = np.concatenate([[0, -1, limits.min, limits.max], random.integers(limits.min, limits.max, 20_000)])
    table = Table(2, Optimizer("sgd"), [0.05], 0, None, torch.device("cpu"))
    for part in np.array_split(np.arange(len(keys)), 40):
        rows = table.admit(keys[part], np.zeros(len(part), int), 0)
        table.blocks[rows, 0, 0] = torch.from_numpy(part).float()
    assert table.blocks[table.index.find(keys), 0, 0].tolist() == list(range(len(keys)))
    assert table.index.find(np.array([12345])).tolist() == [-1]
