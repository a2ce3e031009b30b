"""Runs on the stand-in HugeCTR that meet a signal or a planted fault, and still leave a model."""

import errno
import json
import os
import re
import signal
import subprocess
import tempfile

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from ctrforge import AfterTrainingError, EngineError, OutputError
from ctrforge.engines.embedded.learner import EmbeddedLearner
from ctrforge.engines.embedded.multiprocess.watchdog import RankLost
from ctrforge.engines.hugectr import saving
from ctrforge.engines.hugectr.engine import HugeCTREngine, HugeCTRLearner
from ctrforge.engines.hugectr.machines import Replica
from ctrforge.io import staging
from ctrforge.store.model import SavedModel
from inference import evaluate
from tests import standins
from tests.standins import install  # noqa: F401
from tests.support.cloud import ENTRYPOINT
from tests.support.helpers import contents, events, weight_files, without_live_log
from tests.support.launching import as_flags
from tests.support.oracle import Oracle
from trainer import train

# ruff: noqa: F811


def true_auc(folder, data):
    """From the folder's files, by code that is not ctrforge's."""
    model, rows = SavedModel.find(folder), pq.read_table(data / "valid/part_0.parquet")
    model.folder.verified_files()
    return roc_auc_score(rows["label"], Oracle(folder, model.files.name).run(rows, model.schema)[0])


def stored_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize("gpus", ["[[0]]", "[[0,1,2,3]]"])
@pytest.mark.parametrize("name", ["deepfm", "dlrm"])
@pytest.mark.slow
def test_a_default_run_passes_a_timed_checkpoint_sigterm_a_resume_and_scoring(name, gpus, data, tmp_path):
    """Only time differs from the defaults: the run has five steps, and ten minutes pass in a moment."""
    folders = ["-t", data / "train", "-v", data / "valid", "--model_dir", tmp_path]
    command = [
        ENTRYPOINT,
        *folders,
        "--model",
        name,
        "--gpus",
        gpus,
        "--checkpoint_minutes",
        "1e-9",
        "--json",
    ]
    command += ["--max_iter", "5", "--eval_interval", "2"]
    piped = {
        "env": standins.environment(),
        "text": True,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }
    with subprocess.Popen(command, **piped) as first:
        before = ""
        while "validation AUC" not in before and first.poll() is None:
            before += first.stderr.readline()
        first.terminate()
        log = before + first.stderr.read()
    assert first.returncode == 143, log
    assert f"saved {tmp_path}/checkpoints/step-00000002" in before
    (step,) = re.findall(r"SIGTERM at step (\d+); the same command resumes from there", log)

    second = subprocess.run(command, **piped)
    assert second.returncode == 0, second.stderr
    assert f"resuming from {tmp_path}/checkpoints/step-{int(step):08}" in second.stderr
    assert "warning:" not in log + second.stderr
    result = json.loads(second.stdout)
    assert result["steps"] > int(step)
    assert (result["rows"], result["auc"]) == pytest.approx((1111, true_auc(tmp_path, data)), abs=1e-5)
    assert events(tmp_path, "start")[-1]["hardware"]["engine"] == "hugectr"
    assert not (tmp_path / "checkpoints").exists()


@pytest.fixture
def settings(small, tmp_path):
    """One validation, at the end. The trial save is the first save, and the final one the second."""
    return {
        **small,
        "model_dir": tmp_path / "model",
        "engine": "hugectr",
        "gpus": [[0, 1]],
        "eval_interval": 0,
    }


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("get_eval_metrics:2:raise", "the last validation"),
        ("CreateInferenceSession:2:raise", "the final scoring"),
        ("predict:2:raise", "the final scoring"),
        ("predict:2:skip", "the final scoring"),
    ],
)
@pytest.mark.slow
def test_a_fault_in_hugectr_after_training_leaves_the_model(fault, step, install, settings, cli, data):
    install(faults=fault)
    folder = settings["model_dir"]
    cli("train", *as_flags(settings)).refused(f"step 30 is saved in {folder}, but {step} failed", code=4)
    assert stored_metrics(folder)["auc"] == pytest.approx(true_auc(folder, data), abs=5e-3)


