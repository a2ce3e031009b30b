import itertools
import sys
from dataclasses import replace
from unittest import mock

import numba
import numpy as np
import pytest
import torch

from ctrforge import DataError, EngineError
from ctrforge import graph as g
from ctrforge.data.dataset import Dataset
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.cpu.plan import Plan
from ctrforge.engines.embedded.scorer import load_scorer
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.growing import GrowingTable
from ctrforge.graph.declare import declare
from ctrforge.jit import decorators
from ctrforge.models import deepfm, dlrm
from ctrforge.optimizer import Optimizer
from ctrforge.store.model import SavedModel
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import (
    as_batch,
    make_network,
    make_schema,
    random_table,
    save_network,
    weight_files,
)
from tests.support.oracle import Oracle
from trainer import train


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
@pytest.mark.slow
def test_it_equals_the_reference_path_after_many_steps(name, kind, tmp_path):
    # A softmax ignores the bias of attention's keys, and Adam would scale up the noise in its gradient.
    optimizer = Optimizer(kind, epsilon=1e-4) if name == "bst" else Optimizer(kind)
    expected_scores, expected = trained(name, False, optimizer, tmp_path)
    scores, files = trained(name, True, optimizer, tmp_path)
    assert files.keys == expected.keys
    np.testing.assert_allclose(files.parameters, expected.parameters, atol=1e-5)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)


def wide(x):
    """Wide enough for products to skip zeros and be cut into blocks, with a layer that two others read."""
    vectors = g.embedding(x.sparse, 19)
    features = g.interaction(g.linear(x.dense, 19), vectors)
    hidden = g.mlp(g.concat(features, g.cross(features, 2)), [283], dropout=0.3, activate_last=True)
    return g.mlp(hidden, [130, 150, 1], dropout=0.7) + g.mlp(hidden, [49, 1])


def random_graph(x, seed):
    """Any layer on any earlier tensor, so that many read views of one buffer and add to its gradient."""
    random = np.random.default_rng(seed)
    tensors = [g.flatten(g.embedding(x.sparse, int(random.choice([3, 16, 35])))), x.dense]

    def width():
        return int(random.choice([2, 17, 48, 140]))

    def piece(a):
        cut = int(random.integers(a.shape[-1]))
        return g.split(a, [cut, a.shape[-1] - cut])[random.integers(2)] if cut else a

    layers = [
        lambda a, b: piece(a),
        lambda a, b: g.concat(piece(a), b),
        lambda a, b: g.linear(g.concat(a, piece(b), a), width()),
        lambda a, b: g.mlp(piece(a), [width()], dropout=0.5, activate_last=True),
        lambda a, b: g.dropout(piece(a), 0.25),
        lambda a, b: a * g.linear(b, a.shape[-1]) - a,
        lambda a, b: g.fm_order2(piece(a), 1),
        lambda a, b: g.reduce_sum(piece(a)),
        lambda a, b: g.cross(piece(a), 2),
        lambda a, b: g.sigmoid(piece(a)),
        lambda a, b: g.weight_multiply(piece(a), 2),
        lambda a, b: g.flatten(g.linear(g.reshape(piece(a), 1), 2)),
    ]
    for _ in range(10):
        a, b = (tensors[random.integers(len(tensors))] for _ in range(2))
        tensors.append(layers[random.integers(len(layers))](a, b))
    return g.linear(g.concat(*map(piece, tensors)), 1)


def parameters_on_both_paths(declared, schema, rows, steps, folder):
    for tuned in (False, True):
        network = make_network(declared, tuned, Optimizer("momentum"))
        for step in range(steps):
            network.train(as_batch(random_table(schema, rows, step), declared.schema), 0.01)
        yield Oracle(save_network(network, declared.schema, folder)).parameters


@pytest.mark.parametrize(("rows", "steps"), [(70, 20), (1100, 3)])
def test_wide_layers_equal_the_reference_path(rows, steps, fresh_memory_is_nan, tmp_path):
    schema = make_schema((9,) * 18)
    found = parameters_on_both_paths(declare(wide, schema), schema, rows, steps, tmp_path)
    np.testing.assert_allclose(*found, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_any_graph_equals_the_reference_path(seed, fresh_memory_is_nan, tmp_path):
    schema = make_schema(dense=5)
    found = parameters_on_both_paths(declare(random_graph, schema, seed=seed), schema, 37 + seed, 3, tmp_path)
    np.testing.assert_allclose(*found, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("model", [deepfm, dlrm])
def test_a_rows_score_is_the_same_in_any_batch(model):
    schema = make_schema()
    network, rows = make_network(declare(model, schema), True), as_batch(random_table(schema, 300), schema)
    network.train(rows, 0.01)
    parts = [network.scores(rows.slice(*ends)) for ends in itertools.pairwise([0, 1, 8, 39, 170, 300])]
    np.testing.assert_array_equal(np.concatenate(parts), network.scores(rows))


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])
@pytest.mark.slow
def test_evaluating_and_saving_leave_training_unchanged(tuned, tmp_path):
    trained("two tables", tuned, Optimizer(), tmp_path / "quiet")
    trained("two tables", tuned, Optimizer(), tmp_path / "busy", evaluate_between=True)
    assert weight_files(tmp_path / "busy") == weight_files(tmp_path / "quiet") != {}


