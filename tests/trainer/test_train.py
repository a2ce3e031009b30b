import enum
import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge import DivergedError, SettingsError
from ctrforge.engines.interface import Steppable
from ctrforge.graph import embedding, flatten, mlp
from ctrforge.loop import Loop
from ctrforge.metrics.monitor import Monitor
from ctrforge.store.model import SavedModel
from inference import evaluate
from preprocess import preprocess
from tests.support.helpers import GOLDEN, contents, rewrite_column, weight_files, with_last
from tests.support.oracle import Oracle
from trainer import train
from trainer.planning.model_source import ModelSource
from trainer.planning.run_schedule import RunSchedule
from trainer.settings import TrainSettings

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")


@pytest.fixture
def flags(data, tmp_path):
    folders = ["-t", data / "train", "-v", data / "valid", "--model_dir", tmp_path / "model"]
    return [*map(str, folders), "-b", "128"]


@pytest.fixture
def run(cli, flags):
    """A short run of a small DeepFM. Later flags override earlier ones."""
    return lambda *more: cli("train", *flags, "--hidden", "8", "--dim", "2", "-i", "12", "--json", *more)


def logged_aucs(outcome):
    return {int(step): float(auc) for step, auc in re.findall(r"step +(\d+) .* AUC ([\d.]+)", outcome.err)}


def test_the_folder_holds_hugectrs_files_and_true_metrics(model, data):
    sparse = [f"deepfm0_sparse_0.model/{name}" for name in ("key", "slot_id", "emb_vector")]
    files = {"deepfm.json", "deepfm_dense_0.model", *sparse, "metrics.json", "manifest.json", "events.jsonl"}
    assert set(contents(model)) == files | {f"workflow/{name}" for name in contents(data / "workflow")}

    rows = pq.read_table(data / "valid/part_0.parquet")
    scores, _ = Oracle(model, "deepfm").run(rows, SavedModel.find(model).schema)
    metrics = json.loads((model / "metrics.json").read_text())
    assert metrics["rows"] == 1111
    assert metrics["auc"] == pytest.approx(roc_auc_score(rows["label"], scores), abs=1e-5)
    assert metrics["logloss"] == pytest.approx(log_loss(rows["label"], scores), abs=1e-6)
    assert metrics["auc"] > 0.6  # five standard errors above chance


@pytest.mark.slow
def test_the_same_seed_gives_the_same_files_in_another_process(run, flags, tmp_path):
    assert run("--seed", 3).code == 0
    first = weight_files(tmp_path / "model")
    more = ["--hidden", "8", "--dim", "2", "-i", "12", "--seed", "3", "--num_workers", "1"]
    subprocess.run([sys.executable, "-m", "trainer.task", *flags, *more], check=True, capture_output=True)
    assert weight_files(tmp_path / "model") == first
    assert run("--seed", 4).code == 0
    assert weight_files(tmp_path / "model") != first


def test_with_no_length_it_stops_by_itself_and_keeps_the_best(run):
    outcome = run("-i", 0, "--num_epochs", 0, "--lr", 0.02)
    aucs, result = logged_aucs(outcome), outcome.json
    assert list(aucs) == list(range(10, result["steps"] + 1, 10))
    assert result["saved_step"] == max(aucs, key=aucs.get) == result["steps"] - 40
    assert result["auc"] == pytest.approx(max(aucs.values()), abs=5e-5)

    last = run("-i", 0, "--lr", 0.02, "--keep", "last").json
    assert last["saved_step"] == result["steps"]
    assert last["auc"] == pytest.approx(aucs[result["steps"]], abs=5e-5)


