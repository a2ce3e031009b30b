"""What Vertex AI expects of a training container."""

import json
import os
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.cloud import ENTRYPOINT
from trainer import train


@pytest.fixture
def trial(monkeypatch, tmp_path):
    folders = {"MODEL": "model", "CHECKPOINT": "checkpoints", "TENSORBOARD_LOG": "logs"}
    for name, folder in folders.items():
        monkeypatch.setenv(f"AIP_{name}_DIR", f"{tmp_path}/{folder}/")
    monkeypatch.setenv("CLOUD_ML_TRIAL_ID", "7")
    monkeypatch.setenv("CLOUD_ML_HP_METRIC_FILE", str(tmp_path / "hypertune/metrics"))
    return lambda: [json.loads(line) for line in (tmp_path / "hypertune/metrics").read_text().splitlines()]


def plotted(folder, tag):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)}


def test_every_auc_is_reported_and_the_saved_models_last(small, trial, tmp_path):
    result = train(**{**small, "max_iter": 300}, eval_interval=60, snapshot_interval=300)
    assert [(entry["trial"], int(entry["global_step"])) for entry in trial()] == [
        ("7", step) for step in (60, 120, 180, 240, 300, 301)
    ]
    *during, last = (float(entry["AUC"]) for entry in trial())
    assert last == result["auc"] == pytest.approx(max(during))
    assert during[-1] < last
    assert (tmp_path / "model/manifest.json").exists()
    assert (tmp_path / "checkpoints/snapshot-00000300/manifest.json").exists()
    assert list(plotted(tmp_path / "logs", "validation/auc").values()) == pytest.approx(during)
    losses = plotted(tmp_path / "logs", "train/loss")
    assert losses[300] < losses[60] < 1


def test_flags_win_over_the_environment(small, trial, tmp_path):
    given_folders = {
        f"{name}_dir": tmp_path / "own" / name for name in ("model", "checkpoint", "tensorboard")
    }
    train(**small, **given_folders, snapshot_interval=30)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hypertune", "own"]
    assert all(any(folder.iterdir()) for folder in given_folders.values())


def test_divergence_reports_no_nan(cli, data, trial):
    flags = ["--optimizer", "sgd", "--lr", 1e4, "--warmup_steps", 10**4, "-r", 1, "-i", 999, "--hidden", 8]
    cli("train", "-t", data / "train", "-v", data / "valid", *flags).refused("diverged", code=1)
    assert trial()
    assert all(0 < float(entry["AUC"]) < 1 for entry in trial())


def test_a_metric_file_that_cant_be_written_fails_at_once(cli, data, trial, tmp_path):
    (tmp_path / "hypertune").write_text("a file where the folder goes")
    cli("train", "-t", data / "train", "-v", data / "valid").refused("metric file can't be written")


def test_tensorboard_is_needed_only_where_it_is_asked_for(cli, data, trial, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    command = ["train", "-t", data / "train", "-v", data / "valid", "-i", 1, "--hidden", 2]
    cli(*command, "--tensorboard_dir", "events").refused("needs the `tensorboard` extra")
    assert cli(*command).code == 0


@pytest.mark.slow
def test_a_jobs_every_line_is_json_with_a_severity(data, tmp_path):
    model = "import warnings\nfrom ctrforge.models import dlrm\nwarnings.warn('two\\nlines')\n"
    (tmp_path / "mine.py").write_text(model)
    (tmp_path / "trainer.py").write_text("raise SystemExit('the current folder hid the package')")

    def entries(*words):
        environment = {**os.environ, "CLOUD_ML_JOB_ID": "1", "CLOUD_ML_HP_METRIC_FILE": f"{tmp_path}/metrics"}
        done = subprocess.run(
            [ENTRYPOINT, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return [json.loads(line) for line in (done.stderr + done.stdout).splitlines()]

    lines = entries(
        "-t", data / "train", "-v", data / "valid", "--model_dir=m", "--model=mine.py:dlrm", "-i", "2.0"
    )
    assert {line["severity"] for line in lines} == {"INFO", "WARNING"}
    assert lines[-1]["steps"] == 2
    (line,) = entries("evaluate", "--model_dir=m", "--data=x", "--batch_size=2048.5")
    assert (line["severity"], line["message"]) == (
        "ERROR",
        "--batch_size must be a whole number, not '2048.5'.",
    )
