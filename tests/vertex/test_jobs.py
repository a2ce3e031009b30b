"""`ctrforge vertex`, with the real SDK on a loopback stand-in for the service."""

import json
import os
import sys

import pytest

from ctrforge import SettingsError
from inference import evaluate
from tests.support.clicks import FEATURES, click_log
from tests.support.cloud import Bucket, container_environment
from tests.support.days import preprocess_days
from tests.support.helpers import ROOT
from tests.support.studies import METRICS, by_model, listed, ranged, write_study
from trainer.doctor import report
from vertex import submit_doctor, submit_train
from vertex.jobs import disk
from vertex.jobs.machines import Machine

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
        polling = [] if task == "cancel" else ["--poll_seconds", 0.05]
        cloud_flags = [] if task in ("status", "cancel") else CLOUD
        return cli("vertex", task, *cloud_flags, "--api_endpoint", service.endpoint, *polling, *words)

    return run


@pytest.mark.slow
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
@pytest.mark.slow
def test_waiting_outlasts_an_outage_and_ends_on_every_bad_state(ending, submit):
    outcome = submit(["QUEUED", 503, "RUNNING", "RUNNING", ending])
    outcome.refused(f"ended as {ending}", code=1)
    shown = [line.split()[0] for line in outcome.err.splitlines() if line.endswith(" min")]
    assert shown == ["pending", "queued", "running", ending.lower()]


def test_a_failed_jobs_cause_is_awaited_but_not_for_ever(submit, monkeypatch):
    submit(["FAILED"]).refused("ended as FAILED: The replica ran out of memory", code=1)
    # A submission first looks at the folder's last job.
    submit(["FAILED", "FAILED", 404]).refused("ended as FAILED. Its logs", code=1)
    monkeypatch.setattr("vertex.jobs.submit._ERROR_DELAY_SECONDS", 0)
    submit(["FAILED", "FAILED"]).refused("ended as FAILED. Its logs", code=1)


def test_a_failed_job_names_the_model_in_its_folder(submit, bucket, model):
    assert "holds a model" not in submit(["FAILED"]).err
    bucket.put(model, "job/model")
    submit(["FAILED", "FAILED", 404]).refused(f"{bucket / 'job/model'} holds a model", code=1)


@pytest.mark.parametrize("secret", ["3f9a77c1d2", "ab9a77c1d2", "AKIA77C1D2"])
def test_a_secret_given_in_place_of_a_name_is_not_printed(secret, submit):
    outcome = submit([], "--env", "A=1", secret)
    outcome.refused("--env: item 2")
    assert secret not in outcome.err


def test_a_paused_job_keeps_its_folder(submit):
    submit(["PAUSED"]).refused("ended as PAUSED", code=1)
    submit([]).refused("customJobs/1 is paused")


def test_a_job_whose_acceptance_was_lost_is_found_by_its_label(submit, service):
    submit(["CANCELLED"])
    service.faults = {"create": 504}
    assert submit(["CANCELLED", "SUCCEEDED"], "--labels", "team=ads", "--json").json["job"].endswith("/2")
    assert [job["labels"].get("team") for job in service.jobs.values()] == [None, "ads"]

    service.faults = {"create": 504, "list": 403}
    submit([]).refused("failed to create the job", "504", code=1)
    service.faults = {}
    submit([]).refused("customJobs/3 is still working")
    assert len(service.jobs) == 3


def test_a_refused_submission_leaves_the_folder_to_its_last_job(submit):
    submit([], "--wait", "false")
    submit([403], "--project", "forbidden").refused("refused to create the job")
    submit([]).refused("customJobs/1 is still working")


def test_a_bucket_outside_the_region_gets_a_warning(submit, bucket, monkeypatch):
    assert "warning" not in submit(["SUCCEEDED"]).err
    distant = Bucket(os.environ["STORAGE_EMULATOR_HOST"], "US")
    outcome = submit(["SUCCEEDED"], "--output", distant / "job")
    assert (outcome.code, outcome.err.count("warning")) == (0, 1)
    assert f"gs://{distant.name} is in us, and the job runs in us-central1" in outcome.err

    monkeypatch.setattr("ctrforge.io.bucket.location", lambda name: None)
    outcome = submit(["SUCCEEDED", "SUCCEEDED"])
    assert (outcome.code, outcome.err.count(f"the location of gs://{bucket.name} can't be read")) == (0, 1)


