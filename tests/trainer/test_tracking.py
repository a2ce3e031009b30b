"""The event log and the trackers, each read back with its own library."""

import importlib.util
import json
import subprocess
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from ctrforge import DivergedError, SettingsError
from tests.support.graphs import declared_case
from tests.support.helpers import as_batch, events, make_network, random_table
from trainer import train
from trainer.trackers import background
from trainer.trackers.experiments import MLflow


@pytest.fixture(autouse=True)
def quiet_trackers(offline, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


def curve(model, kind, name):
    return [(event["step"], event[name]) for event in events(model, kind)]


def test_the_log_tells_the_whole_run(small, tmp_path):
    result = train(**small, model_dir=tmp_path, run_name="first", warmup_steps=20, throughput_warmup=10)
    (start,), steps, (end,) = (events(tmp_path, kind) for kind in ("start", "train", "result"))
    assert (start["run_name"], start["settings"]["model_args"]["dim"], start["hardware"]["device"]) == (
        "first",
        4,
        "cpu",
    )
    assert curve(tmp_path, "train", "lr") == [(10, 0.005), (20, 0.01), (30, 0.01)]
    assert steps[0]["eta_seconds"] > steps[-1]["eta_seconds"] == 0
    assert all(0.5 < event["accuracy"] < 0.9 and event["loss"] > 0 for event in steps[1:])
    assert {
        name: end[name] for name in result if name not in ("seconds", "model_dir")
    }.items() <= result.items()
    warm_seconds = sum(1280 / event["rows_per_second"] for event in steps[1:])
    assert result["mean_train_throughput"] == pytest.approx(2560 / warm_seconds)
    assert result["best_eval_throughput"] >= result["mean_eval_throughput"] > 0
    assert 0 < result["reader_wait_seconds"] < result["seconds"]
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])
@pytest.mark.parametrize("name", ["two labels", "two classes"])
def test_training_accuracy_is_that_of_the_scores(name, tuned):
    declared, schema = declared_case(name, 0)
    network, batch = make_network(declared, tuned), as_batch(random_table(schema, 200), declared.schema)
    network.train(batch, 0.1)  # gives every key its row
    network.accuracy()
    for _ in range(2):
        expected = np.mean((network.scores(batch) > 0.5) == batch.labels)
        network.train(batch, 0.1)
        assert network.accuracy() == pytest.approx(expected)


def test_a_failed_run_keeps_its_log_and_the_next_takes_it_up(small, tmp_path, monkeypatch):
    settings = {**small, "model_dir": tmp_path, "snapshot_interval": 20, "eval_interval": 5}

    def diverge(self, step):
        if step > 26:
            raise DivergedError(step, "as arranged")
        return 0.01

    with monkeypatch.context() as patch, pytest.raises(DivergedError):  # noqa: PT012
        patch.setattr("ctrforge.optimizer.Schedule.rate", diverge)
        train(**settings)
    assert events(tmp_path / "checkpoints", "validation")[-1]["step"] == 25
    train(**settings)
    for kind in ("train", "validation"):
        assert [event["step"] for event in events(tmp_path, kind)] == [5, 10, 15, 20, 25, 30]
    assert len({event["run_id"] for event in events(tmp_path, "start")}) == 1 < len(events(tmp_path, "start"))


def test_tensorboard_reads_the_named_run(small, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(**small, model_dir=tmp_path / "m", tensorboard_dir=tmp_path / "board", run_name="../a run")
    (folder,) = (tmp_path / "board").iterdir()
    board = EventAccumulator(str(folder)).Reload()
    for kind, name in [("train", "accuracy"), ("validation", "auc")]:
        points = [(point.step, point.value) for point in board.Scalars(f"{kind}/{name}")]
        np.testing.assert_allclose(points, curve(tmp_path / "m", kind, name), rtol=1e-6)
    assert b"    lr: 0.01" in board.Tensors("settings")[0].tensor_proto.string_val[0]


@pytest.mark.slow
def test_mlflow_reads_one_run_across_a_restart(small, tmp_path):
    from mlflow import MlflowClient

    uri = (tmp_path / "runs").as_uri()
    settings = {
        **small,
        "model_dir": tmp_path / "m",
        "mlflow_uri": uri,
        "run_name": "it's",
        "snapshot_interval": 20,
    }
    train(**{**settings, "max_iter": 20})
    result, client = train(**settings), MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("ctrforge").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["hidden"]) == ("it's", "FINISHED", "[16, 8]")
    assert run.data.metrics["auc"] == result["auc"]
    history = {
        point.step: point.value for point in client.get_metric_history(run.info.run_id, "validation/auc")
    }
    assert sorted(history) == [10, 20, 30]
    assert history[30] == curve(tmp_path / "m", "validation", "auc")[-1][1]