def test_kernels_give_the_same_bits_on_any_count_of_threads(monkeypatch, tmp_path):
    """PyTorch's own threads stay as they are: its products may round differently."""
    before, schema = numba.get_num_threads(), make_schema((9,) * 18, lists=(0,))
    try:
        for threads in (1, 2, 7):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            trained("deepfm, multi-hot", True, Optimizer(), tmp_path / str(threads))
            network = make_network(declare(wide, schema), True)
            for step in range(5):
                network.train(as_batch(random_table(schema, 530, step), schema), 0.01)
            save_network(network, schema, tmp_path / str(threads) / "wide")
    finally:
        numba.set_num_threads(before)
    assert weight_files(tmp_path / "1") == weight_files(tmp_path / "2") == weight_files(tmp_path / "7") != {}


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


def test_a_terminal_is_told_once_of_our_compiling(monkeypatch, capsys):
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    monkeypatch.setattr(decorators._CompilingNotice, "is_given", False)
    for module, notices in [("users", 0), ("ctrforge.one", 1), ("ctrforge.two", 0)]:
        numba.njit(eval("lambda: 1", {"__name__": module}))()
        assert capsys.readouterr().err.count("compiling kernels") == notices


def test_an_interrupted_step_can_be_taken_again(monkeypatch, tmp_path):
    declared, schema = declared_case("deepfm", 0)
    for name in ("whole", "broken"):
        network = make_network(declared, True)
        for step in range(6):
            batch = as_batch(random_table(schema, 9, step), schema)
            if name == "broken":
                with monkeypatch.context() as patch:
                    patch.setattr(Plan, "run", mock.Mock(side_effect=KeyboardInterrupt))
                    with pytest.raises(KeyboardInterrupt):
                        network.train(batch, 0.01)
            network.train(batch, 0.01)
        save_network(network, schema, tmp_path / name)
    assert weight_files(tmp_path / "broken") == weight_files(tmp_path / "whole") != {}


def test_skipping_hides_no_broken_weight_of_a_saved_model(small, data, tmp_path):
    train(**{**small, "hidden": (200, 200)}, model_dir=tmp_path)
    model, cpu = SavedModel.find(tmp_path), torch.device("cpu")
    state = State.for_scoring(model.graph, weights := model.weights(), cpu)
    layers = state.by_layer(state.dense[0])
    layers["fc1"][1][:150], layers["fc2"][0][5, 7] = -1e6, torch.nan
    broken = replace(weights, dense=state.dense[0].numpy())
    scorer = load_scorer(model.graph, model.schema, broken, cpu, Communicator(), "auto")
    with pytest.raises(DataError, match="not a number"):
        scorer.measure(Dataset.open(data / "valid"), 500, None)


def test_a_table_that_outgrows_the_memory_says_so_and_keeps_its_rows(monkeypatch):
    table = GrowingTable(2, Optimizer("sgd"), [0.05], 0, None, torch.device("cpu"))
    table.find_or_add(np.arange(5), np.zeros(5, int), 0)
    before = table.blocks[:5].clone()

    def refuse(pages, size):
        raise OSError

    monkeypatch.setattr("ctrforge.engines.embedded.tables.growing.enlarged", refuse)
    with pytest.raises(EngineError, match="5 keys has outgrown the memory"):
        table.find_or_add(np.arange(50), np.zeros(50, int), 0)
    assert torch.equal(table.blocks[: len(table)], before)


def test_the_size_of_chunks_changes_no_file(monkeypatch, tmp_path):
    trained("two tables", True, Optimizer(), tmp_path / "whole")
    monkeypatch.setattr("ctrforge.engines.embedded.tables.interface._VALUES_PER_CHUNK", 20)
    trained("two tables", True, Optimizer(), tmp_path / "cut")
    assert weight_files(tmp_path / "cut") == weight_files(tmp_path / "whole") != {}


@pytest.mark.parametrize("is_viewed", [False, True])
def test_a_table_maps_any_key_and_keeps_its_rows_as_it_grows(is_viewed):
    """A view of the rows makes their memory be copied. Otherwise it is enlarged."""
    random, limits = np.random.default_rng(0), np.iinfo(np.int64)
    keys = np.concatenate([[0, -1, limits.min, limits.max], random.integers(limits.min, limits.max, 20_000)])
    table, views, memories = (
        GrowingTable(64, Optimizer("sgd"), [0.05], 0, None, torch.device("cpu")),
        [],
        set(),
    )
    for part in np.array_split(np.arange(len(keys)), 40):
        rows = table.find_or_add(keys[part], np.zeros(len(part), int), 0)
        table.blocks[rows, 0, 0] = torch.from_numpy(part).float()
        views += [table.blocks[0]] * is_viewed
        memories.add(table._pages)
    assert all(torch.equal(view, table.blocks[0]) for view in views)
    assert (len(memories) > 1) == (is_viewed or sys.platform != "linux")
    assert table.blocks[table.index.find(keys), 0, 0].tolist() == list(range(len(keys)))
    assert table.index.find(np.array([12345])).tolist() == [-1]