def test_the_best_trial_is_the_best_that_left_a_model(call, service, bucket, model):
    name = "projects/1/locations/us-central1/hyperparameterTuningJobs/1"
    service.jobs[name] = {
        "name": name,
        "state": "JOB_STATE_SUCCEEDED",
        "studySpec": {"metrics": METRICS},
        "trialJobSpec": {"baseOutputDirectory": {"outputUriPrefix": bucket / "study"}},
        "trials": [
            {
                "id": id,
                "state": "SUCCEEDED",
                "finalMeasurement": {"metrics": [{"metricId": "AUC", "value": x}]},
            }
            for id, x in {"1": 0.7, "2": 0.9, "3": 0.8}.items()
        ],
    }
    bucket.write("study/2/model/events.jsonl", b"{}")
    call("status", name, "--wait").refused("no model in any trial's folder", code=1)
    result = call("status", name, "--json").json
    assert (result["best_trial"], "model_dir" in result) == ("2", False)

    for trial in "13":
        bucket.put(model, f"study/{trial}/model")
    outcome = call("status", name, "--wait", "--json")
    assert (outcome.json["auc"], outcome.json["model_dir"]) == (0.8, bucket / "study/3/model")
    assert f"trial 2 reached AUC 0.9000, but {bucket / 'study/2/model'} holds no model" in outcome.err


@pytest.mark.parametrize("is_mounted", [False, True])
def test_a_preprocessing_jobs_disk_fits_its_raw_files(
    is_mounted, call, service, bucket, tmp_path, monkeypatch
):
    sizes = {"raw/day_0": 100, "raw/day_1.gz": 30, "raw/unused": 7000, "valid/a.parquet": 10, "tiny.tsv": 1}
    for name, size in sizes.items():
        bucket.write(name, b"x" * size)
    if is_mounted:
        bucket.get("raw", tmp_path / bucket.name / "raw")
        bucket.get("valid", tmp_path / bucket.name / "valid")
        (tmp_path / bucket.name / "tiny.tsv").write_text("x")
        monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(tmp_path))
    # Each byte stands for a gigabyte.
    monkeypatch.setattr("vertex.jobs.disk._SCRATCH_PER_RAW_BYTE", disk._SCRATCH_PER_RAW_BYTE * 1e9)

    def submitted(options, train, valid):
        service.states = ["SUCCEEDED"] * 2
        flags = ["--preset", "criteo", "--train", bucket / train, "--valid", bucket / valid]
        outcome = call("preprocess", "--output", bucket / "data", "--json", *options, "--", *flags)
        (pool,) = service.jobs[outcome.json["job"]]["jobSpec"]["workerPoolSpecs"]
        return pool["diskSpec"]["bootDiskSizeGb"], "may need" in outcome.err

    assert submitted([], "raw/day_*", "valid") == (50 + 1.2 * (100 + 5 * 30 + 5 * 10), False)
    assert submitted([], "tiny.tsv", "tiny.tsv") == (100, False)
    assert submitted(["--disk_size_gb", 200], "raw/day_*", "valid") == (200, True)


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

    from vertex.jobs.machines import _BUILT_IN_GPUS, _COMPUTE_CAPABILITIES, _N1_GPUS

    offered = {*_N1_GPUS, *(name for name, _ in _BUILT_IN_GPUS.values())}
    assert offered <= set(aiplatform_v1.AcceleratorType.__members__)
    assert offered == set(_COMPUTE_CAPABILITIES)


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
        (["--labels", "Team=ads"], [], "is not a valid label"),
        (["--output", "results"], [], "a folder in a bucket"),
        (["--image", "trainer"], [], "pushed image"),
        (["--region", "us-central1-a"], [], "must be a region"),
        (["--env", "1ST=x"], [], "no variable's name"),
        (["--env", "AIP_MODEL_DIR=gs://b/m"], [], "reserved"),
        (["--env", "CLUSTER_SPEC={}"], [], "reserved"),
        (["--env", "NCCL_DEBUG="], [], "is empty"),
        (["--env", "NEVER_EXPORTED_ANYWHERE"], [], "is not set"),
        (["--env", *(f"V{n}=1" for n in range(101))], [], "takes 100"),
        (["--spot", "--flex_start"], [], "--spot and --flex_start"),
        (["--flex_start", "--reservation", "any"], [], "--flex_start and --reservation"),
        (["--flex_start", "--machine_type", "g4-standard-48"], [], "has none of them"),
        (["--flex_start", "--timeout_hours", 169], [], "at most 168"),
        (["--reservation", "projects/p/zones/us-east1-b/reservations/r"], [], "zones/us-central1-a"),
        (["--tensorboard", "projects/1/locations/us-east1/tensorboards/2"], [], "in the job's region"),
        (["--tensorboard", "projects/1/locations/us-central1/tensorboards/2"], [], "--service_account"),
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