@pytest.mark.parametrize(
    ("more", "evaluated"),
    [
        (["-i", 25], [10, 20, 25]),
        (["-i", 0, "--num_epochs", 2, "-r", 30], [30, 60, 63]),
        (["-i", 7, "--num_epochs", 2], [7]),
        (["-i", 25, "-r", 0], [25]),
        (["-i", 99, "-r", 3, "--lr", 0, "--patience", 2], [3, 6, 9]),
    ],
)
def test_length_and_evaluation_flags(run, more, evaluated):
    # A rate of 0 still adds rows, which stay at their initial values; a batch of all rows adds them at once.
    outcome = run(*more, *(["-b", 4000] if "--patience" in more else []))
    assert list(logged_aucs(outcome)) == evaluated
    assert outcome.json["steps"] == evaluated[-1]


def test_evaluation_stays_a_bounded_share_on_huge_data():
    run_schedule = RunSchedule.of(
        TrainSettings(train_data="t", valid_data="v"), Monitor(), 2048, 4_000_000_000, 300 * 2048
    )
    assert (run_schedule.eval_interval, run_schedule.max_steps, run_schedule.patience) == (5000, None, 4)


def test_eval_batch_flags_only_cap(run):
    assert run("--eval_batches", 100, "--max_eval_batches", 300).json["rows"] == 1111
    assert run("--eval_batches", 2).json["rows"] == 256
    capped = run("--max_eval_batches", 2, "-r", 0)
    assert capped.json["rows"] == 1111
    assert logged_aucs(capped)[12] == pytest.approx(run("--eval_batches", 2, "-r", 0).json["auc"], abs=5e-5)


