"""Submits jobs to Vertex AI, and follows them."""

import contextlib
import time
from typing import Any

from ctrforge.errors import CtrforgeError, JobError
from ctrforge.log import log
from ctrforge.settings import takes
from trainer.doctor import report
from vertex.jobs.output import check_output, create_recorded
from vertex.jobs.requests import Request, doctor_request, preprocess_request, train_request, tune_request
from vertex.jobs.results import ENDINGS, GOOD_ENDINGS, error_of, goal_of, result_of, state_of, trials_of
from vertex.jobs.service import Service
from vertex.jobs.staging import check_exist, warn_of_distant_buckets
from vertex.settings import (
    CancelSettings,
    DoctorJobSettings,
    JobSettings,
    StatusSettings,
    TrainJobSettings,
    TuneJobSettings,
    WaitingSettings,
)
from vertex.tuning.trials import table

_OUTAGE_SECONDS = 600
_SIGN_OF_LIFE_SECONDS = 300
# Vertex AI gives a failed job its error about a minute after the job's end.
_ERROR_DELAY_SECONDS = 90


@takes(JobSettings)
def submit_preprocess(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge preprocess` with `flags` as a CustomJob."""
    chosen = JobSettings.from_values(settings)
    return _submit(preprocess_request(chosen), chosen)


@takes(TrainJobSettings)
def submit_train(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge train` with `flags` as a CustomJob."""
    chosen = TrainJobSettings.from_values(settings)
    return _submit(train_request(chosen), chosen)


@takes(TuneJobSettings)
def submit_tune(**settings: Any) -> dict[str, Any]:
    """Runs a study of `ctrforge train` with `flags` as a HyperparameterTuningJob."""
    chosen = TuneJobSettings.from_values(settings)
    return _submit(tune_request(chosen), chosen)


@takes(DoctorJobSettings)
def submit_doctor(**settings: Any) -> dict[str, Any]:
    """Runs `ctrforge doctor` with `flags` as a CustomJob, to prove an image on a machine type.

    The result has the doctor's `ok` and `steps`. A step that fails is reported there, and raises nothing.
    """
    chosen = DoctorJobSettings.from_values(settings)
    return _submit(doctor_request(chosen), chosen)


@takes(StatusSettings)
def status(**settings: Any) -> dict[str, Any]:
    """A job's state and, as far as it has one, its result."""
    chosen = StatusSettings.from_values(settings)
    service = _service_of(chosen)
    job = service.get(chosen.job)
    return _follow(service, job, chosen) if chosen.wait else result_of(job)


@takes(CancelSettings)
def cancel(**settings: Any) -> dict[str, Any]:
    """Asks a job to stop. Its checkpoints and finished trials stay."""
    chosen = CancelSettings.from_values(settings)
    service = _service_of(chosen)
    service.cancel(chosen.job)
    return {"job": chosen.job, "state": state_of(service.get(chosen.job))}


def _service_of(settings: CancelSettings) -> Service:
    return Service(settings.job.split("/")[3], settings.api_endpoint)


def _submit(request: Request, settings: JobSettings) -> dict[str, Any]:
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
    job = create_recorded(request, service)
    return _follow(service, job, settings) if settings.wait else result_of(job)


def _follow(service: Service, job: dict[str, Any], settings: WaitingSettings) -> dict[str, Any]:
    name, started = job["name"], time.monotonic()
    shown: set[str] = set()
    last_state, last_line = None, started
    try:
        while True:
            if state_of(job) != last_state or time.monotonic() - last_line >= _SIGN_OF_LIFE_SECONDS:
                last_state, last_line = state_of(job), time.monotonic()
                log.info(f"{last_state.lower()} after {(last_line - started) / 60:.0f} min")
            for line in (trial.line(goal_of(job)) for trial in trials_of(job)):
                if line not in shown:
                    shown.add(line)
                    log.info(line)
            if last_state in (*ENDINGS, "PAUSED"):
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
    if result.get("ok") is False:  # the doctor's report says what failed
        return result
    if result["state"] == "FAILED" and (error := _awaited_error(service, job, settings.poll_seconds)):
        result["error"] = error
    return _checked(result)


def _awaited_error(service: Service, job: dict[str, Any], poll_seconds: float) -> str:
    """Why a job failed. It is empty if the service doesn't say in time."""
    deadline = time.monotonic() + _ERROR_DELAY_SECONDS
    with contextlib.suppress(CtrforgeError):  # the job's failure matters more than a later outage
        while not error_of(job) and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(poll_seconds, left))
            job = service.get(job["name"])
    return error_of(job)


def _checked(result: dict[str, Any]) -> dict[str, Any]:
    has_no_model = "trials" in result and "model_dir" not in result
    if result["state"] in GOOD_ENDINGS and not has_no_model:
        return result
    if result.get("trials"):
        log.info(table(result))
    if "ok" in result:
        log.info(report.render(result))
    ending = f"as {result['state']}"
    if result["state"] in GOOD_ENDINGS:
        ending = (
            "with no model in any trial's folder" if "best_trial" in result else "without a successful trial"
        )
    cause = f": {result['error'].rstrip('.')}" if "error" in result else ""
    message = f"{result['job']} ended {ending}{cause}. Its logs are in the Google Cloud console."
    if "model_dir" in result and "trials" not in result:
        message += f" {result['model_dir']} holds a model; the log says whether this job saved it."
    raise JobError(message)
