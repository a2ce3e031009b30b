import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.quality import rossmann
from ctrforge import DataError, GraphError, SettingsError
from ctrforge.graph import linear, squared_error
from ctrforge.graph.declare import declare
from ctrforge.models import dlrm, mlp
from inference import evaluate
from preprocess import preprocess
from tests.support.helpers import events, make_dataset, make_schema, random_table
from trainer import train


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("prices")
    frame = pd.DataFrame({"shop": random.choice(list("abcde"), 3000), "size": random.normal(0, 1, 3000)})
    frame["price"] = 5000 * np.exp(frame.shop.map("abcde".index) / 4 + frame["size"] / 3)
    preprocess(train=frame[:2500], valid=frame[2500:], label="price", regression=True, output=folder)
    settings = {"train_data": folder / "train", "valid_data": folder / "valid", "model": "mlp"}
    return {**settings, "hidden": [16], "batch_size": 100, "lr": 0.01}, frame[2500:]


@pytest.mark.parametrize("log_target", [False, True])
def test_scores_are_in_the_labels_own_units(log_target, prices, tmp_path):
    settings, valid = prices
    result = train(**settings, model_dir=tmp_path, log_target=log_target, max_iter=200)
    assert 1 < result["rmse"] < 0.15 * valid.price.std()
    assert result["rmse"] == pytest.approx(min(event["rmse"] for event in events(tmp_path, "validation")))
    assert evaluate(model_dir=tmp_path, data=valid)["rmspe"] == pytest.approx(result["rmspe"], rel=1e-5)
    loss = json.loads((tmp_path / "mlp.json").read_text())["layers"][-1]
    assert loss["centre"] == pytest.approx(
        np.mean(np.log1p(valid.price) if log_target else valid.price), rel=0.05
    )
    again = train(**{**settings, "lr": 0}, init_from=tmp_path, model_dir=tmp_path / "again", max_iter=1)
    assert again["rmse"] == pytest.approx(result["rmse"], rel=0.3)  # BatchNorm's statistics still move


def test_a_dataset_that_does_not_say_so_needs_the_flag(tmp_path):
    schema = make_schema()
    table = random_table(schema, 200)
    table = table.set_column(len(table.columns) - 1, "label", [3 * table["d0"].to_numpy()])
    folder = make_dataset(tmp_path / "data", table, schema).source
    settings = {
        "train_data": folder,
        "valid_data": folder,
        "model_dir": tmp_path / "m",
        "hidden": [4],
        "max_iter": 2,
    }
    with pytest.raises(DataError, match="--regression"):
        train(**settings)
    with pytest.raises(DataError, match="--log_target is undefined"):
        train(**settings, regression=True, log_target=True)
    assert train(**settings, regression=True)["rmse"] > 0


def test_wrong_regression_settings_and_labels_are_refused(prices, small):
    with pytest.raises(GraphError, match="HugeCTR can't run SquaredErrorLoss"):
        train(**prices[0], engine="hugectr", dry_run=True)
    with pytest.raises(SettingsError, match="no --metric auc. Choose from rmse, rmspe"):
        train(**prices[0], metric="auc")
    with pytest.raises(SettingsError, match="--log_target applies to regression"):
        train(**small, log_target=True)
    with pytest.raises(GraphError, match="needs labels that are quantities"):
        declare(lambda x: squared_error(linear(x.dense, 1)), make_schema())


def test_a_missing_quantity_is_refused_by_its_line(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("shop,price\na,1.5\nb,\n")
    words = ["preprocess", "--train", tmp_path / "rows.csv", "--label=price", "--output", tmp_path / "out"]
    cli(*words).refused("line 2", "--regression")
    cli(*words, "--regression").refused("line 3", "the label is missing")


def layers(graph, kind):
    return [node.layer for node in graph.nodes if node.layer.type == kind]


def test_the_mlp_has_the_widths_and_rates_that_it_is_given():
    schema = make_schema((7, 100_000, 1000, 9), lists=(3,))
    graph = declare(mlp, schema, hidden=(8, 4), dropout=(0.25, 0.5), widths={"c2": 5}).graph
    assert [graph.shapes[table.name][1:] for table in graph.tables] == [(2, 16), (1, 512), (1, 5)]
    assert [layer.dropout_rate for layer in layers(graph, "Dropout")] == [0.04, 0.25, 0.5]
    assert len(graph.batch_norms) == 3
    with pytest.raises(GraphError, match="3 dropout rates for 2 layers"):
        declare(mlp, schema, dropout=(0.1, 0.1, 0.1))
    with pytest.raises(GraphError, match="no categorical column 'c22'. Did you mean c2"):
        declare(mlp, schema, widths={"c22": 5})


@pytest.mark.parametrize(("combine", "width"), [("dot", 16 + 6 + 1), ("concat", 16 + 16 + 77 + 16)])
def test_dlrm_takes_a_width_for_each_column(combine, width):
    graph = declare(dlrm, make_schema((7, 1000, 3)), bottom=(), top=(), combine=combine, widths="auto").graph
    assert graph.weights(graph.nodes[-2])[0].shape == (width, 1)


@pytest.mark.slow
def test_the_mlp_beats_rossmanns_means(shared, tmp_path):
    ours, means = rossmann(shared / "data" / "rossmann", tmp_path, hidden=[64, 32], num_epochs=4)
    assert ours < means
