import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from ctrforge import ModelError, OutputError, SettingsError
from ctrforge import graph as g
from ctrforge.engines.embedded import files as embedded_files
from ctrforge.engines.embedded.learner import EmbeddedLearner
from ctrforge.io.locking import exclusive
from inference import evaluate
from tests.support.cloud import ENTRYPOINT
from tests.support.helpers import contents, rewrite_column, weight_files, without_live_log
from tests.support.launching import as_flags
from trainer import train


def model_files(folder):
    return {name: content for name, content in weight_files(folder).items() if "checkpoints/" not in name}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir() if path.name != "events.jsonl")


@pytest.fixture
def interrupted(monkeypatch):
    """Trains until SIGTERM arrives during the given call of the learner's method."""

    def run(settings, method="train", call=3):
        real, calls = getattr(EmbeddedLearner, method), iter(range(call - 1, -1000, -1))

        def signalling(*arguments):
            if next(calls) == 0:
                signal.raise_signal(signal.SIGTERM)
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(EmbeddedLearner, method, signalling)
            with pytest.raises(SystemExit, match="143"):
                train(**settings)

    return run


def normalised(x):
    tables = g.concat(*(g.flatten(g.embedding(x.sparse, 3, shard_by=by)) for by in ("slot", "key")))
    return g.mlp(g.dropout(g.batch_norm(g.concat(tables, x.dense)), 0.2), [8, 1])


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"optimizer": "nesterov", "warmup_steps": 5, "decay_start": 10, "decay_steps": 30},
        {"optimizer": "sgd", "keep": "last", "shuffle": False},
        {"optimizer": "adagrad", "kernels": "reference"},
        {"model": normalised, "max_iter": 0, "patience": 2, "lr": 0.03},
        {
            "model": normalised,
            "embedding_l2": 0.003,
            "ema_decay": 0.8,
            "weight_decay": 0.1,
            "embedding_lr": 0.02,
        },
    ],
    ids=lambda change: "-".join(change),
)
@pytest.mark.slow
def test_a_run_that_is_interrupted_again_and_again_ends_like_an_unbroken_one(
    change, small, interrupted, tmp_path
):
    settings = {**small, "max_iter": 70, "eval_interval": 10, **change}
    if "model" in change:
        del settings["hidden"], settings["dim"]
    unbroken = train(**settings, model_dir=tmp_path / "unbroken")
    settings["model_dir"] = tmp_path / "broken"
    for method, call in [("train", 2), ("validate", 2), ("validate", 1), ("train", 2)]:
        interrupted(settings, method, call)
    assert checkpoints(tmp_path / "broken") == ["step-00000020", "step-00000030"]
    resumed = train(**settings)
    assert model_files(tmp_path / "broken") == model_files(tmp_path / "unbroken")
    assert contents(tmp_path / "broken").keys() == contents(tmp_path / "unbroken").keys()
    varying = {
        name: 0 for name in unbroken if name.endswith(("seconds", "throughput", "_to_best", "model_dir"))
    }
    assert {**resumed, **varying} == {**unbroken, **varying}


def test_the_best_model_from_before_an_interruption_is_the_one_saved(small, interrupted, tmp_path):
    settings = {**small, "max_iter": 300, "eval_interval": 30}
    unbroken = train(**settings, model_dir=tmp_path / "unbroken")
    assert unbroken["saved_step"] < 270
    interrupted({**settings, "model_dir": tmp_path / "broken"}, "validate", 10)
    train(**settings, model_dir=tmp_path / "broken")
    assert model_files(tmp_path / "broken") == model_files(tmp_path / "unbroken")