@pytest.mark.parametrize("call", ["free:1", "CreateInferenceSession:2", "predict:2"])
@pytest.mark.slow
def test_an_abort_after_training_leaves_the_model_and_the_next_start_only_scores(call, settings, data):
    def run(faults):
        environment = standins.environment(faults=faults)
        return subprocess.run(
            [ENTRYPOINT, *as_flags(settings)], env=environment, capture_output=True, text=True
        )

    folder, aborted = settings["model_dir"], run(f"{call}:abort")
    assert aborted.returncode == -signal.SIGABRT
    assert f"saved the model of step 30 in {folder}" in aborted.stderr
    auc = true_auc(folder, data)
    assert run("Model:1:abort").returncode == 0
    assert (stored_metrics(folder)["rows"], stored_metrics(folder)["auc"]) == pytest.approx(
        (1111, auc), abs=1e-5
    )
    assert len(events(folder, "result")) == 1
    assert not [name for name in contents(folder) if name.startswith((".incoming", "checkpoints"))]


def failing(real, skipped=0, error=None):
    calls = iter(range(-skipped, 10**6))

    def call(*arguments, **named):
        if next(calls) >= 0:
            raise error or OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments, **named)

    return call


@pytest.mark.parametrize(
    "step",
    [
        "checking its files",
        "reading the engine's statistics",
        "freeing the engine's memory",
        "updating metrics.json",
        "the report to the tuning service",
        "removing the checkpoints",
    ],
)
@pytest.mark.slow
def test_a_fault_in_each_of_our_own_steps_leaves_the_model(
    step, install, settings, data, monkeypatch, tmp_path
):
    from hypertune import HyperTune

    from trainer import run

    install()
    monkeypatch.setenv("CLOUD_ML_HP_METRIC_FILE", str(tmp_path / "reports"))
    owner, name, skipped = {
        "checking its files": (saving, "check_saved_files", 1),
        "reading the engine's statistics": (HugeCTRLearner, "statistics", 0),
        "freeing the engine's memory": (HugeCTRLearner, "close", 0),
        "updating metrics.json": (staging.Staging, "keep", 0),
        "the report to the tuning service": (HyperTune, "report_hyperparameter_tuning_metric", 1),
        "removing the checkpoints": (run, "remove_unneeded_checkpoints", 0),
    }[step]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing(getattr(owner, name), skipped))
        with pytest.raises(AfterTrainingError, match=f"but {step} failed: .*Input/output error") as raised:
            train(**settings)
    assert (raised.value.failed_steps, raised.value.model_dir) == ((step,), str(settings["model_dir"]))
    auc = true_auc(settings["model_dir"], data)
    assert train(**settings)["auc"] == pytest.approx(auc, abs=1e-5)
    last_report = json.loads((tmp_path / "reports").read_text().splitlines()[-1])
    assert float(last_report["AUC"]) == pytest.approx(auc, abs=1e-5)


