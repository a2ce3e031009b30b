"""The HugeCTR engine, on the stand-in for NVIDIA's module in tests/standins."""

# ruff: noqa: F811 (the `install` fixture is imported)
import ast
import itertools
import json
import runpy
import shutil
import sys
import tempfile
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from ctrforge import EngineError, GraphError, SettingsError
from ctrforge import graph as g
from ctrforge.compat.run import standing_in
from ctrforge.data.dataset import Dataset
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.hugectr.checks import check_graph
from ctrforge.engines.hugectr.sources import from_row
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.store.model import SavedModel
from inference import evaluate
from preprocess import preprocess
from tests.standins import LATEST, TARGET, install  # noqa: F401
from tests.support.graphs import CASES
from tests.support.helpers import (
    GOLDEN,
    contents,
    make_dataset,
    make_schema,
    random_table,
    rewrite_column,
    weight_files,
    with_last,
    without_live_log,
)
from tests.support.launching import assert_same_weights
from trainer import train

BEYOND_HUGECTR = {
    "regression": "SquaredErrorLoss",
    "deepfm, no sparse": "needs an embedding",
    "dlrm, no sparse": "needs an embedding",
    "weightless": "a dense layer with weights",
    "two labels": "several losses",
    "experts": "several losses",
    "two classes": "can't run CrossEntropyLoss",
    "two towers": "can't run .*: it has no such layer",
    "arithmetic": "can't run .*: it has no such layer",
    "script layers": "can't run Unflatten",
}
# A regularizer and BatchNorm both work on each GPU's share of a batch.
DEPENDS_ON_GPU_COUNT = {"normalised", "experts, one loss"}


@pytest.fixture
def run(cli, data, tmp_path):
    folders = ["-t", data / "train", "-v", data / "valid", "--model_dir", tmp_path / "model"]
    usual = [
        "--engine",
        "hugectr",
        "--gpus",
        "[[0]]",
        "--hidden",
        8,
        "--dim",
        2,
        "-b",
        101,
        "-i",
        12,
        "--json",
    ]
    return lambda *more: cli("train", *folders, *usual, *more)


def scores(model_dir, data, **settings):
    scorer = choose_engine(EngineSettings(**settings), "score").load(SavedModel.find(model_dir))
    return np.concatenate([scores for _, scores in scorer.score(Dataset.open(data), 100)])


def train_on_both(folder, settings, gpus, start_steps, ranks=1):
    """The results of HugeCTR in `folder / "theirs"` and of the embedded engine in `folder / "ours"`.

    The engines draw different random numbers, so both continue from one model, without dropout. Its
    `start_steps` must cover the training rows, so that it knows every key.
    """
    embedded = {"engine": "embedded", "device": "cpu", "shuffle": False}
    train(
        **{**settings, "lr": 0, "max_iter": start_steps, "num_epochs": None},
        **embedded,
        model_dir=folder / "start",
    )
    settings = {**settings, "init_from": folder / "start"}
    theirs = train(**settings, model_dir=folder / "theirs", engine="hugectr", gpus=[list(range(gpus))])
    layout = {"gpus": [list(range(ranks))]} if ranks > 1 else {}
    return theirs, train(**settings, **embedded, **layout, model_dir=folder / "ours")


