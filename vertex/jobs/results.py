"""Reads a job's state and result from the service's description of it, and from its output folder."""

import contextlib
from typing import Any

from ctrforge.errors import CtrforgeError, DataError, ModelError
from ctrforge.io.folder import StoredFolder
from ctrforge.io.paths import local_path, read_json
from ctrforge.log import log
from ctrforge.metrics.monitor import Monitor
from ctrforge.store.model import METRICS_FILE, MODEL_FORMAT
from trainer.doctor.job import RESULT_FILE
from vertex.forwarded import without_flag
from vertex.tuning.trials import Trial, best_of, study_result

SUCCESS_STATES = ("SUCCEEDED", "PARTIALLY_SUCCEEDED")
# A job in one of these states never runs again. A paused one may.
TERMINAL_STATES = (*SUCCESS_STATES, "FAILED", "CANCELLED", "EXPIRED")


def state_of(job: dict[str, Any]) -> str:
    """A job's state without the API's prefix, such as `RUNNING`."""
    return str(job.get("state", "")).removeprefix("JOB_STATE_").removeprefix("PIPELINE_STATE_")


def error_of(job: dict[str, Any]) -> str:
    """A job's error message on one line, or an empty string."""
    return " ".join(job.get("error", {}).get("message", "").split())


def command_of(job: dict[str, Any]) -> str | None:
    """The ctrforge command that a CustomJob runs."""
    return next(iter(_arguments(job)), None)


def _arguments(job: dict[str, Any]) -> list[str]:
    """The command-line arguments of a CustomJob's container."""
    pools = job.get("jobSpec", {}).get("workerPoolSpecs") or [{}]
    return pools[0].get("containerSpec", {}).get("args", [])


def monitor_of(job: dict[str, Any]) -> Monitor:
    """The metric that a tuning job optimises."""
    return Monitor.named(job["studySpec"]["metrics"][0]["metricId"], "the job's metricId")


def trials_of(job: dict[str, Any]) -> list[Trial]:
    """A tuning job's trials. A job of another kind has none."""
    trials = []
    for trial in job.get("trials", []):
        point = {
            parameter["parameterId"]: parameter.get("value") for parameter in trial.get("parameters", [])
        }
        metrics = {
            m["metricId"]: m.get("value") for m in trial.get("finalMeasurement", {}).get("metrics", [])
        }
        tag = monitor_of(job).tag
        # JSON spells NaN as text.
        is_measured = trial["state"] == "SUCCEEDED" and isinstance(metrics.get(tag), int | float)
        value = metrics[tag] if is_measured else None
        trials.append(Trial(trial["id"], point, trial["state"], value, trial.get("infeasibleReason") or None))
    return trials


def result_of(job: dict[str, Any]) -> dict[str, Any]:
    """A job's result as the commands return it: its name and state, and whatever it has produced."""
    result: dict[str, Any] = {"job": job["name"], "state": state_of(job)}
    if error_of(job):
        result["error"] = error_of(job)
    spec = job.get("trialJobSpec") or job.get("jobSpec", {})
    output = spec.get("baseOutputDirectory", {}).get("outputUriPrefix", "").rstrip("/")
    if "studySpec" in job:
        return {**result, **_study_result(trials_of(job), monitor_of(job), output)}
    if command_of(job) == "doctor":
        return {**result, **_doctor_result(job)}
    if command_of(job) == "evaluate":
        return {**result, **_evaluation_result(job)}
    if command_of(job) == "predict":
        return {**result, "output": without_flag(_arguments(job), "--output")[1]}
    if "runtimeConfig" in job:
        return {**result, **_pipeline_result(job)}
    if command_of(job) not in ("train", "auto"):
        return {**result, "output": output}
    if result["state"] == "SUCCEEDED":
        result["model_dir"] = f"{output}/model"
        with contextlib.suppress(CtrforgeError):  # the user may not be allowed to read it
            result.update(read_json(local_path(f"{output}/model/{METRICS_FILE}"), ModelError))
    elif result["state"] == "FAILED":  # a job can fail after it has saved its model
        with contextlib.suppress(CtrforgeError):
            if StoredFolder.open(local_path(f"{output}/model"), MODEL_FORMAT).manifest:
                result["model_dir"] = f"{output}/model"
    return result


def _evaluation_result(job: dict[str, Any]) -> dict[str, Any]:
    """An evaluation's metrics, which a job that fails a gate has too."""
    report, file = (without_flag(_arguments(job), flag)[1] for flag in ("--report", "--result_file"))
    if file and state_of(job) in TERMINAL_STATES:
        with contextlib.suppress(CtrforgeError):
            return {"report": report, **read_json(local_path(file), DataError)}
    return {}


def _pipeline_result(job: dict[str, Any]) -> dict[str, Any]:
    """What a pipeline run's steps have recorded of it."""
    output = job["runtimeConfig"].get("gcsOutputDirectory", "").rpartition("/")[0]
    with contextlib.suppress(CtrforgeError):
        folder = f"{output}/runs/{job['name'].rpartition('/')[2]}"
        return {"run": folder, **read_json(local_path(f"{folder}/run.json"), DataError)["result"]}
    return {}


def _doctor_result(job: dict[str, Any]) -> dict[str, Any]:
    """A doctor's job's output folder and, once the job has ended, the report in that folder."""
    output = without_flag(_arguments(job), "--output")[1]
    if output and state_of(job) in TERMINAL_STATES:
        try:
            return {"output": output, **read_json(local_path(f"{output}/{RESULT_FILE}"), DataError)}
        except CtrforgeError as error:
            log.warning(f"there is no report from the doctor, which may have been cut short: {error}")
    return {"output": output}


def _study_result(trials: list[Trial], monitor: Monitor, output: str) -> dict[str, Any]:
    """A tuning job's result, in which the best trial is the best one whose model exists.

    If no trial has a model, `model_dir` is left out.
    """
    candidates = list(trials)
    while best := best_of(candidates, monitor):
        folder = f"{output}/{best.id}/model"
        if not _lacks_model(folder):
            break
        best.reason = f"{folder} holds no model"
        log.warning(f"trial {best.id} reached {monitor} {best.value:.4f}, but {best.reason}.")
        candidates.remove(best)
    result = study_result(trials, monitor, output, best)
    if best is None:
        result.pop("model_dir", None)
    return result


def _lacks_model(location: str) -> bool:
    """Whether a folder is known to hold no model. A folder that can't be read counts as holding one."""
    try:
        return not StoredFolder.open(local_path(location), MODEL_FORMAT).manifest
    except CtrforgeError as error:  # the user may not be allowed to read it
        log.warning(f"the model in {location} was not checked: {error}")
        return False
