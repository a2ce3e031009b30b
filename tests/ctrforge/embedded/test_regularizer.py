"""L1 and L2 against HugeCTR's formulae. SGD steps with and without a penalty differ by its gradient."""

from dataclasses import replace

import numpy as np
import pytest

from ctrforge import graph as g
from ctrforge.compat import api as hugectr
from ctrforge.compat.limits import warn_once
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from tests.support.fitting import fit
from tests.support.helpers import as_batch, make_dataset, make_network, make_schema, random_table
from tests.support.scripts import empty_model, layer

SCHEMA = make_schema((7,), dense=2)
ROWS, LAMBDA = 24, 0.5


def crossed(x, **penalty):
    hidden = g.cross(g.cross(g.concat(g.flatten(g.embedding(x.sparse, 1)), x.dense), 1), 1, rank=1)
    hidden = g.fused_mlp(g.layer_norm(g.batch_norm(hidden)), [2])
    return g.binary_cross_entropy(g.linear(hidden, 1, weight_init="zero"), **penalty)


# In the dense file's order: each cross layer's weights and bias, the two norms, the MLP and the linear layer.
REACHED = np.repeat([1, 0, 1, 0, 0, 1, 0, 1], [3, 3, 6, 3, 12, 6, 2, 3])


def check_one_step(engine, gpus, kind, folder, accumulation=1):
    data = make_dataset(folder / "data", random_table(SCHEMA, ROWS), SCHEMA)
    training = TrainConfig(data, data, ROWS, Optimizer("sgd"), Schedule(1.0), accumulation=accumulation)
    plain, penalised = declare(crossed, SCHEMA), declare(crossed, SCHEMA, **{kind: LAMBDA})
    start = fit(engine, plain, replace(training, schedule=Schedule(0)), folder / "start", 1)[2]
    start = replace(start, dense=np.linspace(-1, 1, 38, dtype=np.float32) * (np.arange(38) % 5 > 0))
    without, with_ = (
        fit(engine, declared, replace(training, initial=start), folder / name, 1)
        for name, declared in [("without", plain), ("with", penalised)]
    )
    w, strength = start.dense, LAMBDA / (ROWS / gpus)
    size, slope = (np.abs(w), np.where(w > 0, 1, -1)) if kind == "l1" else (w**2 / 2, w)
    assert with_[0][0] - without[0][0] == pytest.approx(strength * size.sum(), abs=1e-5)
    np.testing.assert_allclose(
        without[2].dense - with_[2].dense, gpus * strength * slope * REACHED, atol=1e-5
    )


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("kind", ["l1", "l2"])
@pytest.mark.parametrize("kernels", ["reference", "auto", "triton"])
def test_one_process(kernels, kind, accumulation, tmp_path):
    if kernels == "triton":
        pytest.importorskip("triton")
    engine = choose_engine(EngineSettings(engine="embedded", gpus=None, kernels=kernels))
    check_one_step(engine, engine.gpu_count, kind, tmp_path, accumulation)


@pytest.mark.slow
def test_several_ranks_sum_their_penalties_gradients(tmp_path):
    with choose_engine(EngineSettings(engine="embedded", device="cpu", gpus=[[0, 1]])) as ranks:
        check_one_step(ranks, 2, "l1", tmp_path / "l1")
        check_one_step(ranks, 2, "l2", tmp_path / "l2", accumulation=2)


def test_the_trainer_applies_a_second_losss_regularizer():
    def model(x, l2):
        first, second = g.split(g.linear(g.flatten(g.embedding(x.sparse, 2)), 2), [1, 1])
        return [g.binary_cross_entropy(first, "a"), g.binary_cross_entropy(second, "b", l2=l2)]

    schema = make_schema((7,), dense=0, labels=("a", "b"))
    networks = [make_network(declare(model, schema, l2=l2), True, Optimizer("sgd")) for l2 in (0, LAMBDA)]
    start = networks[0].state.dense[0].clone()
    for network in networks:
        network.train(as_batch(random_table(schema, ROWS), schema), 1.0)
    difference = networks[0].state.dense[0] - networks[1].state.dense[0]
    np.testing.assert_allclose(difference, LAMBDA / ROWS * start, atol=1e-6)


def script_step(folder, rows, lambdas, **solver):
    """One step of a script with two losses. Returns the weights before and after it, and the loss."""
    schema = make_schema((7,), labels=("a", "b"))
    source = str(make_dataset(folder, random_table(schema, rows), schema).source / "_file_list.txt")
    model = empty_model(source, [7], hugectr.CreateOptimizer(hugectr.Optimizer_t.SGD), lr=1.0, **solver)
    model.add(hugectr.Input([1, 1], ["a", "b"], 2, "dense", [hugectr.DataReaderSparseParam("k", 1, True, 1)]))
    kind = hugectr.Embedding_t.DistributedSlotSparseEmbeddingHash
    model.add(hugectr.SparseEmbedding(kind, 1, 1, "sum", "vectors", "k"))
    for label in "ab":
        model.add(layer("InnerProduct", ["dense"], f"logit_{label}", num_output=1))
    for label in "ba":
        penalty = {"regularizer_type": hugectr.Regularizer_t.L2, "lambda": lambdas.get(label, 0)}
        bottoms = [f"logit_{label}", label]
        model.add(layer("BinaryCrossEntropyLoss", bottoms, f"loss_{label}", use_regularizer=True, **penalty))
    model.compile(loss_names=["a", "b"], loss_weights=[0.25, 3])
    before = model._compiled.state.dense[0].numpy().copy()
    assert model.train()
    return before, model._compiled.state.dense[0].numpy(), model.get_current_loss()


@pytest.mark.parametrize(("gpus", "rows"), [(1, 40), (4, 40), (1, 5)])
def test_a_script_has_the_first_labels_regularizer_only(gpus, rows, tmp_path, capsys):
    warn_once.cache_clear()
    solver = {"vvgpu": [list(range(gpus))], "repeat_dataset": False, "drop_incomplete_batch": False}
    w, without, plain_loss = script_step(tmp_path / "without", rows, {}, **solver)
    assert "regularizer" not in capsys.readouterr().err
    _, with_, loss = script_step(tmp_path / "with", rows, {"a": LAMBDA, "b": 7}, **solver)
    strength = LAMBDA / (40 / gpus)
    np.testing.assert_allclose(without - with_, gpus * strength * w, atol=1e-6)
    assert loss - plain_loss == pytest.approx(2 * strength * (w**2).sum() / 2, abs=1e-5)
    assert "the regularizers of ['loss_b'] have no effect" in capsys.readouterr().err


@pytest.mark.parametrize("use_cuda_graph", [True, False])
def test_a_script_is_warned_that_a_regularizer_cant_be_recorded(use_cuda_graph, tmp_path, capsys):
    warn_once.cache_clear()
    script_step(tmp_path / "data", 40, {"a": LAMBDA}, use_cuda_graph=use_cuda_graph)
    assert ("use_cuda_graph=False" in capsys.readouterr().err) == use_cuda_graph