@pytest.mark.parametrize(
    "more",
    [
        *(["--optimizer", name] for name in ("adagrad", "SGD", "momentum", "nesterov")),
        ["--update-type", "local"],
        ["--lr", "0.002"],
        ["--warmup_steps", "5"],
        ["--decay_start", "2", "--decay_steps", "20"],
        ["--dropout_rate", "0.1"],
        ["--shuffle", "false"],
        ["--kernels", "reference"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_flag_changes_the_weights(run, more, tmp_path):
    assert run().code == 0
    usual = weight_files(tmp_path / "model")
    assert run(*more).code == 0
    assert weight_files(tmp_path / "model") != usual


def test_a_classic_hugectr_command_line_works(cli, tmp_path, monkeypatch):
    """Both file lists in one folder, generous sizes, and every flag."""
    folder = shutil.copytree(GOLDEN / "criteo/train", tmp_path / "processed")
    (folder / "_file_list.txt").unlink()
    (folder / "_train_file_list.txt").write_text(f"1\n{folder}/part_0.parquet\n")
    (folder / "_test_file_list.txt").write_text("1\n/where/it/was/part_1.parquet\n")
    monkeypatch.setenv("AIP_MODEL_DIR", str(tmp_path / "model"))
    command = f"""train --model_name ctr -t {folder}/_train_file_list.txt -v {folder}/_test_file_list.txt
        --schema {folder}/schema.pbtxt --dropout_rate 0.5 --num_dense_features 13 --num_sparse_features 26
        --nnz_per_slot 2 --lr 0.001 -i 4 --max_eval_batches 300 --eval_batches 100 --num_epochs 0 -b 64.0 -s 0
        --gpus [[0]] -r 1000 --display_interval 2 --workspace_size_per_gpu 300000 --num_workers 12
        --device cpu --json"""
    outcome = cli(*command.split(), "--slot_size_array", " ".join(["9999999"] * 26) + "\n")
    assert outcome.json["rows"] == 500
    assert re.findall(r"step +(\d+) .*rows/s", outcome.err) == ["2", "4"]
    (rows,) = SavedModel.find(tmp_path / "model").weights().tables
    keys, vectors = rows.keys, rows.vectors
    assert set(keys // 9_999_999) == set(range(26))
    assert vectors.shape == (len(keys), 11)
    assert (tmp_path / "model/ctr_dense_0.model").stat().st_size == 1_910_976


def test_multi_hot_data_from_nvtabular_trains(run):
    folders = ["-t", GOLDEN / "multihot/train", "-v", GOLDEN / "multihot/valid"]
    assert run(*folders, "--nnz_per_slot", 5).json["rows"] == 150
    run(*folders, "--nnz_per_slot", 4).refused("column 'genres'", "5 keys", "allows 4")


def test_config_lies_between_defaults_and_flags(run, tmp_path):
    (tmp_path / "c.yaml").write_text("lr: 1e-2\nmax-iter: 3\ndropout: 0.25\nmodel_name: mine\n")
    assert run("--config", tmp_path / "c.yaml").json["steps"] == 12
    settings = json.loads((tmp_path / "model/manifest.json").read_text())["settings"]
    assert (settings["lr"], settings["model_name"]) == (0.01, "mine")
    assert settings["model_args"] == {"dim": 2, "hidden": [8], "dropout": 0.25, "batch_norm": False}
    (tmp_path / "c.yaml").write_text("max_itr: 3\n")
    run("--config", tmp_path / "c.yaml").refused("c.yaml", "Did you mean max_iter?")


@pytest.mark.parametrize(
    ("config", "more", "expected"),
    [
        ("dim: 4", ["--model_args", '{"dim": 3}'], {"dim": 3, "dropout": 0.5}),
        ("dropout_rate: 0.1\nmax_iter:", ["--dropout", 0.25], {"dim": 10, "dropout": 0.25}),
        ("model_args: {dim: 4}", ["--model_args", '{"dropout": 0}'], {"dim": 4, "dropout": 0}),
    ],
)
def test_a_flag_overrides_any_spelling_in_the_config(cli, flags, config, more, expected, tmp_path):
    (tmp_path / "c.yaml").write_text(config)
    assert cli("train", *flags, "--hidden", 2, "-i", 1, "--config", tmp_path / "c.yaml", *more).code == 0
    settings = json.loads((tmp_path / "model/manifest.json").read_text())["settings"]
    assert settings["model_args"] == {**expected, "hidden": [2], "batch_norm": False}


def test_a_models_arguments_follow_their_annotations():
    Size = enum.Enum("Size", "small large")

    def model(x, size: Size = Size.small, pair: tuple[int, float] = (1, 1.0), limit: int | None = 3):
        pass

    arguments = ModelSource.find(model).arguments({"size": "large", "pair": "2 0.25", "limit": "none"})
    assert arguments == {"size": Size.large, "pair": (2, 0.25), "limit": None}


def test_a_model_and_preprocessed_data_dont_share_a_folder(run, cli, raw, own_data, own_model):
    run("--model_dir", own_data).refused("holds a workflow")
    cli("preprocess", "--preset", "criteo", "--train", raw / "valid.tsv", "--output", own_model).refused(
        "holds a model"
    )


def test_a_bad_row_that_only_the_last_evaluation_reads_is_found_first(run, own_data):
    rewrite_column(own_data / "valid/part_0.parquet", "I1", with_last(float("inf")))
    outcome = run("-v", own_data / "valid", "--max_eval_batches", 1)
    outcome.refused("row 1111")
    assert logged_aucs(outcome) == {}


OWN_MODEL = """
from ctrforge.graph import *

def tiny(x, width=3, layers=(4,), seed: int = 0):
    return mlp(flatten(embedding(x.select("C1", "C2").sparse, width)), [*layers, 1 + seed])
"""


@pytest.mark.parametrize("location", ["own_model.py", "own_model"])
@pytest.mark.slow
def test_a_users_model_trains_and_loads_without_its_code(location, cli, flags, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_model.py").write_text(OWN_MODEL)
    more = ["--model", f"{location}:tiny", "-i", 5, "--json"]
    trained = cli("train", *flags, *more, "--width", "5.0", "--layers", 6, 7, "--seed", 9).json
    assert SavedModel.find(tmp_path / "model").graph.dense_parameter_count == 66 + 49 + 8
    cli("train", *flags, *more, "--model_args", '{"seed": 1}').refused("one logit an example")
    cli("train", *flags, *more, "--width", 0).refused("own_model.py, line 5", "at least 1, not 0")
    cli("train", *flags, *more, "--dropout_rate", 0.1).refused("tiny has no argument 'dropout'")

    (tmp_path / "own_model.py").unlink()
    command = ["-m", "ctrforge", "evaluate", "--model_dir", "model", "--data", data / "valid", "--json"]
    evaluated = json.loads(subprocess.check_output([sys.executable, *command, "--batch_size", "128"]))
    assert all(
        evaluated[name] == pytest.approx(trained[name], abs=1e-12) for name in ("rows", "auc", "logloss")
    )


def test_python_takes_a_function_defined_on_the_spot(data, tmp_path):
    def model(x, dim: int = 2):
        return mlp(flatten(embedding(x.sparse, dim)), [1])

    folders = {"train_data": data / "train", "valid_data": data / "valid", "model_dir": tmp_path}
    result = train(**folders, model=model, dim=3, max_iter=5)
    assert SavedModel.find(tmp_path).weights().tables[0].vectors.shape[1] == 3
    assert evaluate(model_dir=tmp_path, data=data / "valid")["auc"] == result["auc"]
    with pytest.raises(SettingsError, match="no setting 'dims'. Did you mean dim"):
        train(**folders, model=model, dims=3)


@pytest.mark.parametrize(
    ("more", "fragments"),
    [
        pytest.param(["--gpus", "[[0,1,2,3]]"], ["--gpus [[0, 1, 2, 3]]", "--device cpu"], marks=no_gpu),
        pytest.param(["--device", "cuda"], ["no GPUs", "--device cpu"], marks=no_gpu),
        (["--gpus", "[[0,0]]"], ["different GPU numbers"]),
        (["--gpus", "[[0]"], ["matching brackets"]),
        (["--gpus", "[[0],[0]]", "--device", "cpu"], ["each of 2 machines", "started alone"]),
        (["--gpus", "[[0,1]]", "--device", "cpu", "--precision", "tf32"], ["NVIDIA's GPUs"]),
        (["--batch_size", "8", "-b", "8"], ["Give one of them"]),
        (["--compression", "fp16", "--device", "cpu"], ["only one"]),
        (["--compression_rank", "2"], ["powersgd only"]),
        (["--loss_scale", "8"], ["fp16 only"]),
        (["--precision", "tf32", "--device", "cpu"], ["NVIDIA's GPUs"]),
        (["--end_lr", "0.1"], ["--decay_start and --decay_steps"]),
        (["--hidden", "10000000000"], ["narrower layers"]),
        (["--inference_gpu", "0"], ["--engine hugectr only"]),
        (["-b", "2048.5"], ["--per_gpu_batch_size must be a whole number"]),
        (["--lr", "nan"], ["--lr must be a finite number"]),
        (["--lr", "-1"], ["at least 0"]),
        (["--max_it", "5"], ["no flag --max_it", "Did you mean --max_iter?"]),
        (["--optimizer", "lion"], ["one of adam, adagrad"]),
        (["--model", "deepmf"], ["Did you mean deepfm?"]),
        (["--model", "absent.py:f"], ["absent.py does not exist"]),
        (["--model", "absent.module:f"], ["No module named 'absent'"]),
        (["--model_name", "../up"], ["can't name files"]),
        (["--dropout", "1.5"], ["Dropout", "below 1"]),
        (["-i", "0", "-r", "0"], ["nothing would end the run"]),
        (["--num_dense_features", "12"], ["is 12", "has 13"]),
        (["--slot_size_array", "5 5"], ["has 2 sizes", "26 categorical"]),
        (["--slot_size_array", "5 " * 26], ["part_0.parquet, column 'C1'", "whose size 5"]),
        (["--dim", "1000", "--workspace_size_per_gpu", "1"], ["step 1", "has room for 87"]),
        (["-t", "absent"], ["absent does not exist"]),
        (["--model_dir", "/dev/null/model"], ["can't be written"]),
        (["--model_dir", "s3://bucket/model"], ["can't be reached"]),
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused(run, more, fragments, tmp_path):
    run(*more).refused(*fragments)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("split", "column", "change", "message"),
    [
        ("train", "C9", with_last(10**6), "part_0.parquet, column 'C9': id 1000000 is outside"),
        ("train", "I1", with_last(float("nan")), "part_0.parquet, row 4000, column 'I1': nan"),
        ("valid", "I1", with_last(float("inf")), "part_0.parquet, row 1111, column 'I1': inf"),
        ("valid", "label", lambda labels: [0.0] * len(labels), "column 'label': all 1,111 evaluated rows"),
    ],
)
def test_bad_data_is_named_and_the_earlier_model_stays(
    run, own_data, own_model, split, column, change, message
):
    before = contents(own_model)
    rewrite_column(own_data / split / "part_0.parquet", column, change)
    run("-t", own_data / "train", "-v", own_data / "valid").refused(own_data / split, message)
    assert contents(own_model) == before


def test_data_of_another_workflow_or_of_none_is_refused(run, raw, data, own_data, tmp_path):
    preprocess(train=raw / "valid.tsv", output=tmp_path / "other", preset="criteo")
    run("-v", tmp_path / "other/train").refused("other/train was made with another workflow")
    (tmp_path / "mixed.txt").write_text(
        f"2\n{data}/valid/part_0.parquet\n{tmp_path}/other/train/part_0.parquet\n"
    )
    run("-v", tmp_path / "mixed.txt").refused("other/train/part_0.parquet was made with another workflow")
    run("-v", GOLDEN / "criteo/valid").refused("another workflow", "column 'C1'")
    run("-t", raw / "train.tsv").refused("train.tsv is not a file list", "ctrforge preprocess")
    run("-t", data).refused(f"Name one of {data / 'train'}, {data / 'valid'}")
    (own_data / "train/schema.pbtxt").unlink()
    run("-t", own_data / "train").refused("column 'C1'", "may hold raw ids")


@pytest.mark.parametrize(
    "more", [["--lr", "100"], ["--lr", "1e30", "--optimizer", "sgd"], ["--lr", "1e300"]], ids=str
)
def test_divergence_stops_with_the_step(run, own_model, more):
    before = contents(own_model)
    run(*more).refused("diverged at step 2:", "--lr", code=1)
    assert contents(own_model) == before


def test_divergence_in_the_last_step_is_noticed(run):
    run("--lr", "1e30", "-i", 1).refused("diverged at step 1:", code=1)


def test_the_loop_names_the_step_within_one_call():
    class Scripted(Steppable):
        losses = iter([0.7] * 12 + [float("nan")] * 9)
        validate = None

        def train(self, steps):
            return [next(self.losses) for _ in range(steps)]

    with pytest.raises(DivergedError) as raised:
        Loop(Scripted(), max_steps=20, eval_interval=0).run()
    assert raised.value.step == 13


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(run, flags):
    assert not set("\x1b\r") & set(run().err)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trainer.task", *flags, "--hidden", "8", "-i", "20"]
    process = subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    try:
        while piece := os.read(ours, 65536):
            shown += piece
    except OSError:  # Linux reports the end of a terminal as an error
        pass
    assert process.wait() == 0
    assert b"100%" in shown
    assert b"validation AUC" in shown


@pytest.mark.parametrize("name", ["deepfm", "dlrm"])
@pytest.mark.slow
def test_defaults_reach_the_target_on_real_criteo(name, shared, tmp_path):
    files = {split: shared / f"data/criteo/{split}.tsv.gz" for split in ("train", "valid")}
    data = preprocess(**files, output=tmp_path, preset="criteo")
    result = train(
        train_data=data["train"],
        valid_data=data["valid"],
        model=name,
        model_dir=tmp_path / "model",
        target=0.762,
    )
    assert result["rows"] == 16_181
    assert result["auc"] >= 0.762
