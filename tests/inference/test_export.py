"""ONNX files under onnxruntime, against the engine."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
import torch

from ctrforge import models
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.declare import declare
from ctrforge.graph.layers import routing
from ctrforge.graph.layers.base import LAYER_TYPES
from ctrforge.graph.layers.elementwise import PReLU_Dice
from ctrforge.io.manifest_checksum import with_checksum
from ctrforge.store.weights import ModelFiles, Weights
from inference import export, predict
from inference.commands.export import EXPORT_FORMAT
from inference.onnx_export.builder import OnnxBuilder
from inference.onnx_export.layers import lower_layer
from inference.onnx_export.model import lower_model
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import (
    ROOT,
    as_batch,
    contents,
    make_network,
    make_schema,
    random_table,
    save_network,
)
from tests.support.scored import shop, spending  # noqa: F401

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

EXAMPLE = ROOT / "examples/score_onnx.py"
MORE = {
    "mlp": (lambda x: models.mlp(x, (5, 3)), make_schema(lists=(1,))),
    "neumf": (lambda x: models.neumf(x, 2, (4, 3)), make_schema((30, 40), dense=0)),
    "fm": (lambda x: models.fm(x, 3), make_schema(lists=(1,))),
    "deepfm, batch norm": (lambda x: models.deepfm(x, 2, (3,), batch_norm=True), make_schema()),
    "gmf": (lambda x: models.gmf(x, 2), make_schema((30, 40), dense=0)),
    "esmm": (
        lambda x: models.esmm(x, 2, (3,)),
        replace(make_schema(labels=("click", "buy")), known_after={"buy": "click"}),
    ),
    "keys far apart": (lambda x: models.deepfm(x, 2, (3,)), make_schema((10**12, 9, 10**9), lists=(1,))),
}


def declared(name):
    return declared_case(name, 0.5) if name in CASES else (declare(*MORE[name]), MORE[name][1])


def run(builder, inputs):
    onnx.checker.check_model(builder.model, full_check=True)
    return onnxruntime.InferenceSession(builder.model.SerializeToString()).run(None, inputs)[0]


def input_array(source, table):
    columns = [(table[column["name"]].to_pylist(), column.get("offset", 0)) for column in source["columns"]]
    if source["kind"] == "dense":
        return np.array([values for values, _ in columns], np.float32).T
    if source["kind"] == "keys":
        return np.array([np.add(values, offset) for values, offset in columns]).T
    ((lists, offset),) = columns
    return np.array([[key + offset for key in ids] + [-1] * (5 - len(ids)) for ids in lists])


@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_onnxruntime_agrees_with_the_engine(name, tmp_path):
    model, schema = declared(name)
    network, table = make_network(model, tuned=False), random_table(schema, 60)
    for _ in range(3):  # on a few rows, so that the others have keys that training never saw
        network.train(as_batch(table[:6], model.schema), 0.1)
    weights = Weights.read(
        save_network(network, model.schema, tmp_path).joinpath, ModelFiles("m"), model.graph
    )
    inputs = lower_model(builder := OnnxBuilder(), model.graph, model.schema, weights)
    expected = network.scores(as_batch(table, model.schema))
    assert np.ptp(expected) > 1e-3
    for rows in (60, 1):
        found = run(builder, {source["name"]: input_array(source, table[:rows]) for source in inputs})
        assert found == pytest.approx(expected[:rows], abs=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"), [(routing.Scale(1, 3), (1, 4)), (routing.Reshape(selected_slots=(2, 0)), (1, 3, 2))]
)
def test_layers_that_only_scripts_make(layer, shape):
    values, builder = np.random.default_rng(0).random((5, *shape[1:]), np.float32), OnnxBuilder()
    (result,) = lower_layer(builder, layer, [builder.input("x", np.float32, values.shape)], [shape], [])
    builder.output("y", result, [None, None])
    assert np.array_equal(run(builder, {"x": values}), forward(layer, [torch.from_numpy(values)])[0])


def test_dice_is_exported_with_the_statistics_of_the_batch():
    x, builder = np.random.default_rng(0).normal(size=(5, 3)).astype("f4"), OnnxBuilder()
    (result,) = lower_layer(builder, PReLU_Dice(0.2, 0.1), [builder.input("x", "f4", x.shape)], [(1, 3)], [])
    builder.output("y", result, [None, None])
    share = 1 / (1 + np.exp((x.mean(0) - x) / np.sqrt(x.var(0) + 0.1)))
    assert run(builder, {"x": x}) == pytest.approx(share * x + (1 - share) * 0.2 * x, abs=1e-6)


def test_the_cases_have_every_layer():
    graphs = [declared(name)[0].graph for name in CASES]
    used = {node.layer.type for graph in graphs for node in [*graph.tables, *graph.nodes]}
    # Dice has a test of its own, and ESMM's loss is in MORE.
    assert set(LAYER_TYPES) - used <= {"PReLU_Dice", "EntireSpaceLoss"}


def example_scores(onnx_file, rows, capsys):
    capsys.readouterr()
    runpy.run_path(EXAMPLE)["main"](str(onnx_file), str(rows))
    return np.loadtxt(capsys.readouterr().out.splitlines()[1:], delimiter=",")


def predicted(model, rows, folder):
    return pd.read_parquet(predict(model_dir=model, data=rows, output=folder / "s.parquet")["output"])[
        "score"
    ]


@pytest.mark.parametrize(("name", "is_large"), [("shop", False), ("spending", True)])
def test_the_example_scores_raw_rows_as_predict_does(name, is_large, request, tmp_path, capsys, monkeypatch):
    shutil.copytree(request.getfixturevalue(name), tmp_path, dirs_exist_ok=True)
    if is_large:
        monkeypatch.setattr(sys.modules["inference.commands.export"], "MAX_INLINE_BYTES", 1000)
    result = export(model_dir=tmp_path / "model", output=tmp_path / "made/shop.onnx")
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    assert result["external_data"] == is_large == (moved / "shop.assets/weights.bin").exists()
    stored = onnx.load(moved / "shop.onnx").graph.initializer
    trained = [file.stat().st_size // 8 for file in tmp_path.glob("model/*/key")]
    assert sum(trained) == result["table_rows"] < 400  # of over 1,000 ids
    assert {rows + 1 for rows in trained} <= {tensor.dims[0] for tensor in stored if len(tensor.dims) == 2}

    frame = pd.read_csv(tmp_path / "valid.csv")
    frame.assign(tags=frame.tags.str.split("|")).to_parquet(tmp_path / "valid.parquet")
    expected = predicted(tmp_path / "model", tmp_path / "valid.csv", tmp_path)
    for rows in ("valid.csv", "valid.parquet"):
        found = example_scores(moved / "shop.onnx", tmp_path / rows, capsys)
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.slow
def test_the_example_needs_no_ctrforge(cli, model, raw, tmp_path):
    assert cli("export", "--model_dir", model, "--output", tmp_path / "m.onnx").code == 0
    lines = (raw / "valid.tsv").read_text().splitlines(keepends=True)[:50]
    (rows := tmp_path / "rows.tsv").write_text("".join(line.partition("\t")[2] for line in lines))
    absent = dict.fromkeys(["ctrforge", "inference", "preprocess", "torch", "onnx"])
    script = (
        f"import runpy, sys; sys.modules.update({absent}); runpy.run_path({str(EXAMPLE)!r}, None, '__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnx", rows], text=True)
    assert np.array(printed.split()[1:], float) == pytest.approx(predicted(model, rows, tmp_path), abs=1e-5)


def test_a_failed_export_leaves_the_last_one(cli, own_model, tmp_path, monkeypatch):
    command = ["export", "--model_dir", own_model, "--output"]
    assert cli(*command, tmp_path / "out/m.onnx").code == 0
    before = contents(tmp_path / "out")
    (own_model / "workflow/categories/0.C1.parquet").write_text("")
    cli(*command, tmp_path / "out/m.onnx").refused("0.C1.parquet is damaged")
    assert contents(tmp_path / "out") == before

    cli(*command, tmp_path / "m.bin").refused("--output must end in .onnx")
    (tmp_path / "mine.assets").mkdir()
    (tmp_path / "mine.assets/weights.bin").write_text("mine")
    cli(*command, tmp_path / "mine.onnx").refused("mine.assets holds files that are not an export's")
    (own_model / "manifest.json").unlink()
    cli(*command, tmp_path / "m.onnx").refused("has no manifest.json")
    monkeypatch.setitem(sys.modules, "onnx", None)
    cli(*command, tmp_path / "m.onnx").refused("`onnx` extra")


def test_the_example_refuses_another_models_assets(model, tmp_path, capsys):
    export(model_dir=model, output=tmp_path / "m.onnx")
    file = tmp_path / "m.assets/export.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "model": "another"}))
    with pytest.raises(ValueError, match="come from different models"):
        example_scores(tmp_path / "m.onnx", "rows.csv", capsys)


# For each version of export.json, the stored model that its sample was exported from, and that model's rows.
STORED = {1: ("v1/model", "raw.csv"), 2: ("v3-sequences/model", "v3-sequences/raw.csv")}
each_version = pytest.mark.parametrize("version", range(1, EXPORT_FORMAT.version + 1))


@each_version
def test_a_stored_export_scores_as_its_model_does(version, tmp_path, capsys):
    model, rows = (ROOT / "tests/data/formats" / name for name in STORED[version])
    found = example_scores(ROOT / f"tests/data/exports/v{version}/model.onnx", rows, capsys)
    assert found.reshape(48, -1)[:, 0] == pytest.approx(predicted(model, rows, tmp_path), abs=1e-5)


@each_version
def test_an_export_is_described_as_its_versions_sample_is(version, tmp_path):
    export(model_dir=ROOT / "tests/data/formats" / STORED[version][0], output=tmp_path / "model.onnx")
    written = json.loads((tmp_path / "model.assets/export.json").read_text())
    sample = ROOT / f"tests/data/exports/v{version}/model.assets/export.json"
    assert written == with_checksum(json.loads(sample.read_text()))
    assert written["format_version"] == version