def test_sequences_and_their_vectors_are_passed_on_if_the_job_can_reach_them(dry_run):
    raw = ["--", "--train", "gs://b/log.csv", "--label", "y", "--sequence", "seen:ad", "--known_values"]
    assert "seen:ad" in dry_run("preprocess", *raw, "gs://b/ads.csv:ad").out
    dry_run("preprocess", *raw, "ads.csv:ad").refused("ads.csv, which the job can't reach")
    din = ["--", *DATA, "--model", "din", "--freeze_vectors"]
    assert "gs://b/ads.csv:ad" in dry_run("train", *din, "--vectors", "gs://b/ads.csv:ad").out
    dry_run("train", *din, "--vectors", "ads.csv").refused("ads.csv, which the job can't reach")
    dry_run("train", *din).refused("applies with --vectors only")


@pytest.fixture
def spec_of(cli, offline):
    """A training job's spec, as the SDK reads a dry run's request."""
    from google.cloud import aiplatform_v1

    def run(*options):
        outcome = cli("vertex", "train", *CLOUD, "--output", "gs://b/job", "--dry_run", *options, "--", *DATA)
        return aiplatform_v1.CustomJob.from_json(outcome.out).job_spec

    return run


@pytest.mark.parametrize(
    ("machines", "disk_type"),
    [
        ("n4-highmem-2 a3-ultragpu-8g a4-highgpu-8g a4x-highgpu-4g g4-standard-48", "hyperdisk-balanced"),
        ("n1-standard-4 n2-highcpu-16 e2-standard-4 g2-standard-4 a2-ultragpu-1g a3-megagpu-8g", "pd-ssd"),
    ],
)
def test_the_boot_disks_type_fits_the_machine(machines, disk_type, spec_of):
    for machine in machines.split():
        assert spec_of("--machine_type", machine).worker_pool_specs[0].disk_spec.boot_disk_type == disk_type


def test_a_job_can_queue_use_a_reservation_and_report_to_tensorboard(spec_of):
    assert spec_of("--flex_start").scheduling.strategy.name == "FLEX_START"
    name = "projects/p/zones/us-central1-b/reservations/r"
    for options, expected in [
        ([], ("TYPE_UNSPECIFIED", "", [])),
        (["--reservation", "any"], ("ANY_RESERVATION", "", [])),
        (
            ["--reservation", name],
            ("SPECIFIC_RESERVATION", "compute.googleapis.com/reservation-name", [name]),
        ),
    ]:
        affinity = spec_of(*options).worker_pool_specs[0].machine_spec.reservation_affinity
        assert (affinity.reservation_affinity_type.name, affinity.key, affinity.values) == expected
    board = "projects/1/locations/us-central1/tensorboards/2"
    assert spec_of("--tensorboard", board, "--service_account", "a@b.com").tensorboard == board


