"""Distributed training from end to end, under torchrun, mpirun, Vertex AI's CLUSTER_SPEC and no launcher."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ctrforge import SettingsError
from ctrforge.data.dataset import Dataset
from ctrforge.engines.embedded.devices import choose_layout
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.models import deepfm
from ctrforge.runtime.launch import Launch, find_launch
from inference import evaluate
from tests import standins
from tests.support.cloud import ENTRYPOINT
from tests.support.helpers import ROOT, rewrite_column, with_last
from tests.support.launching import as_flags, assert_same_weights, mpirun, torchrun
from tests.support.replicas import PIPES, replicas
from tests.support.warm_starts import children
from trainer import train
from trainer.planning.initial_model import InitialModel
from trainer.planning.train_config import plan_training
from trainer.settings import TrainSettings

pytestmark = pytest.mark.slow

MODEL = """
from ctrforge.graph import concat, embedding, flatten, mlp

def both(x):
    tables = [flatten(embedding(x.sparse, 3, shard_by=by)) for by in ("slot", "key")]
    return mlp(concat(*tables, x.dense), [16, 1])
"""


@pytest.fixture(scope="module")
def job(data, tmp_path_factory):
    """Settings for a model with both shardings, and the folder and result of a run in one process."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "mine.py").write_text(MODEL)
    settings = {"train_data": data / "train", "valid_data": data / "valid", "model": f"{folder}/mine.py:both"}
    settings.update(batch_size=128, max_iter=40, eval_interval=20, device="cpu")
    return settings, folder, train(**settings, model_dir=folder)


def assert_matches_one_process(result, folder, job, ranks):
    _, expected_folder, expected = job
    assert (result["ranks"], result["rows"]) == (ranks, 1111)
    assert result["auc"] == pytest.approx(expected["auc"], abs=1e-5)
    assert_same_weights(folder, expected_folder)


@pytest.mark.parametrize(
    ("launcher", "ranks", "flags"),
    [
        (lambda: [*torchrun(2), "-m", "trainer.task"], 2, []),
        (lambda: [*torchrun(1), "-m", "trainer.task"], 2, ["--gpus=[[0,1]]"]),
        (lambda: [*mpirun(2), ENTRYPOINT], 2, ["--kernels=reference"]),
        (lambda: [*mpirun(2), ENTRYPOINT], 4, ["--gpus=[[0,1],[0,1]]"]),
    ],
    ids=["torchrun", "torchrun of one", "mpirun, by device", "mpirun, by machine"],
)
def test_a_launcher_gives_the_weights_of_one_process(launcher, ranks, flags, job, tmp_path):
    command = [*launcher(), *as_flags({**job[0], "model_dir": tmp_path}), *flags, "--json"]
    done = subprocess.run(command, timeout=200, **PIPES)
    assert done.returncode == 0, done.stderr
    assert_matches_one_process(json.loads(done.stdout), tmp_path, job, ranks)


def test_two_replicas_train_one_model_and_the_primary_alone_reports_and_exits_last(job, tmp_path):
    flags = [*as_flags({**job[0], "model_dir": tmp_path / "model"}), "--gpus=[[0,1],[0]]", "--json"]
    flags += ["--batch_size=126"]
    expected = train(**{**job[0], "batch_size": 126}, model_dir=tmp_path / "alone")
    primary, worker = replicas(
        flags, *({"CLOUD_ML_HP_METRIC_FILE": f"{tmp_path}/metrics{n}"} for n in (0, 1))
    )
    assert (*worker.communicate(timeout=200), worker.returncode, primary.poll()) == ("", "", 0, None)
    assert_matches_one_process(
        json.loads(primary.communicate(timeout=60)[0]),
        tmp_path / "model",
        (None, tmp_path / "alone", expected),
        3,
    )
    assert [file.name for file in tmp_path.glob("metrics*")] == ["metrics0"]


def test_a_mistake_that_only_the_primary_sees_ends_both_replicas(job, tmp_path):
    for process in replicas(as_flags({**job[0], "model_dir": tmp_path, "valid_data": "absent"})):
        last = json.loads(process.communicate(timeout=100)[1].splitlines()[-1])
        assert (process.returncode, last["severity"]) == (2, "ERROR")
        assert "absent does not exist" in last["message"]


def test_a_killed_rank_ends_the_job_and_sigterm_to_any_rank_saves_it(job, tmp_path):
    settings = {**job[0], "model_dir": tmp_path / "model", "max_iter": 10**6, "snapshot_interval": 16}
    command = [ENTRYPOINT, *as_flags(settings), "--gpus=[[0,1]]"]
    for signal_number, code, message in [
        (signal.SIGKILL, 1, "error: rank 1: it was killed by SIGKILL"),
        (signal.SIGTERM, 143, "stopped by SIGTERM"),
    ]:
        with subprocess.Popen(command, **PIPES) as leader:
            before = next(line for line in leader.stderr if "saved " in line)
            (child,) = children(leader.pid)
            os.kill(child, signal_number)
            assert message in leader.communicate(timeout=60)[1].splitlines()[-1]
        assert leader.returncode == code
        assert ("00000016" in before) == (signal_number == signal.SIGKILL)
        assert not Path(f"/proc/{child}").exists()
    steps = 5 + max(int(path.name.split("-")[1]) for path in (tmp_path / "model/checkpoints").glob("*-*"))
    ending = {"max_iter": steps, "snapshot_interval": 0}
    train(**{**settings, **ending})
    train(**{**settings, **ending, "model_dir": tmp_path / "unbroken"})
    assert_same_weights(tmp_path / "model", tmp_path / "unbroken")