@pytest.mark.slow
def test_weights_and_biases_reads_the_offline_run(small, tmp_path):
    import wandb

    train(**small, model_dir=tmp_path / "m", wandb_project="clicks", run_name="second")
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    printed = subprocess.check_output(
        [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file], text=True
    )
    records = list(map(json.loads, printed.splitlines()))
    run = next(record["run"] for record in records if record["type"] == "run")
    assert (run["project"], run["display_name"], run["config"]["update"]["lr"]) == ("clicks", "second", 0.01)
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    points = [(row["step"], row["validation/auc"]) for row in rows if "validation/auc" in row]
    assert points == curve(tmp_path / "m", "validation", "auc")


@pytest.mark.parametrize("fault", ["at the start", "later", "silence"])
def test_a_failing_tracker_costs_one_warning(fault, small, tmp_path, monkeypatch, capsys):
    released = threading.Event()

    def handle_all(self, events):
        if fault == "silence":
            released.wait()
        elif fault == "at the start" or events[0]["event"] != "start":
            raise RuntimeError("the server is down")

    monkeypatch.setattr(MLflow, "handle_all", handle_all)
    monkeypatch.setattr(background, "CLOSING_SECONDS", 0.2)
    assert train(**small, model_dir=tmp_path, mlflow_uri="http://me:secret@127.0.0.1")["steps"] == 30
    released.set()
    assert capsys.readouterr().err.count("warning: MLflow missed a report") == 1
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.glob("*.json*"))


def test_events_that_queue_behind_a_slow_tracker_go_together():
    released, calls = threading.Event(), []

    def handle_all(events):
        released.wait()
        calls.append([event["step"] for event in events])

    tracker = MLflow(None, "clicks")
    tracker.handle_all, tracker.close = handle_all, calls.append
    feed = background.InBackground(tracker)
    for step in range(500):
        feed.handle({"event": "train" if step else "start", "step": step})
    released.set()
    feed.close(succeeded=True)
    assert calls == [[0], list(range(1, 500)), True]


def test_a_run_that_never_starts_closes_no_record():
    closed, tracker = [], MLflow(None, "clicks")
    tracker.close = closed.append
    background.InBackground(tracker).close(succeeded=False)
    assert closed == []


def test_a_missing_tracker_stops_the_run_at_once(small, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SettingsError, match="--wandb_project needs the `wandb` extra"):
        train(**small, wandb_project="clicks")


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_profile_has_ranges_memory_and_sparsity(kernels, small, data, tmp_path):
    settings = {**small, "kernels": kernels, "shuffle": False, "throughput_warmup": 0}
    train(**settings, model_dir=tmp_path, profile=True, profile_steps=3)
    names = [
        event["name"] for event in json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
    ]
    assert [names.count(name) for name in ("reading", "lookup", "dense layers", "update")] == [3] * 4
    assert "[memory]" in names
    sparsity = events(tmp_path, "profile")[0]["gradient_sparsity"]
    rows = pq.read_table(data / "train" / "part_0.parquet").to_pandas().filter(like="C")
    touched = np.mean([rows[start : start + 128].nunique().sum() for start in (0, 128, 256)])
    declared = sum(json.loads((tmp_path / "manifest.json").read_text())["slot_sizes"])
    assert sparsity["sparse_embedding1"] == pytest.approx(1 - touched / declared)
    assert sparsity["fc3.bias"] == 0
    assert {"fc1.weight", "weight_multiply1.weight"} < sparsity.keys()
