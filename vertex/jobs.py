"""Submits jobs to Vertex AI, follows them, and reads their results."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any

from ctrforge.errors import CtrforgeError, JobError, ModelError, OutputError, SettingsError
from ctrforge.log import log
from ctrforge.metrics.goal import Goal
from ctrforge.settings import takes
from ctrforge.store.model import METRICS_FILE
from ctrforge.store.paths import local_path, read_json, read_text, replacing_file
from ctrforge.store.staging import check_writable
from vertex.service import Service
from vertex.settings import (
    JOB_NAME,
    CancelSettings,
    JobSettings,
    StatusSettings,
    TrainJobSettings,
    TuneJobSettings,
    WaitingSettings,
)
from vertex.specs import Request, preprocess_request, train_request, tune_request
from vertex.staging import check_exist
from vertex.trials import Trial, study_result, table

_GOOD_ENDINGS = ("SUCCEEDED", "PARTIALLY_SUCCEEDED")
_ENDINGS = (*_GOOD_ENDINGS, "FAILED", "CANCELLED", "EXPIRED", "PAUSED")
_LAST_JOB_FILE = "vertex_job.txt"
_OUTAGE_SECONDS = 600
_SIGN_OF_LIFE_SECONDS = 300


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


@takes(StatusSettings)
def status(**settings: Any) -> dict[str, Any]:
    """A job's state and, as far as it has one, its result."""
    chosen = StatusSettings.from_values(settings)
    service = _service_of(chosen)
    job = service.get(chosen.job)
    return _follow(service, job, chosen) if chosen.wait else _result(job)


@takes(CancelSettings)
def cancel(**settings: Any) -> dict[str, Any]:
    """Asks a job to stop. Its checkpoints and finished trials stay."""
    chosen = CancelSettings.from_values(settings)
    service = _service_of(chosen)
    service.cancel(chosen.job)
    return {"job": chosen.job, "state": _state(service.get(chosen.job))}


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
    output = local_path(request.staged.output)
    _check_output(output, "studySpec" in request.body, settings)
    request.staged.upload()
    job = service.create(request.parent, request.collection, request.body)
    log.info(f"submitted {job['name']}")
    with replacing_file(output / _LAST_JOB_FILE) as stream:
        stream.write(job["name"].encode())
    return _follow(service, job, settings) if settings.wait else _result(job)


def _check_output(output: Path, is_study: bool, settings: JobSettings) -> None:
    """A bucket has no locks, so the folder remembers its last job."""
    check_writable(output)
    if is_study and any(name.isdecimal() for name in os.listdir(output)):
        raise OutputError(f"{output} holds another study's trials. Choose a new --output.")
    last = (
        read_text(output / _LAST_JOB_FILE, OutputError).strip() if (output / _LAST_JOB_FILE).exists() else ""
    )
    if match := re.fullmatch(JOB_NAME, last):
        with contextlib.suppress(SettingsError):  # it has been deleted, or is not the user's to see
            if _state(Service(match[1], settings.api_endpoint).get(last)) not in _ENDINGS:
                raise OutputError(
                    f"{last} is still working in {output}. Follow it with `ctrforge vertex status --wait`, "
                    "cancel it, or choose another --output."
                )


def _follow(service: Service, job: dict[str, Any], settings: WaitingSettings) -> dict[str, Any]:
    name, started = job["name"], time.monotonic()
    shown: set[str] = set()
    last_state, last_line = None, started
    try:
        while True:
            if _state(job) != last_state or time.monotonic() - last_line >= _SIGN_OF_LIFE_SECONDS:
                last_state, last_line = _state(job), time.monotonic()
                log.info(f"{last_state.lower()} after {(last_line - started) / 60:.0f} min")
            for line in (trial.line(_goal(job)) for trial in _trials(job)):
                if line not in shown:
                    shown.add(line)
                    log.info(line)
            if last_state in _ENDINGS:
                break
            time.sleep(settings.poll_seconds)
            job = service.get(name, _OUTAGE_SECONDS)
    except (KeyboardInterrupt, SystemExit):
        log.info(f"the job goes on; `ctrforge vertex cancel {name}` stops it")
        raise
    return _checked(_result(job))


def _checked(result: dict[str, Any]) -> dict[str, Any]:
    has_no_model = "trials" in result and "best_trial" not in result
    if result["state"] in _GOOD_ENDINGS and not has_no_model:
        return result
    if result.get("trials"):
        log.info(table(result))
    ending = "without a successful trial" if result["state"] in _GOOD_ENDINGS else f"as {result['state']}"
    cause = f": {result['error'].rstrip('.')}" if "error" in result else ""
    raise JobError(f"{result['job']} ended {ending}{cause}. Its logs are in the Google Cloud console.")


def _state(job: dict[str, Any]) -> str:
    return str(job.get("state", "")).removeprefix("JOB_STATE_")


def _goal(job: dict[str, Any]) -> Goal:
    return Goal.named(job["studySpec"]["metrics"][0]["metricId"], "the job's metricId")


def _trials(job: dict[str, Any]) -> list[Trial]:
    trials = []
    for trial in job.get("trials", []):
        point = {
            parameter["parameterId"]: parameter.get("value") for parameter in trial.get("parameters", [])
        }
        metrics = {
            m["metricId"]: m.get("value") for m in trial.get("finalMeasurement", {}).get("metrics", [])
        }
        tag = _goal(job).tag
        # JSON spells NaN as text.
        is_measured = trial["state"] == "SUCCEEDED" and isinstance(metrics.get(tag), int | float)
        value = metrics[tag] if is_measured else None
        trials.append(Trial(trial["id"], point, trial["state"], value, trial.get("infeasibleReason") or None))
    return trials


def _result(job: dict[str, Any]) -> dict[str, Any]:
    result = {"job": job["name"], "state": _state(job)}
    if message := job.get("error", {}).get("message"):
        result["error"] = " ".join(message.split())
    spec = job.get("trialJobSpec") or job.get("jobSpec", {})
    output = spec.get("baseOutputDirectory", {}).get("outputUriPrefix", "").rstrip("/")
    if "studySpec" in job:
        return {**result, **study_result(_trials(job), _goal(job), output)}
    pools = spec.get("workerPoolSpecs", [])
    if not any(pool.get("containerSpec", {}).get("args", [])[:1] == ["train"] for pool in pools):
        return {**result, "output": output}
    if result["state"] == "SUCCEEDED":
        result["model_dir"] = f"{output}/model"
        with contextlib.suppress(CtrforgeError):  # the user may not be allowed to read it
            result.update(read_json(local_path(f"{output}/model/{METRICS_FILE}"), ModelError))
    return result
