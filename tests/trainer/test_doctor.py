"""`ctrforge doctor` passes a sound machine, and reports each fault at the step that has it."""

import ast
import json
import os
import shutil
import sys

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge import SettingsError
from ctrforge.engines.diagnosis import check_shared_memory
from ctrforge.engines.embedded import diagnosis as embedded
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.self_check.verdict import _fall_back
from ctrforge.engines.hugectr import diagnosis as hugectr
from tests import standins
from tests.support.helpers import ROOT
from trainer.doctor import doctor, reference, report
from trainer.doctor.children import ChildResult, ChildRunner
from trainer.doctor.machine import EngineFacts, check_machine
from trainer.doctor.model_check import STAGES, ModelCheck, prepare_data
from trainer.doctor.settings import DoctorSettings
from trainer.doctor.steps import StepLog

pytestmark = pytest.mark.slow

ONE_GPU = EngineFacts("hugectr", "GPUs [[0]]", gpu_count=1, can_score=True)
MODEL_STEPS = [f"{model} {stage}" for model in ("deepfm", "dlrm") for stage in STAGES]

# A sitecustomize module that plants a hang or wrong numbers, which the stand-in can't do itself.
WRONG_RESULTS = """
import os, time
import numpy as np
from hugectr import _faults, _files

planted, run = os.environ["WRONG_RESULT"], _faults.run

def run_wrongly(name, action):
    if (planted, name) == ("hang", "CreateSolver"):
        print("waiting for NCCL", flush=True)
        time.sleep(600)
    result = run(name, action)
    if (planted, name) == ("scores", "predict"):
        result[700] += 0.01
    if (planted, name) == ("weights", "save_params_to_files"):
        for path in [path for path in _files.written if str(path).endswith("emb_vector")]:
            np.fromfile(path, "<f4")[::-1].copy().tofile(path)
    return result

_faults.run = run_wrongly
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A function that gives this process's children the stand-in HugeCTR and driver."""

    def set_up(wrong_result=None, **details):
        environment = standins.environment(**details)
        if wrong_result:
            (tmp_path / "site").mkdir()
            (tmp_path / "site/sitecustomize.py").write_text(WRONG_RESULTS)
            environment["PYTHONPATH"] += f":{tmp_path / 'site'}"
            environment["WRONG_RESULT"] = wrong_result
        for name, value in environment.items() - os.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.syspath_prepend(standins.FOLDER)  # children get this process's search path
        monkeypatch.syspath_prepend(standins.FOLDER / "without_mpirun")

    return set_up


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor")
    assert prepare_data(ChildRunner(folder, 300), ONE_GPU, StepLog())
    return folder / "data"


@pytest.fixture
def check_model(rows, tmp_path):
    """A function that runs one model's steps on HugeCTR, and returns them by their stage."""

    def run(time_limit=300, engine=ONE_GPU):
        shutil.copytree(rows, tmp_path / "data")
        steps = StepLog()
        flags = ["--engine=hugectr", "--gpus=[[0]]"]
        ModelCheck("dlrm", engine, flags, ChildRunner(tmp_path, time_limit), steps).run()
        return dict(zip(STAGES, steps.records, strict=True))

    return run


def statuses(steps):
    return {step["name"]: step["status"] for step in steps}


def test_the_embedded_engine_passes_and_a_jobs_folders_are_left_alone(cli, tmp_path, monkeypatch):
    for name in ("AIP_MODEL_DIR", "AIP_CHECKPOINT_DIR", "AIP_TENSORBOARD_LOG_DIR", "CLOUD_ML_HP_METRIC_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("CLUSTER_SPEC", "a child that read this would refuse it")
    monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(tmp_path))
    (tmp_path / "bucket").mkdir()
    outcome = cli("doctor", "--device", "cpu", "--json", "--output", "gs://bucket/report")
    result = outcome.json
    assert (result["ok"], result["engine"]) == (True, "embedded")
    assert statuses(result["steps"]).items() >= dict.fromkeys(["preprocess", *MODEL_STEPS], "ok").items()
    assert json.loads((tmp_path / "bucket/report/doctor.json").read_text()) == result
    assert [path.name for path in tmp_path.iterdir()] == ["bucket"]
    assert len(outcome.err.splitlines()) == len(result["steps"])


def test_hugectr_passes_on_four_gpus(machine):
    machine(gpus=4)
    result = doctor()
    assert (result["ok"], result["engine"], result["device"]) == (True, "hugectr", "GPUs [[0, 1, 2, 3]]")
    passed = dict.fromkeys(["driver", "GPU code", *MODEL_STEPS], "ok")
    assert statuses(result["steps"]).items() >= passed.items()
    assert "CUDA 12.2, and shows 4 x" in report.render(result)