# Imports once and forks for each start, which makes twenty starts quick. Threads begin only in the children.
FORKING = """
import os, sys, torch.fx.experimental.symbolic_shapes, ctrforge.engines.embedded.choice, trainer.task
from numba.core.registry import cpu_target

cpu_target.target_context.refresh()
for line in sys.stdin:
    if (child := os.fork()) == 0:
        print(os.getpid(), flush=True)
        os._exit(trainer.task.command.run(sys.argv[1:]))
    print("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.slow
def test_sigkill_at_twenty_random_moments_changes_nothing(small, tmp_path):
    settings = {**small, "max_iter": 1500, "eval_interval": 20, "lr": 0.0003}
    train(**settings, model_dir=tmp_path / "unbroken")
    folder, moments, mid_save = tmp_path / "broken", random.Random(0), 0
    flags = as_flags({**settings, "model_dir": folder, "checkpoint_minutes": 1e-9})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", FORKING, *flags], text=True, bufsize=1, **pipes) as starter:

        def line_with(*fragments):
            return next(line for line in starter.stdout if any(part in line for part in fragments))

        for _ in range(20):
            print(file=starter.stdin)
            child = int(starter.stdout.readline())
            assert "ended" not in line_with("ended", moments.choice(["training ", " saved ", " saved "]))
            time.sleep(moments.uniform(0, 0.1))
            os.kill(child, signal.SIGKILL)
            assert line_with("ended").split()[-1] == "-9"
            mid_save += any(
                not (path / "manifest.json").exists() for path in folder.glob("checkpoints/step-*")
            )
    assert mid_save
    assert checkpoints(folder)
    train(**settings, model_dir=folder)
    assert model_files(folder) == model_files(tmp_path / "unbroken")
    assert contents(folder).keys() == contents(tmp_path / "unbroken").keys()


@pytest.mark.slow
def test_sigterm_reaches_the_trainer_through_the_entrypoint(small, tmp_path):
    flags = as_flags({**small, "model_dir": tmp_path, "max_iter": 10**6})
    with subprocess.Popen([ENTRYPOINT, *flags], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "validation AUC" in line)
        process.terminate()
        assert "the same command resumes" in process.stderr.read()
    assert process.returncode == 143
    assert len(checkpoints(tmp_path)) == 1


def test_snapshots_stay_and_are_models_while_other_checkpoints_go(small, raw, tmp_path):
    result = train(**small, model_dir=tmp_path, keep="last", snapshot_interval=10, checkpoint_minutes=1e-9)
    assert checkpoints(tmp_path) == [f"snapshot-000000{step}" for step in (10, 20, 30)]
    aucs = [
        evaluate(model_dir=tmp_path / "checkpoints" / name, data=raw / "valid.tsv")["auc"]
        for name in checkpoints(tmp_path)
    ]
    assert len(set(aucs)) == 3
    assert aucs[-1] == pytest.approx(result["auc"])


def test_a_finished_job_reports_again_without_training(small, own_model, monkeypatch, tmp_path):
    before = contents(own_model)
    monkeypatch.setenv("CLOUD_ML_HP_METRIC_FILE", str(tmp_path / "metrics"))
    with monkeypatch.context() as patch:
        patch.delattr(EmbeddedLearner, "train")
        result = train(**small, model_dir=own_model)
    assert contents(own_model) == before
    assert float(json.loads((tmp_path / "metrics").read_text())["AUC"]) == result["auc"]

    assert train(**small, model_dir=own_model, restart=True)["seconds"] != result["seconds"]
    (own_model / "deepfm_dense_0.model").write_bytes(b"damaged")
    train(**small, model_dir=own_model)
    assert (own_model / "deepfm_dense_0.model").read_bytes() == before["deepfm_dense_0.model"]
    assert train(**{**small, "max_iter": 31}, model_dir=own_model)["steps"] == 31


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 5}, "differs in the model\\."),
        ({"dropout": 0.1}, "differs in the model\\."),
        ({"lr": 0.02}, r"differs in --lr \(0.01 then, 0.02 now\)\."),
        ({"per_gpu_batch_size": 64}, "the batch size"),
        ({"max_iter": 5}, "past this run's last step"),
    ],
)
@pytest.mark.slow
def test_another_runs_checkpoint_is_refused_until_restart(change, message, small, interrupted, tmp_path):
    interrupted({**small, "model_dir": tmp_path})
    before = contents(tmp_path)
    with pytest.raises(SettingsError, match=f"{message}.*--restart"):
        train(**{**small, **change}, model_dir=tmp_path)
    assert without_live_log(tmp_path) == before
    train(**{**small, **change}, model_dir=tmp_path, restart=True)
    assert not (tmp_path / "checkpoints").exists()


def test_data_is_known_by_its_content_not_its_path(small, own_data, model, interrupted, tmp_path):
    interrupted({**small, "model_dir": tmp_path / "first"})
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    moved = {**small, "train_data": own_data / "train", "valid_data": own_data / "valid"}
    train(**moved, model_dir=tmp_path / "first")
    assert model_files(tmp_path / "first") == model_files(model)
    rewrite_column(own_data / "train/part_0.parquet", "label", lambda labels: labels[::-1])
    with pytest.raises(SettingsError, match="differs in the training data"):
        train(**moved, model_dir=tmp_path / "second")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(small, model, interrupted, tmp_path, capsys):
    settings = {**small, "model_dir": tmp_path, "checkpoint_minutes": 1e-9}
    interrupted(settings, call=4)
    (tmp_path / "checkpoints/step-00000099").mkdir()
    (tmp_path / "checkpoints/step-00000099/theirs.pt").write_text("another program's")
    older, newer, _ = (tmp_path / "checkpoints" / name / "state/dense" for name in checkpoints(tmp_path))
    whole = older.read_bytes()
    for file in (older, newer):
        file.write_bytes(whole[::-1])
    with pytest.raises(ModelError, match="every checkpoint .* is damaged"):
        train(**settings)
    older.write_bytes(whole)
    train(**settings)
    assert f"resuming from {older.parents[1]}" in capsys.readouterr().err
    assert model_files(tmp_path) == model_files(model)
    assert checkpoints(tmp_path) == ["step-00000099"]


def test_a_full_disk_costs_the_checkpoints_and_leaves_the_last_one_whole(
    small, model, interrupted, monkeypatch, tmp_path, capsys
):
    settings = {**small, "model_dir": tmp_path, "checkpoint_minutes": 1e-9}
    interrupted(settings)
    before = without_live_log(tmp_path)

    def fill(file, *content, write=embedded_files.write_array):
        if file.name != "dense":
            return write(file, *content)
        file.write_bytes(b"a part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(embedded_files, "write_array", fill)
    interrupted(settings, call=2)
    printed = capsys.readouterr().err
    assert f"no checkpoint was saved at step 16: {tmp_path / 'checkpoints'}" in printed
    assert "No space left on device" in printed
    assert "at step 20; the same command resumes from step 10" in printed
    assert without_live_log(tmp_path) == before
    train(**settings)
    assert model_files(tmp_path) == model_files(model)


def test_divergence_keeps_the_last_checkpoint(small, cli, data, tmp_path):
    settings = {**small, "model_dir": tmp_path, "checkpoint_minutes": 1e-9, "optimizer": "sgd"}
    cli("train", *as_flags({**settings, "lr": 1e4, "warmup_steps": 10**4, "max_iter": 1000})).refused(
        "diverged", code=1
    )
    assert evaluate(model_dir=tmp_path / "checkpoints" / checkpoints(tmp_path)[0], data=data / "valid")[
        "rows"
    ]


def test_continuing_in_place_is_done_once_and_never_from_an_older_start(small, own_model):
    settings = {**small, "init_from": own_model, "model_dir": own_model, "snapshot_interval": 10}
    settings["keep"] = "last"  # the starting model might otherwise stay the best
    first = train(**{**settings, "max_iter": 10})
    assert train(**{**settings, "max_iter": 10}) == first
    with pytest.raises(SettingsError, match="differs in the model of --init_from"):
        train(**settings)


def test_restart_deletes_nothing_for_a_run_that_cant_start(small, tmp_path):
    settings = {**small, "model_dir": tmp_path, "snapshot_interval": 20}
    train(**settings)
    with pytest.raises(OutputError):
        train(**settings, restart=True, tensorboard_dir=tmp_path / "metrics.json/events")
    assert checkpoints(tmp_path) == ["snapshot-00000020"]


def test_two_runs_cant_share_checkpoints(small, tmp_path):
    with exclusive(tmp_path / "checkpoints", ""), pytest.raises(OutputError, match="another run is using"):
        train(**small, model_dir=tmp_path)


def test_what_the_same_run_staged_on_another_machine_is_dropped(small, interrupted, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "pre-empted")
        patch.setattr("ctrforge.io.mirror.discard", lambda folder: None)
        interrupted({**small, "model_dir": tmp_path})
    assert list(tmp_path.glob(".incoming-*"))
    train(**small, model_dir=tmp_path)
    assert not list(tmp_path.glob(".incoming-*"))
