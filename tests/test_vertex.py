"""`ctrforge vertex`, with the real SDK on a loopback stand-in for the service."""

import json
import sys

import pytest

from ctrforge import SettingsError
from inference import evaluate
from tests.helpers import ROOT
from tests.test_studies import by_model, listed, ranged, write_study
from vertex.machines import Machine

CLOUD = ["--project", "my-project", "--image", "us-docker.pkg.dev/my-project/images/trainer:1"]
DATA = ["-t", "gs://b/data/train", "-v", "gs://b/data/valid"]
MODEL = """
from ctrforge.graph import concat, embedding, flatten, mlp
from sizes.widths import WIDTH

def mine(x, factors: int = 2):
    return mlp(concat(flatten(embedding(x.sparse, factors)), x.dense), [WIDTH, 1])
"""
RECIPE = """
from preprocess import Categorify, FillMissing, Normalize, Workflow
names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
features = (names[14:20] >> Categorify(freq_threshold=5)) + (names[1:3] >> FillMissing() >> Normalize())
workflow = Workflow(features, label="label", names=names)
"""


@pytest.fixture
def dry_run(cli, offline, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.aiplatform_v1", None)
    return lambda task, *words: cli("vertex", task, *CLOUD, "--output", "gs://b/job/", "--dry_run", *words)


@pytest.fixture
def call(cli, service):
    def run(task, *words):
        pace = [] if task == "cancel" else ["--poll_seconds", 0.05]
        own = [] if task in ("status", "cancel") else CLOUD
        return cli("vertex", task, *own, "--api_endpoint", service.endpoint, *pace, *words)

    return run


def test_from_raw_files_in_a_bucket_to_the_best_trials_model(
    call, service, bucket, raw, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files = {
        "mine.py": MODEL,
        "sizes/widths.py": "from .base import WIDTH",
        "sizes/base.py": "WIDTH = 8",
        "recipe.py": RECIPE,
        "secret.py": "not imported",
    }
    files["train.yaml"] = "model: mine.py:mine\nmax_iter: 40\nper_gpu_batch_size: 128\n"
    (tmp_path / "sizes").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    bucket.put(raw, "raw")
    sources = ["--train", bucket / "raw/train.tsv", "--valid", bucket / "raw/valid.tsv"]
    made = call(
        "preprocess", "--output", bucket / "data", "--json", "--", "--workflow", "recipe.py", *sources
    ).json
    assert (made["state"], made["output"]) == ("SUCCEEDED", bucket / "data")

    flags = ["--machine_type", "n2-standard-4", "--json", "--"]
    flags += ["-t", bucket / "data/train", "-v", bucket / "data/valid", "--config", "train.yaml"]
    job = call("train", "--output", bucket / "job", *flags, "--factors", 3).json
    assert (job["model_dir"], job["steps"]) == (bucket / "job/model", 40)
    assert sorted(name.split("/", 1)[1] for name in bucket.names("job/staged/")) == [
        "mine.py",
        "sizes/base.py",
        "sizes/widths.py",
        "train.yaml",
    ]
    assert len(bucket.names("job/logs/")) == 1

    file = write_study(tmp_path, ranged("lr", 1e-6, 1e9), listed("factors", 2, 4))
    service.points = [{"lr": 1e-6, "factors": 2.0}, {"lr": 1e9, "factors": 2.0}, {"lr": 0.01, "factors": 4.0}]
    command = ["tune", "--output", bucket / "study", "--study", file, "--max_trial_count", 3, *flags]
    study = call(*command).json
    assert [trial["state"] for trial in study["trials"]] == ["SUCCEEDED", "INFEASIBLE", "SUCCEEDED"]
    assert json.dumps(study["parameters"]) == '{"lr": 0.01, "factors": 4}'
    assert study["model_dir"] == bucket / "study/3/model"
    assert evaluate(model_dir=study["model_dir"], data=raw / "valid.tsv")["auc"] == pytest.approx(
        study["auc"]
    )
    assert all("severity" in json.loads(line) for log in service.logs for line in log.splitlines())

    printed = [line.split() for line in call("status", study["job"]).out.splitlines()]
    assert printed[:2] == [
        ["trial", "state", "AUC", "lr", "factors"],
        ["3", "succeeded", f"{study['auc']:.4f}", "0.01", "4"],
    ]
    assert ["parameters", "--lr=0.01", "--factors=4"] in printed
    call(*command).refused("holds another study's trials")
    call("train", "--output", bucket / "job", *flags, "-t", bucket / "absent").refused(
        "absent does not exist"
    )
    call("train", "--output", bucket / "job", *flags, "-t", bucket / "raw/train.tsv").refused("is no dataset")
    assert len(service.jobs) == 3


@pytest.fixture
def submit(call, service, bucket):
    bucket.write("data/_file_list.txt", b"never read")

    def run(states, *words):
        service.states = list(states)
        return call(
            "train", "--output", bucket / "job", *words, "--", "-t", bucket / "data", "-v", bucket / "data"
        )

    return run


@pytest.mark.parametrize("ending", ["FAILED", "CANCELLED", "EXPIRED", "PAUSED"])
def test_waiting_outlasts_an_outage_and_ends_on_every_bad_state(ending, submit):
    outcome = submit(["QUEUED", 503, "RUNNING", "RUNNING", ending])
    outcome.refused(f"ended as {ending}", code=1)
    shown = [line.split()[0] for line in outcome.err.splitlines() if line.endswith(" min")]
    assert shown == ["pending", "queued", "running", ending.lower()]


def test_a_job_can_be_left_looked_at_and_cancelled(submit, call, service):
    job = submit([], "--wait", "false", "--json").json["job"]
    assert call("status", job, "--json").json == {"job": job, "state": "PENDING"}
    submit([]).refused(f"{job} is still working")
    assert call("cancel", job, "--json").json["state"] == "CANCELLING"
    service.states = ["CANCELLING", "CANCELLED"]
    call("status", "--wait", job).refused("CANCELLED", code=1)
    call("status", job + "0").refused("Vertex AI refused to read", "404")
    call("status", "--job", "123").refused("not a job's full name")
    submit([], "--output", "gs://no-such-bucket/job").refused("can't be written")
    submit([], "--project", "forbidden").refused("refused to create the job", "403")


def test_a_request_holds_every_option_and_passes_the_sdks_schema(cli, offline, tmp_path):
    from google.cloud import aiplatform_v1

    options = ["--machine_type", "a2-highgpu-2g", "--replicas", 3, "--spot", "--disk_size_gb", 500]
    options += ["--service_account", "a@b.com", "--timeout_hours", 1.5, "--labels", "team=ads,n=1"]
    space = by_model(deepfm=listed("hidden", "8,4"), dlrm=ranged("dim", 4, 9, "integer"))
    command = ["vertex", "tune", *CLOUD, "--output", "gs://b/study/", "--study", write_study(tmp_path, space)]
    printed = cli(*command, *options, "--dry_run", "--", *DATA, "--engine", "embedded").out
    job = aiplatform_v1.HyperparameterTuningJob.from_json(printed)
    spec = job.trial_job_spec
    assert (job.max_trial_count, job.parallel_trial_count, dict(job.labels)) == (
        20,
        1,
        {"team": "ads", "n": "1"},
    )
    assert job.study_spec.measurement_selection_type.name == "LAST_MEASUREMENT"
    assert (
        job.study_spec.parameters[0]
        .conditional_parameter_specs[1]
        .parameter_spec.integer_value_spec.max_value
        == 9
    )
    assert [pool.replica_count for pool in spec.worker_pool_specs] == [1, 2]
    for pool in spec.worker_pool_specs:
        assert pool.container_spec.args == [
            "train",
            *DATA,
            "--engine",
            "embedded",
            "--metric=auc",
            "--gpus=[[0,1],[0,1],[0,1]]",
        ]
        assert (pool.machine_spec.accelerator_type.name, pool.machine_spec.accelerator_count) == (
            "NVIDIA_TESLA_A100",
            2,
        )
        assert pool.disk_spec.boot_disk_size_gb == 500
    assert (spec.scheduling.strategy.name, spec.scheduling.timeout.seconds) == ("SPOT", 5400)
    assert (spec.base_output_directory.output_uri_prefix, spec.service_account) == ("gs://b/study", "a@b.com")


def test_every_accelerator_is_one_that_the_sdk_knows(offline):
    from google.cloud import aiplatform_v1

    from vertex.machines import _BUILT_IN_GPUS, _N1_GPUS

    assert {*_N1_GPUS, *(name for name, _ in _BUILT_IN_GPUS.values())} <= set(
        aiplatform_v1.AcceleratorType.__members__
    )


@pytest.mark.parametrize(
    ("machine", "gpu", "counts"),
    [
        ("n1-highmem-2", "T4", [1, 2, 4]),
        ("n1-standard-8", "V100", [1, 2, 4, 8]),
        ("n1-highcpu-16", "V100", [2, 4, 8]),
        ("n1-standard-32", "P4", [2, 4]),
        ("n1-standard-32", "V100", [4, 8]),
        ("n1-highmem-96", "T4", [4]),
    ],
)
def test_an_n1_machine_takes_the_documented_counts(machine, gpu, counts):
    assert Machine.of(machine, f"nvidia-tesla-{gpu}", None).gpus == counts[0]
    for count in range(1, 9):
        if count in counts:
            assert Machine.of(machine, f"NVIDIA_TESLA_{gpu}", count).gpus == count
        else:
            with pytest.raises(SettingsError, match="--accelerator_count"):
                Machine.of(machine, f"NVIDIA_TESLA_{gpu}", count)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        (["--machine_type", "a2-highgpu-3g"], [], "no machine called"),
        (["--accelerator_count", 3], [], "always has 1"),
        (["--machine_type", "e2-standard-4", "--accelerator_count", 1], [], "takes no GPU"),
        (["--machine_type", "n1-standard-4", "--accelerator_type", "NVIDIA_TESLA_K80"], [], "must be one of"),
        (["--machine_type", "n1-standard-4"], ["--engine", "hugectr"], "need a GPU"),
        (["--replicas", 2], ["--engine", "hugectr"], "mpirun"),
        (["--labels", "Team=ads"], [], "is no label"),
        (["--output", "results"], [], "a folder in a bucket"),
        (["--image", "trainer"], [], "pushed image"),
        (["--region", "us-central1-a"], [], "must be a region"),
        (["--lr", 1], [], "go after `--`"),
        ([], ["--device", "cpu"], "idle"),
        ([], ["--gpus", "[[0]]"], "follows from the machine"),
        ([], ["--restart"], "every interruption"),
        ([], ["--hiden", 8], "Did you mean --hidden"),
        ([], ["--dropout", 1.5], "1.5"),
        ([], ["--model", "wdl", "--dim", 0], "width"),
        ([], ["--engine", "hugectr", "--shuffle", "true"], "can't shuffle"),
        (["--timeout_hours", 1e12], [], "at most"),
        ([], ["--dim", 2.5], "whole number"),
        ([], ["--decay_start", 5], "--decay_steps"),
        ([], ["-t", "data/train"], "can't reach"),
        ([], ["--model", "absent.py:mine"], "does not exist"),
        ([], ["--model", "in_the_image.models:mine", "--lr", "x"], "--lr must be"),
        ([], ["--config", "gs://b/train.yaml", "-b", 0], "at least 1"),
        ([], ["--slot_size_array", *[1000] * 25_001], "100,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_found_before_anything_is_sent(options, flags, message, dry_run):
    dry_run("train", *options, "--", *DATA, *flags).refused(message)


def test_a_dry_run_touches_no_bucket(dry_run, tmp_path):
    (tmp_path / "my recipe.py").write_text(RECIPE)
    outcome = dry_run(
        "preprocess", "--", "--train", "/gcs/b/day_0", f"--workflow={tmp_path}/my recipe.py:workflow"
    )
    *_, recipe, output = json.loads(outcome.out)["jobSpec"]["workerPoolSpecs"][0]["containerSpec"]["args"]
    assert recipe.startswith("--workflow=gs://b/job/staged/")
    assert (recipe.rpartition("/")[2], output) == ("my recipe.py:workflow", "--output=gs://b/job")
    dry_run("preprocess", "--", "--train", "gs://b/day_0").refused("give one recipe")
    outcome = dry_run(
        "tune", "--study", ROOT / "examples/study.yaml", "--", *DATA, "--model", "gs://b/mine.py:mine"
    )
    assert (outcome.code, outcome.err.count("warning: --model can't be read")) == (0, 1)