@pytest.mark.parametrize(
    ("options", "in_file", "sent"),
    [
        ([], None, 20),
        (["--max_trial_count", 5], None, 5),
        (["--max_failed_trial_count", 0], 3, 0),
        ([], 3, 3),
    ],
)
def test_a_study_is_told_to_outlive_failed_trials(options, in_file, sent, dry_run, tmp_path):
    job = {"studySpec": {"metrics": METRICS, "parameters": [ranged("lr", 0.1, 1)]}}
    (tmp_path / "study.json").write_text(json.dumps(job | ({"maxFailedTrialCount": 3} if in_file else {})))
    request = dry_run("tune", "--study", tmp_path / "study.json", *options, "--", *DATA).json
    assert request["maxFailedTrialCount"] == sent


def test_variables_reach_the_container_as_they_were_given(submit, service, monkeypatch):
    texts = ["plain", "a b,c=d", "$(V0)", "$$(V0)", "$$", "a$$$b$", "$V0 ${V0}", '["é"]']
    typed = {f"V{n}": text for n, text in enumerate(texts)}
    monkeypatch.setenv("KEY", "s3cret$(V0)")
    words = ["--env", "KEY", "--env", *(f"{name}={text}" for name, text in typed.items())]
    outcome = submit(["SUCCEEDED"], *words, "--json")
    (pool,) = service.jobs[outcome.json["job"]]["jobSpec"]["workerPoolSpecs"]
    assert container_environment(pool["containerSpec"], {}) == {"KEY": "s3cret$(V0)", **typed}

    rehearsal = submit([], *words, "--dry_run")
    assert '"name": "KEY"' in rehearsal.out
    assert "s3cret" not in outcome.out + outcome.err + rehearsal.out + rehearsal.err


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"A": 1, "B": True, "KEY": None}, {"A": "1", "B": "true", "KEY": "<copied at submission>"}),
        ("A=1 2,3", {"A": "1 2,3"}),
    ],
)
def test_variables_may_be_a_mapping_or_one_assignment(env, expected, offline, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    request = submit_train(project="p", image="a/b", output="gs://b/job", env=env, flags=DATA, dry_run=True)
    assert container_environment(request["jobSpec"]["workerPoolSpecs"][0]["containerSpec"], {}) == expected


@pytest.mark.parametrize(
    ("options", "flags", "warning"),
    [
        ([], [], None),
        ([], ["--wandb_project", "ads"], "--env WANDB_API_KEY"),
        (["--env", "WANDB_API_KEY=k"], ["--wandb_project", "ads"], None),
        ([], ["--mlflow_experiment", "ads"], "the job's disk"),
        (["--env", "MLFLOW_TRACKING_URI=https://h"], ["--mlflow_experiment", "ads"], None),
        ([], ["--mlflow_experiment", "ads", "--mlflow_uri", "https://me@h:5000/a@b"], None),
        ([], ["--mlflow_uri", "postgresql+pg8000://me:s3cret@h/db"], "holds a password"),
        (["--machine_type", "a4x-highgpu-4g", "--reservation", "any"], ["--engine", "embedded"], "has Arm"),
    ],
)
def test_what_may_go_wrong_in_the_job_gets_a_warning(options, flags, warning, dry_run):
    outcome = dry_run("train", *options, "--", *DATA, *flags)
    warnings = [line for line in outcome.err.splitlines() if "warning: " in line and " extra, " not in line]
    assert (outcome.code, [warning in line for line in warnings]) == (0, [True] if warning else [])
    assert "s3cret" not in outcome.err


@pytest.mark.parametrize(
    ("machine", "able"),
    [
        ("n2-standard-4", "portable portable-cu126 portable-cpu"),
        ("n1-standard-4 --accelerator_type NVIDIA_TESLA_P4", "portable-cu126"),
        ("n1-standard-4 --accelerator_type NVIDIA_TESLA_V100", "hugectr portable-cu126"),
        ("n1-standard-4 --accelerator_type NVIDIA_TESLA_T4", "hugectr portable portable-cu126"),
        ("g2-standard-4", "hugectr portable portable-cu126"),
        ("a3-ultragpu-8g", "hugectr portable portable-cu126"),
        ("a4-highgpu-8g", "portable"),
        ("g4-standard-48", "portable"),
    ],
)
def test_a_known_image_is_refused_where_it_cant_run_and_an_unknown_one_gets_a_warning(machine, able, dry_run):
    options = ["--machine_type", *machine.split()]
    unknown = dry_run("train", *options, "--", *DATA)
    assert unknown.code == 0
    for image in ("hugectr", "portable", "portable-cu126", "portable-cpu"):
        known = dry_run("train", *options, "--image_type", image, "--", *DATA)
        if image in able.split():
            assert (known.code, "warning" in known.err) == (0, False)
        else:
            known.refused(f"--image_type {image} can't run this job")
        assert (f"is the {image} image" in unknown.err) == (image not in able.split() and "-" not in image)


def test_the_engine_says_which_image_is_meant(dry_run):
    blackwell = ["train", "--machine_type", "a4-highgpu-8g", "--", *DATA, "--engine"]
    assert "warning" not in dry_run(*blackwell, "embedded").err
    outcome = dry_run(*blackwell, "hugectr")
    assert (outcome.code, "NVIDIA_B200, whose compute capability is 10.0" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    "flags",
    [
        "--engine embedded",
        "--kernels triton",
        "--threads 2",
        "--precision bf16",
        "--compression fp16",
        "--accumulate_batches 2",
        "--shuffle true",
        "--compile true",
        "--profile true",
        "--regression true",
    ],
)
def test_pytorchs_flags_need_the_portable_image(flags, dry_run):
    dry_run("train", "--image_type", "hugectr", "--", *DATA, *flags.split()).refused(f"{flags} needs PyTorch")
    assert dry_run("train", "--image_type", "portable", "--", *DATA, *flags.split()).code == 0


@pytest.mark.parametrize(("flag", "extra"), [("--wandb_project", "wandb"), ("--mlflow_uri", "mlflow")])
def test_the_standard_images_lack_the_trackers(flag, extra, dry_run):
    assert extra not in (ROOT / "Dockerfile").read_text() + (ROOT / "requirements-hugectr.txt").read_text()
    dry_run("train", "--image_type", "portable", "--", *DATA, flag, "x").refused(f"the `{extra}` extra")
    outcome = dry_run("train", "--", *DATA, flag, "x")
    assert (outcome.code, outcome.err.count(f"the `{extra}` extra")) == (0, 1)


def test_every_job_and_every_trial_is_checked_against_the_image(dry_run, tmp_path):
    for flags in (["--engine", "hugectr"], ["--inference_gpu", 0]):
        dry_run("train", "--image_type", "portable", "--", *DATA, *flags).refused(flags[0], "needs HugeCTR")
    study = write_study(tmp_path, listed("precision", "fp32", "tf32", "bf16"))
    dry_run("tune", "--study", study, "--image_type", "hugectr", "--", *DATA).refused("--precision bf16")
    raw = ["--image_type", "hugectr", "--", "--preset", "criteo", "--train", "gs://b/day_0"]
    assert dry_run("preprocess", *raw).code == 0
    dry_run("preprocess", "--machine_type", "a4x-highgpu-4g", *raw).refused("Arm")
    assert "Add --reservation" in dry_run("train", "--machine_type", "a4x-highgpu-4g", "--", *DATA).err


def test_the_doctors_request_names_the_machines_gpus_and_a_short_timeout(dry_run):
    spec = dry_run("doctor", "--machine_type", "a2-highgpu-4g", "--", "--engine", "hugectr").json["jobSpec"]
    arguments = spec["workerPoolSpecs"][0]["containerSpec"]["args"]
    assert arguments == ["doctor", "--engine", "hugectr", "--gpus=[[0,1,2,3]]", "--output=gs://b/job"]
    assert (spec["scheduling"], "baseOutputDirectory" in spec) == ({"timeout": "1800s"}, False)
    dry_run("doctor", "--", "--gpus", "[[0]]").refused("follows from the machine")
    dry_run("doctor", "--", "--output", "gs://b/x").refused("goes before")
    dry_run("doctor", "--", "--lr", 1).refused("there is no flag --lr")
    dry_run("doctor", "--image_type", "hugectr", "--", "--engine", "embedded").refused("needs PyTorch")


@pytest.mark.slow
def test_the_doctors_report_is_shown_when_its_job_fails(call, service, bucket):
    """The real doctor runs, and finds none of the GPUs that the machine type promises."""
    options = ["--output", bucket / "check", "--env", "CUDA_VISIBLE_DEVICES=-1"]
    outcome = call("doctor", *options, "--", "--engine", "hugectr")
    stored = json.loads(bucket.read("check/doctor.json"))
    (job,) = service.jobs
    assert (outcome.code, stored["ok"]) == (1, False)
    assert outcome.out.startswith(report.render(stored))
    assert outcome.out.split()[-6:] == ["job", job, "state", "FAILED", "output", bucket / "check"]
    assert call("status", job).out == outcome.out
    assert json.loads(call("status", job, "--json").out)["steps"] == stored["steps"]

    # The next job ends before it can write a report, and the earlier report must not pass for its own.
    service.states = ["FAILED", "FAILED"]
    outcome = call("doctor", *options)
    outcome.refused("customJobs/2 ended as FAILED: The replica ran out of memory", code=1)
    assert "there is no report from the doctor" in outcome.err


def test_a_doctor_that_finds_no_fault_exits_as_its_job_does(call, service, bucket):
    service.states = []
    cloud = {"project": "p", "image": "a/b", "api_endpoint": service.endpoint}
    job = submit_doctor(**cloud, output=bucket / "check", wait=False)["job"]
    step = {"name": "machine", "status": "ok", "detail": "one A100", "remedy": None, "seconds": 1.0}
    bucket.write("check/doctor.json", json.dumps({"ok": True, "steps": [step]}).encode())
    service.states = ["RUNNING", "SUCCEEDED"]
    outcome = call("status", job, "--wait")
    assert (outcome.code, "one A100" in outcome.out) == (0, True)
    service.states = ["EXPIRED"]
    outcome = call("status", job, "--wait")
    outcome.refused("ended as EXPIRED", code=1)
    assert "one A100" in outcome.err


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


@pytest.mark.slow
def test_each_dataset_of_a_window_is_checked_before_a_job_is_submitted(call, service, bucket, data, tmp_path):
    for number, day in enumerate(preprocess_days(tmp_path, 2)):
        bucket.put(day, f"d{number}")
    bucket.put(data, "other")
    command = ["train", "--output", bucket / "job", "--machine_type", "n2-standard-4", "--json", "--"]
    command += [
        "-v",
        bucket / "d1/valid",
        "--hidden",
        4,
        "-b",
        40,
        "--num_epochs",
        1,
        "-t",
        bucket / "d1/train",
    ]
    call(*command, bucket / "absent").refused("absent does not exist")
    call(*command, bucket / "other/train").refused("not of one lineage")
    call(*command, tmp_path / "day 0/train").refused("which the job can't reach")
    assert not service.jobs
    assert call(*command, bucket / "d0/train").json["steps"] == 6


@pytest.mark.slow
def test_auto_runs_as_a_job(call, service, bucket):
    bucket.write("log.csv", click_log(1111)[["click", *FEATURES]].to_csv(index=False).encode())
    flags = ["--", "--label", "click", "--train", bucket / "log.csv", "--time_limit", 1]
    call("auto", "--output", bucket / "job", *flags, "--model_dir", "m").refused("leave --model_dir out")
    result = call("auto", "--output", bucket / "job", "--json", *flags).json
    assert (result["state"], result["model_dir"]) == ("SUCCEEDED", bucket / "job/model")
    assert result["auc"] > 0
    assert b"Candidates" in bucket.read("job/model/auto/report.html")