@pytest.mark.parametrize(("release", "gpus"), [(TARGET, 1), (TARGET, 4), (LATEST, 1)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_graph_trains_as_on_the_embedded_engine(name, release, gpus, install, tmp_path):
    function, schema = CASES[name]
    data = make_dataset(tmp_path / "data", random_table(schema, 200), schema).source
    settings = {"train_data": data, "valid_data": data, "model": function, "rate": 0, "model_name": "m"}
    settings.update(batch_size=40, max_iter=9, eval_interval=3, keep="last", lr=0.01, seed=7)
    settings["regression"] = schema.task == "regression"
    if name == "bst":  # the keys' bias has no gradient, and Adam would scale its rounding errors up
        settings.update(optimizer="momentum", lr=0.1)
    install(release)
    if name in BEYOND_HUGECTR:
        with pytest.raises(GraphError, match=f"{BEYOND_HUGECTR[name]}.*--engine embedded"):
            train(**settings, model_dir=tmp_path / "theirs", gpus=[[0]])
        return
    theirs, ours = train_on_both(tmp_path, settings, gpus, 5, gpus if name in DEPENDS_ON_GPU_COUNT else 1)
    assert_same_weights(tmp_path / "theirs", tmp_path / "ours")
    assert weight_files(tmp_path / "theirs").keys() == weight_files(tmp_path / "ours").keys()
    assert SavedModel.find(tmp_path / "theirs").graph.nodes == SavedModel.find(tmp_path / "ours").graph.nodes
    if SavedModel.find(tmp_path / "theirs").graph.batch_norms:  # HugeCTR gathers their statistics afresh
        ours = evaluate(model_dir=tmp_path / "theirs", data=data, engine="embedded")
    assert (theirs["rows"], theirs["auc"]) == pytest.approx((200, ours["auc"]), abs=1e-6)
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize("name", [name for name in CASES if name not in BEYOND_HUGECTR])
@pytest.mark.slow
def test_every_graph_trains_afresh_with_dropout_and_both_engines_score_it_alike(name, install, tmp_path):
    function, schema = CASES[name]
    data = make_dataset(tmp_path / "data", random_table(schema, 200), schema).source
    install()
    train(
        train_data=data,
        valid_data=data,
        model=function,
        rate=0.25,
        batch_size=40,
        max_iter=3,
        model_dir=tmp_path / "m",
    )
    np.testing.assert_allclose(
        *(scores(tmp_path / "m", data, engine=engine) for engine in ("hugectr", "embedded")), atol=1e-6
    )


@pytest.mark.parametrize(
    ("optimizer", "update_type"),
    [
        *itertools.product(["adam", "momentum", "nesterov"], ["global", "local"]),
        ("adagrad", "global"),
        ("sgd", "global"),
    ],
)
@pytest.mark.slow
def test_each_optimizer_and_the_schedule_carry_over(optimizer, update_type, install, small, tmp_path):
    install()
    settings = {**small, "per_gpu_batch_size": None, "batch_size": 128, "dropout": 0, "keep": "last"}
    settings.update(
        optimizer=optimizer, update_type=update_type, warmup_steps=4, decay_start=9, decay_steps=30
    )
    train_on_both(tmp_path, settings, gpus=4, start_steps=32)
    np.testing.assert_allclose(
        *(scores(tmp_path / name, small["valid_data"], engine="embedded") for name in ("theirs", "ours")),
        atol=1e-6,
    )


@pytest.mark.slow
def test_on_real_criteo_rows_it_matches_the_embedded_engine_and_keeps_the_best(install, shared, tmp_path):
    files = {split: shared / f"data/criteo/{split}.tsv.gz" for split in ("train", "valid")}
    data = preprocess(**files, output=tmp_path / "data", preset="criteo-classic")
    settings = {"train_data": data["train"], "valid_data": data["valid"]}
    settings.update(num_epochs=3, hidden=[32], dropout=0, lr=0.005)
    calls = install()
    theirs, ours = train_on_both(tmp_path, settings, gpus=1, start_steps=64)

    assert sum(call["max_iter"] for call in calls.of("fit")) == theirs["steps"] == 190
    assert theirs["saved_step"] == ours["saved_step"] < 100
    assert theirs["rows"] == 16_181
    assert theirs["auc"] > 0.74
    np.testing.assert_allclose(
        scores(tmp_path / "theirs", tmp_path / "data/valid", engine="hugectr"),
        scores(tmp_path / "ours", tmp_path / "data/valid", engine="embedded"),
        atol=1e-5,
    )


def test_it_avoids_the_usual_mistakes(install, run, data, tmp_path):
    calls = install()
    outcome = run("--gpus", "[[0,1,2,3]]", "-b", 64, "--dim", 300, "--slot_size_array", *range(1000, 1026))
    assert (outcome.json["rows"], "[HCTR]" in outcome.err) == (1111, True)

    (solver,), (reader,), (table,) = map(calls.of, ["CreateSolver", "DataReaderParams", "SparseEmbedding"])
    assert (solver["vvgpu"], solver["batchsize"], solver["repeat_dataset"]) == ([[0, 1, 2, 3]], 256, True)
    assert (solver["max_eval_batches"], solver["batchsize_eval"], solver["seed"]) == (5, 220, 1)
    assert {tuple(call["slot_size_array"]) for call in [reader, *calls.of("predict")]} == {
        tuple(range(1000, 1026))
    }
    fullest = sum(range(1001, 1026, 4))
    assert table["workspace_size_per_gpu_in_mb"] == -(-fullest * 301 * 12 // 2**20)
    assert {(call["eval_interval"], call["snapshot"]) for call in calls.of("fit")} == {(0, 0)}
    caches = [
        (call["use_gpu_embedding_cache"], call["hit_rate_threshold"]) for call in calls.of("InferenceParams")
    ]
    assert (set(caches), len(caches)) == ({(False, 1.0)}, len(calls.of("predict")))
    assert not any("shape" in call for call in calls.of("DenseLayer"))
    assert not [name for name in contents(tmp_path / "model") if "_opt_" in name]


def test_cache_and_device_are_options(install, run):
    calls = install()
    assert run("--inference_gpu", 2, "--cache_size_percentage", 0.5, "--hit_rate_threshold", 0.9).code == 0
    names = [
        "device_id",
        "deployed_devices",
        "use_gpu_embedding_cache",
        "cache_size_percentage",
        "hit_rate_threshold",
    ]
    trial, final = ([given[name] for name in names] for given in calls.of("InferenceParams"))
    assert trial == final == [2, [2], True, 0.5, 0.9]


def test_a_later_release_trains_and_leaves_scoring_to_the_embedded_engine(install, run, cli, data, tmp_path):
    calls = install(LATEST)
    trained = run().json
    command = ["evaluate", "--model_dir", tmp_path / "model", "--data", data / "valid", "--json"]
    evaluated = cli(*command).json
    for name in ("rows", "auc", "logloss"):
        assert evaluated[name] == pytest.approx(trained[name], abs=1e-6)
    assert calls.of("predict") == []
    cli(*command, "--engine", "hugectr").refused("no InferenceSession", "--engine embedded")


def test_auto_needs_both_the_module_and_a_gpu(install):
    install()
    assert choose_engine(EngineSettings()).name == "hugectr"
    assert choose_engine(EngineSettings(device="cpu")).name == "embedded"
    install(gpus=0)
    assert choose_engine(EngineSettings()).name == "embedded"


def test_a_missing_module_says_how_to_get_it(run):
    run().refused("merlin-hugectr:23.08", "not on PyPI", "--engine embedded")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--gpus", "[[0,4]]"], "needs GPU 4, but the driver shows 4"),
        (["--gpus", "[[0],[0]]"], "mpirun -n 2"),
        (["--precision", "bf16"], "no --precision bf16"),
        (["--compression", "fp16"], "no --compression"),
        (["--device", "cpu"], "embedded engine only"),
        (["--shuffle"], "can't shuffle"),
        (["--dim", 500, "--workspace_size_per_gpu", 1], "aborts when a table is full"),
        (["--hit_rate_threshold", 0.6], "needs a cache"),
    ],
)
def test_what_it_cant_do_is_refused_before_any_call(install, run, more, message):
    calls = install()
    run(*more).refused(message)
    assert calls == []


@pytest.mark.parametrize(
    ("layer", "columns", "message"),
    [
        (lambda x, vectors: g.weight_multiply(x.dense, 1025), 1, "WeightMultiply .* at most 1024"),
        (lambda x, vectors: g.fm_order2(g.linear(x.dense, 2050), 1025), 1, "FmOrder2 .* at most 1024"),
        (lambda x, vectors: g.interaction(x.dense, vectors), 157, "Interaction .* 157 slots"),
    ],
)
def test_shapes_beyond_hugectrs_kernels_are_refused(layer, columns, message):
    def model(x):
        vectors = g.embedding(x.sparse, 2)
        return g.linear(g.concat(layer(x, vectors), g.flatten(vectors)), 1)

    with pytest.raises(GraphError, match=message):
        check_graph(declare(model, make_schema([5] * columns)).graph)


def test_several_losses_can_still_be_scored(install, tmp_path):
    function, schema = CASES["two labels"]
    data = make_dataset(tmp_path / "data", random_table(schema, 50), schema).source
    train(
        train_data=data,
        valid_data=data,
        model=function,
        rate=0,
        max_iter=3,
        model_dir=tmp_path / "m",
        device="cpu",
    )
    install()
    assert evaluate(model_dir=tmp_path / "m", data=data, compare_engines=True)["max_score_difference"] < 1e-6


def test_foreign_types_are_converted_and_bad_values_refused(install, run, tmp_path):
    calls = install()
    folder = shutil.copytree(GOLDEN / "criteo/train", tmp_path / "foreign")
    assert run("-t", folder, "-v", folder).code == 0
    expected = weight_files(tmp_path / "model")
    rewrite_column(folder / "part_1.parquet", "I1", lambda values: np.array(values, np.float64))
    rewrite_column(folder / "part_1.parquet", "C1", lambda values: np.array(values, np.int32))
    outcome = run("-t", folder, "-v", folder)
    assert weight_files(tmp_path / "model") == expected
    assert ("copying" in outcome.err, "HugeCTR would" in outcome.err) == (True, False)

    calls.clear()
    rewrite_column(folder / "part_0.parquet", "I2", with_last(None))
    run("-t", folder, "-v", GOLDEN / "criteo/valid").refused("part_0.parquet, row 500, column 'I2'")
    assert calls == []


@pytest.mark.parametrize("name", ["deepfm_dense_0.model", "deepfm0_sparse_0.model/emb_vector"])
def test_a_save_that_failed_in_silence_is_noticed(name, install, small, own_model):
    install(faults=f"save_params_to_files:1:short={name}")
    before = contents(own_model)
    with pytest.raises(EngineError, match=f"did not save the whole model.*{name}"):
        train(**small, model_dir=own_model)
    assert without_live_log(own_model) == before


def test_a_graph_file_that_was_cut_short_is_replaced(install, run, data, tmp_path):
    install(faults="graph_to_json:1:short")
    outcome = run()
    assert "deepfm.json can't be used" in outcome.err
    found = evaluate(model_dir=tmp_path / "model", data=data / "valid", engine="embedded")
    assert found["auc"] == pytest.approx(outcome.json["auc"], abs=1e-6)


def test_it_continues_from_a_saved_model(install, run, model, tmp_path):
    install()
    result = run("--init_from", model, "--dim", 4, "--hidden", 16, 8, "--lr", 0).json
    assert result["auc"] == pytest.approx(json.loads((model / "metrics.json").read_text())["auc"], abs=2e-3)


def test_one_command_compares_the_engines(install, model, data, monkeypatch):
    install()
    counts = []
    monkeypatch.setattr("ctrforge.engines.embedded.engine.share_cores", lambda asked: counts.append(asked))
    found = evaluate(model_dir=model, data=data / "valid", compare_engines=True, threads=1)
    assert found["max_score_difference"] < 1e-6
    assert counts[:1] == [1]
    session = sys.modules["hugectr"].inference.InferenceSession
    predict = session.predict
    monkeypatch.setattr(session, "predict", lambda *a, **k: predict(*a, **k) * 0.5)
    assert evaluate(model_dir=model, data=data / "valid", compare_engines=True)["max_score_difference"] > 0.1


@pytest.mark.parametrize(
    "more",
    [
        ["-i", 0, "--lr", 0.03],
        ["--model", "dcnv2", "--rank", 3, "--keep", "last"],
        ["--embedding_lr", 0],
        ["-r", 2, "--metric", "logloss", "--target", 5, "--eval_start", 3],
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_dry_runs_script_does_the_same_job(more, install, run, tmp_path, capsys):
    hostile = tmp_path / 'it\'s "a"\n{folder}\\'
    install()
    trained = run(*more).json
    expected = weight_files(tmp_path / "model")

    del sys.modules["hugectr"]
    outcome = run(*more, "--dry_run", "--model_dir", hostile)
    assert "memory on each GPU: about" in outcome.err
    assert not hostile.exists()
    (tmp_path / "script.py").write_text(outcome.json["script"])
    imports = [node for node in ast.walk(ast.parse(outcome.json["script"])) if isinstance(node, ast.Import)]
    assert {node.names[0].name for node in imports} <= {"json", "math", "os", "hugectr"}

    install()
    variables = runpy.run_path(str(tmp_path / "script.py"))
    assert {name: data for name, data in weight_files(hostile).items() if "_opt_" not in name} == expected
    assert (variables["step"], variables["auc"]) == pytest.approx((trained["steps"], trained["auc"]))
    (copy,) = (tmp_path / "scratch").glob("*/valid/*.parquet")
    assert pq.read_metadata(copy).num_rows == 11 * 101


@pytest.mark.slow
def test_an_embedding_rate_of_zero_freezes_the_tables_on_both_engines(install, tmp_path):
    schema = make_schema()
    data = make_dataset(tmp_path / "data", random_table(schema, 200), schema).source
    settings = {"train_data": data, "valid_data": data, "model": "fm", "batch_size": 40, "max_iter": 4}
    install()
    train_on_both(tmp_path, {**settings, "keep": "last", "lr": 0.01, "embedding_lr": 0}, 1, 5)
    assert_same_weights(tmp_path / "theirs", tmp_path / "ours")
    start, end = (SavedModel.find(tmp_path / name).weights() for name in ("start", "theirs"))
    assert sorted(end.tables[0].vectors.flat) == sorted(start.tables[0].vectors.flat)
    assert (end.dense != start.dense).all()


def test_a_dry_runs_script_also_runs_under_ctrforge_run(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "script.py").write_text(run("--dry_run", "--keep", "last").json["script"])
    with standing_in():
        variables = runpy.run_path(str(tmp_path / "script.py"))
    expected = run(
        "--engine", "embedded", "--device", "cpu", "--shuffle", "false", "--model_dir", tmp_path / "ours"
    )
    assert (variables["step"], variables["auc"]) == pytest.approx((12, expected.json["auc"]), abs=1e-6)


def test_a_dry_run_needs_no_gpu_and_prints_the_script_alone(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = run("--dry_run", "--json", "false", "--gpus", "[[0,1,2,3]]")
    assert outcome.out.startswith('"""Written by')
    assert "vvgpu=[[0, 1, 2, 3]]" in outcome.out
    run("--dry_run", "--dim", 500, "--workspace_size_per_gpu", 1).refused("aborts when a table is full")


@pytest.mark.parametrize("release", [TARGET, LATEST])
@pytest.mark.parametrize("optimizer", ["momentum", "adagrad", "sgd"])
@pytest.mark.slow
def test_resuming_restores_weights_optimizer_state_and_schedule(optimizer, release, install, small, tmp_path):
    """Adam is left out, as HugeCTR loses its count of steps. Each start reads whole epochs."""
    settings = {**small, "gpus": [[0, 1]], "per_gpu_batch_size": 250, "optimizer": optimizer, "dropout": 0}
    settings.update(
        warmup_steps=4, decay_start=6, decay_steps=20, keep="last", snapshot_interval=8, max_iter=16
    )
    install(release)
    train(**settings, model_dir=tmp_path / "unbroken")
    train(**{**settings, "max_iter": 10}, model_dir=tmp_path / "broken")
    calls = install(release)
    assert train(**settings, model_dir=tmp_path / "broken")["steps"] == 16
    assert sum(call["max_iter"] for call in calls.of("fit")) == 8
    resumed, unbroken = (SavedModel.find(tmp_path / name).weights() for name in ("broken", "unbroken"))
    assert resumed.dense == pytest.approx(unbroken.dense, abs=1e-6)
    ours, theirs = (w.tables[0].vectors[w.tables[0].keys.argsort()] for w in (resumed, unbroken))
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert not list((tmp_path / "broken").glob("*_opt_*"))

    with pytest.raises(SettingsError, match=r"the engine \(hugectr on 2 GPUs"):
        train(**{**settings, "gpus": [[0]], "per_gpu_batch_size": 500}, model_dir=tmp_path / "broken")


def test_a_resumed_reader_starts_at_the_file_it_had_reached(data):
    whole = Dataset.open(data / "train")
    parts = tuple(replace(whole.parts[0], row_groups=(rows,)) for rows in (10, 0, 20, 30))
    for row, first in [(0, 10), (9, 10), (10, 20), (59, 30), (75, 20)]:
        turned = from_row(replace(whole, parts=parts), row)
        assert (turned.parts[0].rows, turned.rows) == (first, 60)