def test_a_frozen_rank_ends_the_job(job, cli, monkeypatch, tmp_path):
    from ctrforge.engines.embedded.multiprocess import leader, watchdog

    real = leader._DistributedLearner.train

    def freezing(self, steps):
        monkeypatch.setattr(watchdog, "HEARTBEAT_TIMEOUT_SECONDS", 1)
        self._engine._rendezvous._children[1].send_signal(signal.SIGSTOP)
        return real(self, steps)

    monkeypatch.setattr(leader._DistributedLearner, "train", freezing)
    outcome = cli("train", *as_flags({**job[0], "model_dir": tmp_path}), "--gpus=[[0,1]]")
    outcome.refused("rank 1 has been silent", code=1)


def test_a_bad_row_is_named_and_the_next_run_in_the_process_works(job, cli, own_data, tmp_path):
    rewrite_column(own_data / "train/part_0.parquet", "I1", with_last(float("nan")))
    flags = [*as_flags({**job[0], "model_dir": tmp_path / "bad"}), "--gpus=[[0,1]]"]
    cli("train", *flags, "-t", own_data / "train").refused("part_0.parquet", "'I1'", "not a finite")

    namespace = {}
    exec(MODEL, namespace)  # a function that no other process could import
    settings = {**job[0], "model": namespace["both"], "batch_size": None, "per_gpu_batch_size": 32}
    result = train(
        **settings, lr=0.00025, scale_lr="linear", gpus=[[0, 1, 2, 3]], model_dir=tmp_path / "good"
    )
    assert_matches_one_process(result, tmp_path / "good", job, 4)
    assert evaluate(model_dir=tmp_path / "good", data=job[0]["valid_data"])["auc"] == pytest.approx(
        result["auc"]
    )


ON_HUGECTR = """
import json, sys
from mpi4py import MPI
from hugectr._process import calls
from trainer.task import command

rank = MPI.COMM_WORLD.rank
code = command.run(sys.argv[2:])
made = [[name, named.get("vvgpu") or named.get("max_iter") or named.get("prefix")] for name, named in calls]
json.dump(made, open(f"{sys.argv[1]}/calls{rank}", "w"))
sys.exit(code)
"""


def test_hugectr_spans_machines_under_mpirun(job, tmp_path):
    settings = {**job[0], "device": "auto", "shuffle": False, "init_from": job[1]}
    flags = [
        *as_flags({**settings, "model_dir": tmp_path / "model", "scratch_dir": tmp_path}),
        "--engine=hugectr",
    ]
    command = [*mpirun(2), sys.executable, "-c", ON_HUGECTR, tmp_path, *flags]
    done = subprocess.run(
        command, cwd=ROOT, env=standins.environment(gpus=2, real_mpi=True), timeout=200, **PIPES
    )
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"calls{rank}").read_text()) for rank in (0, 1))
    assert [call for call in first if call[0] != "graph_to_json"] == second
    assert second[0] == ["CreateSolver", [[0, 1], [0, 1]]]
    train(**settings, model_dir=tmp_path / "alone", engine="embedded")
    assert_same_weights(tmp_path / "model", tmp_path / "alone")


@pytest.mark.parametrize(
    ("launch", "gpus", "size", "devices"),
    [
        (Launch(), None, 4, {0: 0, 1: 1, 2: 2, 3: 3}),
        (Launch(), [[3, 1]], 2, {0: 3, 1: 1}),
        (Launch("torchrun", 5, 8, 1, 4), None, 8, {5: 1}),
        (Launch("torchrun", 2, 4, 0, 2), [[0, 1], [2, 3]], 4, {2: 2}),
        (Launch("mpirun", 1, 2), [[0, 1], [2, 3]], 4, {2: 2, 3: 3}),
        (Launch("CLUSTER_SPEC", 1, 3), None, 12, {4: 0, 5: 1, 6: 2, 7: 3}),
    ],
)
def test_each_rank_gets_its_gpu(launch, gpus, size, devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    layout = choose_layout(EngineSettings(gpus=gpus), launch, all_gpus=True)
    assert (layout.size, layout.devices) == (
        size,
        {rank: torch.device("cuda", n) for rank, n in devices.items()},
    )
    with pytest.raises(SettingsError, match="needs GPU 4"):
        choose_layout(EngineSettings(), Launch("torchrun", 4, 5, 4, 5), all_gpus=True)


def test_rank_variables_alone_are_no_launch_but_a_cluster_spec_is(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert find_launch() == Launch()
    pools = {"workerpool0": ["a:2222"], "workerpool1": ["b:2222", "c:2222"], "workerpool2": []}
    monkeypatch.setenv(
        "CLUSTER_SPEC", json.dumps({"cluster": pools, "task": {"type": "workerpool1", "index": 1}})
    )
    assert find_launch() == Launch("CLUSTER_SPEC", 2, 3, host="a", port=2222)
    monkeypatch.setenv("CLUSTER_SPEC", "{}")
    with pytest.raises(SettingsError, match="malformed"):
        find_launch()


def test_the_learning_rate_can_scale_with_the_square_root_of_the_world_size(data):
    dataset = Dataset.open(data / "train")
    declared = declare(deepfm, dataset.schema())

    def planned(gpus, **given):
        start = InitialModel("deepfm", declared.graph, declared.schema, {})
        return plan_training(
            TrainSettings(train_data="t", valid_data="v", **given), gpus, dataset, dataset, start
        )[0]

    training = planned(4, lr=0.1, scale_lr="sqrt")
    assert (training.schedule.rate(1), training.batch_size) == (0.2, 8192)
    with pytest.raises(SettingsError, match="does not divide among 2"):
        planned(2, batch_size=7)