def test_a_model_that_cant_be_committed_is_saved_elsewhere(small, own_model, data, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = contents(own_model)
    monkeypatch.setattr(staging.Staging, "commit", failing(None))
    with pytest.raises(OutputError, match="can't be written.*The trained model is in (.*) instead") as raised:
        train(**small, model_dir=own_model, seed=1)
    assert without_live_log(own_model) == before
    (rescued,) = tmp_path.glob("ctrforge-model-*")
    assert str(rescued) in str(raised.value)
    assert evaluate(model_dir=rescued, data=data / "valid")["auc"] == pytest.approx(true_auc(rescued, data))


@pytest.mark.parametrize("effect", ["raise", "skip", "short"])
@pytest.mark.slow
def test_a_bad_graph_file_is_replaced_by_our_own(effect, install, settings, data, capsys):
    install(faults=f"graph_to_json:2:{effect}")
    assert train(**settings)["auc"] == pytest.approx(true_auc(settings["model_dir"], data), abs=1e-5)
    assert "warning: HugeCTR's deepfm.json can't be used" in capsys.readouterr().err


def test_a_save_that_fails_once_is_tried_again(install, settings):
    install(faults="save_params_to_files:2-2:short")
    assert train(**settings)["saved_step"] == 30


@pytest.mark.parametrize(
    "earlier", [{"eval_interval": 10}, {"snapshot_interval": 16}], ids=["best model", "checkpoint"]
)
@pytest.mark.slow
def test_earlier_weights_stand_in_for_a_save_that_keeps_failing(earlier, install, settings, data, capsys):
    install(faults="save_params_to_files:3:short=*/emb_vector")
    folder, (step,) = settings["model_dir"], earlier.values()
    with pytest.raises(
        AfterTrainingError, match=f"step {step} is saved .* saving the model of step 30 failed"
    ):
        train(**{**settings, **earlier})
    assert "warning: the model of step 30 could not be saved" in capsys.readouterr().err
    assert stored_metrics(folder)["auc"] == pytest.approx(true_auc(folder, data), abs=1e-5)
    assert (folder / "unverified-step-30/deepfm_dense_0.model").exists()
    install()
    assert train(**{**settings, **earlier})["saved_step"] == 30


def test_with_no_whole_weights_the_files_are_kept_beside_the_earlier_model(install, settings, own_model):
    install(faults="save_params_to_files:2:short=*/emb_vector")
    before = contents(own_model)
    with pytest.raises(EngineError, match="could not be saved.*emb_vector.*is in .*unverified-step-30"):
        train(**settings)
    assert contents(own_model).items() >= before.items()
    assert (own_model / "unverified-step-30/deepfm0_sparse_0.model/emb_vector").exists()


@pytest.mark.parametrize("file", ["*_opt_dense_0.model", "*_opt_sparse_0.model"])
def test_a_surprise_in_the_optimizers_dumps_costs_only_the_checkpoints(file, install, settings, capsys):
    install(faults=f"save_params_to_files:1:short={file}")
    assert train(**settings, snapshot_interval=20)["saved_step"] == 30
    first, second = (line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: "))
    assert "a trial checkpoint failed" in first
    assert "no checkpoint was saved at step 20" in second
    assert file[1:] in second
    assert not (settings["model_dir"] / "checkpoints").exists()


@pytest.mark.slow
def test_optimizer_state_that_hugectr_wont_load_costs_only_that_state(install, settings, capsys):
    install()
    train(**{**settings, "max_iter": 20}, snapshot_interval=20)
    calls = install(faults="load_sparse_optimizer_states:1:raise")
    train(**settings, snapshot_interval=20)
    assert sum(call["max_iter"] for call in calls.of("fit")) == 10
    assert "warning: HugeCTR's load_sparse_optimizer_states failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fault",
    [
        "save_params_to_files:1:skip",
        "save_params_to_files:1:short=*_dense_0.model",
        "get_eval_metrics:1:raise",
        "CreateInferenceSession:1:raise",
        "predict:1:skip",
    ],
)
@pytest.mark.slow
def test_what_would_fail_late_fails_after_the_first_step(fault, install, settings, own_model, cli):
    calls, before = install(faults=fault), contents(own_model)
    cli("train", *as_flags(settings)).refused("a trial save and load failed", "--preflight false", code=1)
    assert [call["max_iter"] for call in calls.of("fit")] == [1]
    assert contents(own_model) == before


@pytest.mark.slow
def test_the_trial_save_changes_nothing_and_can_be_left_out(install, settings, tmp_path):
    install()
    train(**{**settings, "model_dir": tmp_path / "tried"})
    install(faults="predict:1:raise")
    with pytest.raises(AfterTrainingError, match="the final scoring failed"):
        train(**settings, preflight=False)
    tried, untried = (contents(folder, "*.model") for folder in (tmp_path / "tried", settings["model_dir"]))
    assert tried == untried


@pytest.mark.slow
def test_the_final_scoring_on_several_ranks_takes_the_rows_that_eval_batches_names(small, tmp_path):
    settings = {**small, "per_gpu_batch_size": None, "batch_size": 16, "eval_batches": 8, "max_iter": 3}
    alone = train(**settings, model_dir=tmp_path / "one", dropout=0)
    together = train(**settings, model_dir=tmp_path / "two", dropout=0, gpus=[[0, 1]], device="cpu")
    assert (together["rows"], together["auc"]) == pytest.approx((128, alone["auc"]), abs=1e-4)


def test_weights_that_hugectr_wrote_before_its_save_raised_are_kept(install, settings, data, monkeypatch):
    def save(self, prefix, real=Replica.save):
        real(self, prefix)
        raise EngineError("HugeCTR failed to dump its optimizer.")

    install()
    monkeypatch.setattr(Replica, "save", save)
    with pytest.raises(AfterTrainingError, match="step 30 is saved .* checking its files failed"):
        train(**settings, preflight=False)
    folder = settings["model_dir"]
    assert stored_metrics(folder)["auc"] == pytest.approx(true_auc(folder, data), abs=1e-5)
    assert not [name for name in SavedModel.find(folder).folder.manifest["files"] if "_opt_" in name]


def test_a_model_whose_disk_fills_up_is_saved_on_another(small, model, monkeypatch, tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def save(self, folder, files, real=EmbeddedLearner.save):
        if tmp_path / "full" in folder.parents and self._network.state.step > 10:
            raise full
        real(self, folder, files)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(EmbeddedLearner, "save", save)
    monkeypatch.setattr(staging.Staging, "commit", failing(None, error=full))
    with pytest.raises(OutputError, match="No space left on device.*The trained model is in"):
        train(**small, model_dir=tmp_path / "full")
    (rescued,) = tmp_path.glob("ctrforge-model-*")
    assert weight_files(rescued) == weight_files(model)
    assert SavedModel.find(rescued).has_workflow


def test_a_run_that_replaced_its_own_start_is_not_trained_twice(small, own_model, monkeypatch):
    settings = {**small, "init_from": own_model, "model_dir": own_model, "snapshot_interval": 10}
    with monkeypatch.context() as patch:
        # A warm start is also validated at step 0.
        patch.setattr(EmbeddedLearner, "validate", failing(EmbeddedLearner.validate, skipped=3))
        with pytest.raises(AfterTrainingError, match="the last validation failed"):
            train(**settings)
    saved = contents(own_model, "deepfm_dense_0.model")
    assert train(**settings)["steps"] == 30
    assert contents(own_model, "deepfm_dense_0.model") == saved


def test_a_rank_lost_after_training_keeps_the_exit_code_that_vertex_ai_retries(
    small, cli, monkeypatch, tmp_path
):
    monkeypatch.setenv("CLOUD_ML_JOB_ID", "1")
    monkeypatch.setenv("CLOUD_ML_HP_METRIC_FILE", str(tmp_path / "reports"))
    monkeypatch.setattr("ctrforge.cli.log_python_faults", lambda: None)
    monkeypatch.setattr(
        EmbeddedLearner, "validate", failing(EmbeddedLearner.validate, 2, RankLost("rank 1 has gone."))
    )
    assert cli("train", *as_flags({**small, "model_dir": tmp_path / "model"})).code == 134
    assert stored_metrics(tmp_path / "model")["saved_step"] == 20


def test_a_gpu_too_full_for_the_trial_scoring_costs_a_warning(install, settings, monkeypatch, capsys):
    def load(self, model, real=HugeCTREngine.load):
        if model.root.name == "attempt":
            raise EngineError("HugeCTR failed to score.") from RuntimeError("Runtime error: out of memory")
        return real(self, model)

    install()
    monkeypatch.setattr(HugeCTREngine, "load", load)
    assert train(**settings)["rows"] == 1111
    assert "warning: the GPU has no room for a trial scoring" in capsys.readouterr().err
