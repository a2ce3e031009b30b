"""A row of weight k trains as k copies of that row do, whatever the losses and whichever labels it lacks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ctrforge import graph as g
from ctrforge.data.reader import Reader
from ctrforge.data.weights import mean_weight
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from tests.support.fitting import fit
from tests.support.helpers import make_dataset, make_schema, random_table
from tests.support.launching import assert_same_weights

pytestmark = pytest.mark.slow

SCHEMA = make_schema((7, 20, 3), lists=(1,), labels=("a", "b", "click", "buy"))
# In the files' order, the first rank's rows weigh far less than the second's.
WEIGHTS = np.array([1, 0, 2, 1] * 3 + [5, 1, 3, 7] * 3)


def three_losses(x):
    hidden = g.mlp(g.concat(g.flatten(g.embedding(x.sparse, 3)), x.dense), [6], activate_last=True)
    return [
        0.3 * g.binary_cross_entropy(g.linear(hidden, 1), "a"),
        g.cross_entropy(g.linear(hidden, 2), "b"),
        g.entire_space_loss(g.linear(hidden, 1), g.linear(hidden, 1), "click", "buy"),
    ]


def engine(kernels="auto", **settings):
    return choose_engine(EngineSettings(engine="embedded", device="cpu", kernels=kernels, **settings))


def whole_batches(data, **changes):
    """With plain SGD on all rows at once, equal weights after some steps mean equal gradients."""
    config = TrainConfig(
        data, data, data.rows, Optimizer("sgd"), Schedule(0.5), mean_weight=mean_weight(data)
    )
    return replace(config, **changes)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The model, the weighted dataset, and the result of training on the copies."""
    folder = tmp_path_factory.mktemp("copies")
    table = random_table(SCHEMA, len(WEIGHTS))
    # A row of weight 0 has the keys of another, so that both datasets put the same keys into the table.
    twins = np.where(WEIGHTS, np.arange(len(WEIGHTS)), 0)
    table = pa.table(
        {name: table[name].take(twins) if name[0] == "c" else table[name] for name in table.column_names}
    )
    # The first rank has few rows with the label `a`, and its first micro-batch has none.
    for name, is_missing in [("a", np.arange(len(table)) < 9), ("buy", table["click"].to_numpy() == 0)]:
        table = table.drop_columns(name).append_column(name, [np.where(is_missing, np.nan, table[name])])
    copies = make_dataset(folder / "copies", table.take(np.arange(len(table)).repeat(WEIGHTS)), SCHEMA)
    weighted = make_dataset(
        folder / "weighted", table.append_column("w", [WEIGHTS]), replace(SCHEMA, weight="w")
    )
    declared = declare(three_losses, SCHEMA)
    return declared, weighted, fit(engine("reference"), declared, whole_batches(copies), folder / "model", 5)


def assert_trains_as_the_copies(running, case, folder, **changes):
    declared, weighted, (losses, metrics, weights, _) = case
    found = fit(running, declared, whole_batches(weighted, **changes), folder, 5)
    assert found[0] == pytest.approx(losses, abs=1e-5)
    counts = {name: count for name, count in found[1].items() if "rows" in name}
    assert (counts["rows"], counts["labelled_rows/a"]) == (len(WEIGHTS), len(WEIGHTS) - 9)
    assert found[1] == pytest.approx({**metrics, **counts}, abs=1e-5)
    assert_same_weights(found[2], weights)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_on_both_paths(kernels, accumulation, case, tmp_path):
    assert_trains_as_the_copies(engine(kernels), case, tmp_path / "model", accumulation=accumulation)


def test_with_tritons_kernels(case, tmp_path):
    pytest.importorskip("triton")
    with choose_engine(
        EngineSettings(engine="embedded", kernels="triton", gpus=[[0]] if torch.cuda.is_available() else None)
    ) as running:
        assert_trains_as_the_copies(running, case, tmp_path / "model")


def test_on_two_ranks(case, tmp_path):
    with engine(gpus=[[0, 1]]) as ranks:
        for shuffle in (False, True):
            assert_trains_as_the_copies(ranks, case, tmp_path / str(shuffle), shuffle=shuffle)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_training_accuracy_is_weighted(kernels, case):
    declared, weighted, _ = case
    learner = engine(kernels).start(declared.graph, declared.schema, whole_batches(weighted))
    metrics, rows = learner.validate(), pq.read_table(weighted.parts[0].path).to_pandas()
    by_label = [metrics[f"accuracy/{label}"] for label in SCHEMA.labels]
    expected = np.average(by_label, weights=[rows["w"][rows[label].notna()].sum() for label in SCHEMA.labels])
    learner.train(1)
    assert learner.accuracy() == pytest.approx(expected)
    learner.close()


def test_batches_carry_weights_only_if_the_schema_names_them(case):
    _, weighted, _ = case
    assert not next(Reader(weighted, SCHEMA).once(8)).extras
    (batch,) = Reader(weighted, replace(SCHEMA, weight="w")).once(100)
    assert batch.extras["weights"].tolist() == WEIGHTS.tolist()
