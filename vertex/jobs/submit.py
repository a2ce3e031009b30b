"""Submits jobs to Vertex AI, and follows them."""

import contextlib
import hashlib
import time
from typing import Any

from ctrforge.errors import CtrforgeError, JobError, SettingsError
from ctrforge.log import log
from ctrforge.settings import takes
from trainer.doctor import report
from vertex.jobs.output import check_output, create_and_record
from vertex.jobs.requests import (
    JobRequest,
    auto_request,
    doctor_request,
    evaluate_request,
    predict_request,
    preprocess_request,
    train_request,
    tune_request,
)
from vertex.jobs.results import (
    SUCCESS_STATES,
    TERMINAL_STATES,
    error_of,
    monitor_of,
    result_of,
    state_of,
    trials_of,
)
from vertex.jobs.service import Service
from vertex.jobs.settings import (
    RUN_LABEL,
    CancelSettings,
    CpuJobSettings,
    DoctorJobSettings,
    JobSettings,
    StatusSettings,
    TrainJobSettings,
    TuneJobSettings,
    WaitingSettings,
)
from vertex.jobs.staging import check_exist, warn_of_distant_buckets
from vertex.tuning.trials import table

# While waiting for a job: how long an unreachable service is retried, and how often the state is logged.
_OUTAGE_SECONDS = 600
_LOG_INTERVAL_SECONDS = 300
# Vertex AI gives a failed job its error about a minute after the job's end.
_ERROR_DELAY_SECONDS = 90