@pytest.mark.parametrize(
    ("planted", "stage", "text"),
    [
        ({"faults": "compile:1:abort"}, "train", "killed by SIGABRT"),
        ({"faults": "fit:1:skip"}, "train", "did not learn"),
        # A run's first save is its checkpoint, and the second its model.
        ({"faults": "save_params_to_files:1:abort"}, "checkpoint", "killed by SIGABRT"),
        ({"faults": "save_params_to_files:1:short=*_opt_dense_0.model"}, "checkpoint", "no checkpoint was"),
        ({"faults": "load_dense_weights:1:skip"}, "resume", "dense weights were not restored"),
        ({"faults": "load_sparse_weights:1:skip"}, "resume", "lost keys"),
        ({"faults": "load_dense_optimizer_states:1:skip"}, "resume", "state for the dense weights"),
        ({"faults": "load_sparse_optimizer_states:1:skip"}, "resume", "state for the embeddings"),
        ({"faults": "save_params_to_files:2:raise"}, "save", "a fault was planted"),
        ({"faults": "save_params_to_files:2:abort"}, "save", "killed by SIGABRT"),
        ({"wrong_result": "weights"}, "save", "not the trained model"),
        ({"faults": "CreateInferenceSession:1:abort"}, "score", "killed by SIGABRT"),
        ({"wrong_result": "scores"}, "score", "differ from numpy's by up to 1.0e-02"),
    ],
    ids=lambda value: next(iter(value.values())) if isinstance(value, dict) else "",
)
def test_a_fault_is_reported_at_its_step(machine, check_model, planted, stage, text):
    machine(gpus=1, **planted)
    steps = check_model()
    failed = [name for name, step in steps.items() if step["status"] == "failed"]
    # Reversed embeddings spoil the checkpoint too.
    assert failed == (["resume", "save"] if planted == {"wrong_result": "weights"} else [stage]), steps
    assert text in steps[stage]["detail"]
    assert steps[stage]["remedy"]
    if "SIGABRT" in text:
        assert "a fault was planted" in report.render({"steps": [steps[stage]]})


def test_a_gpus_fallback_to_the_reference_path_is_a_warning(tmp_path, caplog):
    _fall_back("training", "the losses differ.", Communicator())
    outcome, steps = ChildResult(0, "", f"warning: {caplog.messages[-1]}\nwarning: another", 1), StepLog()
    check = ModelCheck("dlrm", ONE_GPU, [], ChildRunner(tmp_path, 1), steps)
    for name in ("dlrm train", "dlrm save"):
        assert check._record_step(name, outcome, lambda: "sound")
    assert statuses(steps.records) == {"dlrm train": "warning", "dlrm save": "ok"}
    assert "the losses differ" in steps.records[0]["detail"]


def test_a_hang_ends_at_the_time_limit(machine, check_model):
    machine(gpus=1, wrong_result="hang")
    steps = check_model(time_limit=3)
    assert [step["status"] for step in steps.values()] == ["failed", *["skipped"] * 4]
    assert "still running after 3 seconds" in steps["train"]["detail"]
    assert "--time_limit" in steps["train"]["remedy"]


@pytest.mark.parametrize(
    ("details", "status", "text"),
    [
        ({"capability": "6.1"}, "failed", "no code to score"),
        ({"capability": "10.0"}, "failed", "no code to train"),
        ({"capability": "8.9"}, "ok", "has code"),
        ({"release": standins.LATEST}, "skipped", "25.3.0"),
    ],
)
def test_hugectrs_build_is_held_against_the_gpus(machine, tmp_path, details, status, text):
    machine(**details)
    steps = StepLog()
    engine = check_machine(DoctorSettings(), ChildRunner(tmp_path, 300), steps)
    (step,) = [step for step in steps.records if step["name"] == "GPU code"]
    assert step["status"] == status
    assert text in step["detail"]
    assert engine.can_score == ("release" not in details)


def test_a_gpu_that_pytorch_cant_use_is_a_warning(machine, tmp_path):
    machine(driver_version=11000)
    steps = StepLog()
    check_machine(DoctorSettings(engine="embedded"), ChildRunner(tmp_path, 300), steps)
    assert statuses(steps.records)["GPU code"] == "warning"


def test_without_a_gpu_the_exit_code_is_1_and_the_rest_is_skipped(cli, machine):
    machine(gpus=0)
    outcome = cli("doctor", "--engine", "hugectr")
    assert outcome.code == 1
    assert "Remedy: In Docker, pass `--gpus all`" in outcome.out
    assert outcome.out.count("skipped") == len(MODEL_STEPS) + 1
    assert "These steps failed: engine." in outcome.out


def test_wrong_settings_are_refused_before_any_check(cli, tmp_path):
    (tmp_path / "file").touch()
    cli("doctor", "--output", tmp_path / "file/report").refused("can't be written")
    with pytest.raises(SettingsError, match="one machine"):
        doctor(gpus=[[0], [0]])


def test_a_containers_limits_are_warnings_with_dockers_flag(monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(total=64 << 20))
    assert "--ipc=host" in check_shared_memory().remedy
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(total=1 << 30))
    assert check_shared_memory().status == "ok"
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "gcc libc6-dev" in embedded.check_compiler().remedy
    if sys.platform == "linux":
        monkeypatch.setitem(hugectr._SET_MEMPOLICY, os.uname().machine, -1)  # a call that the kernel refuses
        assert "--cap-add SYS_NICE" in hugectr.check_memory_policy().remedy


def test_the_reference_is_independent_and_its_metrics_are_scikit_learns():
    tree = ast.parse((ROOT / "trainer/doctor/reference.py").read_text())
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert imported - sys.stdlib_module_names == {"numpy", "pyarrow"}
    random = np.random.default_rng(0)
    scores = random.integers(1, 20, 500) / 20
    labels = (random.random(500) < scores).astype(np.float32)
    assert reference.auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))
    assert reference.log_loss(labels, scores) == pytest.approx(log_loss(labels, scores))