@takes(JobSettings)
def submit_preprocess(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge preprocess` with `flags` as a Vertex AI CustomJob.

    Returns the `job`'s name, its `state` and its `output` folder; a dry run returns the request. Raises
    JobError if the job is waited for and does not succeed.
    """
    chosen = JobSettings.from_values(settings)
    return _submit(preprocess_request(chosen), chosen)


@takes(TrainJobSettings)
def submit_train(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge train` with `flags` as a Vertex AI CustomJob.

    Returns the `job`'s name and `state` and, once it has succeeded, `model_dir` and the metrics; a dry run
    returns the request. Raises JobError if the job is waited for and does not succeed.
    """
    chosen = TrainJobSettings.from_values(settings)
    return _submit(train_request(chosen), chosen)


@takes(CpuJobSettings)
def submit_auto(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge auto` with `flags` as a Vertex AI CustomJob.

    Returns the `job`'s name and `state` and, once it has succeeded, `model_dir` and the metrics; a dry run
    returns the request. Raises JobError if the job is waited for and does not succeed.
    """
    chosen = CpuJobSettings.from_values(settings)
    return _submit(auto_request(chosen), chosen)


@takes(TuneJobSettings)
def submit_tune(**settings: Any) -> dict[str, Any]:
    """Runs a study of `ctrforge train` with `flags` as a Vertex AI HyperparameterTuningJob.

    Returns the `job`'s name and `state`, the `trials`, and the best trial's `parameters`, metric and
    `model_dir`; a dry run returns the request. Raises JobError if the study is waited for and does not
    succeed.
    """
    chosen = TuneJobSettings.from_values(settings)
    return _submit(tune_request(chosen), chosen)


@takes(CpuJobSettings)
def submit_evaluate(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge evaluate` with `flags` as a Vertex AI CustomJob.

    Returns the `job`'s name and `state`, the `report` and the metrics; a dry run returns the request. A
    failed gate sets `passed` to False, and does not raise. Any other failure raises JobError.
    """
    chosen = CpuJobSettings.from_values(settings)
    return _submit(evaluate_request(chosen), chosen)


@takes(CpuJobSettings)
def submit_predict(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge predict` with `flags` as a Vertex AI CustomJob.

    Returns the `job`'s name, its `state`, and the file or table of scores as `output`; a dry run returns the
    request. Raises JobError if the job is waited for and does not succeed.
    """
    chosen = CpuJobSettings.from_values(settings)
    return _submit(predict_request(chosen), chosen)


@takes(DoctorJobSettings)
def submit_doctor(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge doctor` with `flags` as a Vertex AI CustomJob, to test an image on a machine type.

    The result has the doctor's `ok` and `steps`. A step that fails is reported there, and raises nothing.
    """
    chosen = DoctorJobSettings.from_values(settings)
    return _submit(doctor_request(chosen), chosen)


@takes(StatusSettings)
def status(**settings: Any) -> dict[str, Any]:
    """Returns a Vertex AI job's state and, as far as the job has one, its result.

    With `wait`, it first waits for the job's end, and raises JobError if the job did not succeed.
    """
    chosen = StatusSettings.from_values(settings)
    service = _service_of(chosen)
    job = service.get(chosen.job)
    return wait_for(service, job, chosen) if chosen.wait else result_of(job)


@takes(CancelSettings)
def cancel(**settings: Any) -> dict[str, Any]:
    """Asks a Vertex AI job to stop, and returns its name and state.

    The job's checkpoints and finished trials stay. For a pipeline run, the jobs of its steps are stopped too.
    """
    chosen = CancelSettings.from_values(settings)
    service = _service_of(chosen)
    service.cancel(chosen.job)
    if "/pipelineJobs/" in chosen.job:
        cancel_jobs_of(service, chosen.job)
    return {"job": chosen.job, "state": state_of(service.get(chosen.job))}


def run_label(pipeline_run: str) -> str:
    """The value of the label of a pipeline run's jobs. The run's own id may be too long for a label."""
    return hashlib.sha256(pipeline_run.rpartition("/")[2].encode()).hexdigest()[:32]


def cancel_jobs_of(service: Service, pipeline_run: str) -> None:
    """Stops the jobs that a pipeline run's steps have submitted, which would outlive the run."""
    parent = pipeline_run.rsplit("/", 2)[0]
    for collection in ("customJobs", "hyperparameterTuningJobs"):
        for job in service.labelled(parent, collection, f"{RUN_LABEL}={run_label(pipeline_run)}"):
            if state_of(job) not in (*TERMINAL_STATES, "CANCELLING"):
                with contextlib.suppress(SettingsError):  # it has just ended
                    service.cancel(job["name"])
                    log.info(f"cancelled {job['name']}")


def _service_of(settings: CancelSettings) -> Service:
    """A client for the region in the job's full name."""
    return Service(settings.job.split("/")[3], settings.api_endpoint)


def _submit(request: JobRequest, settings: JobSettings) -> dict[str, Any]:
    """Checks the bucket, uploads the staged files and creates the job. A dry run returns the request."""
    if settings.dry_run:
        for url, file in request.staged.uploads.items():
            log.info(f"would copy {file} to {url}")
        log.info(f"would send this to {request.parent}/{request.collection}")
        return request.body
    service = Service(settings.region, settings.api_endpoint)
    check_exist(request.inputs)
    check_output(request, settings.api_endpoint)
    warn_of_distant_buckets([request.staged.output, *(url for _, url in request.inputs)], settings.region)
    request.staged.upload()
    job = create_and_record(request, service)
    return wait_for(service, job, settings) if settings.wait else result_of(job)


def wait_for(service: Service, job: dict[str, Any], settings: WaitingSettings) -> dict[str, Any]:
    """Polls a job and logs its progress until it ends or pauses, and returns its result."""
    name = job["name"]
    started = time.monotonic()
    shown: set[str] = set()
    last_state = None
    logged_at = started
    try:
        while True:
            if state_of(job) != last_state or time.monotonic() - logged_at >= _LOG_INTERVAL_SECONDS:
                last_state = state_of(job)
                logged_at = time.monotonic()
                log.info(f"{last_state.lower()} after {(logged_at - started) / 60:.0f} min")
            for line in (trial.line(monitor_of(job)) for trial in trials_of(job)):
                if line not in shown:
                    shown.add(line)
                    log.info(line)
            if last_state in (*TERMINAL_STATES, "PAUSED"):
                break
            time.sleep(settings.poll_seconds)
            job = service.get(name, _OUTAGE_SECONDS)
    except (KeyboardInterrupt, SystemExit, CtrforgeError):
        log.info(
            f"the job goes on; `ctrforge vertex status --wait {name}` follows it, "
            f"and `ctrforge vertex cancel {name}` stops it"
        )
        raise
    result = result_of(job)
    if (
        result.get("ok") is False or result.get("passed") is False
    ):  # the doctor's report or a gate says what failed
        return result
    if result["state"] == "FAILED":
        error = _wait_for_error(service, job, settings.poll_seconds)
        if error:
            result["error"] = error
    return _raise_unless_succeeded(result)


def _wait_for_error(service: Service, job: dict[str, Any], poll_seconds: float) -> str:
    """Waits for a failed job's error message. Returns an empty string if none comes in time."""
    deadline = time.monotonic() + _ERROR_DELAY_SECONDS
    with contextlib.suppress(CtrforgeError):  # the job's failure matters more than a later outage
        while not error_of(job):
            left = deadline - time.monotonic()
            if left <= 0:
                break
            time.sleep(min(poll_seconds, left))
            job = service.get(job["name"])
    return error_of(job)


def _raise_unless_succeeded(result: dict[str, Any]) -> dict[str, Any]:
    """Returns an ended job's result if the job succeeded, and raises JobError otherwise."""
    has_no_model = "trials" in result and "model_dir" not in result
    if result["state"] in SUCCESS_STATES and not has_no_model:
        return result
    if result.get("trials"):
        log.info(table(result))
    if "ok" in result:
        log.info(report.render(result))
    ending = f"as {result['state']}"
    if result["state"] in SUCCESS_STATES:
        ending = (
            "with no model in any trial's folder" if "best_trial" in result else "without a successful trial"
        )
    cause = f": {result['error'].rstrip('.')}" if "error" in result else ""
    message = f"{result['job']} ended {ending}{cause}. Its logs are in the Google Cloud console."
    if "model_dir" in result and "trials" not in result:
        message += f" {result['model_dir']} holds a model; the log says whether this job saved it."
    raise JobError(message)
