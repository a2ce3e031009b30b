"""Facts about this process's surroundings: Vertex AI's environment variables, and the usable CPU cores."""

import math
import os
from pathlib import Path

_VERTEX_FOLDERS = {
    "model_dir": "AIP_MODEL_DIR",
    "checkpoint_dir": "AIP_CHECKPOINT_DIR",
    "tensorboard_dir": "AIP_TENSORBOARD_LOG_DIR",
}


def vertex_folder(setting: str) -> str | None:
    """The folder that Vertex AI provides for a trainer's setting such as `model_dir`, or None."""
    return os.environ.get(_VERTEX_FOLDERS[setting]) or None


def job_id() -> str | None:
    """An id for the Vertex AI job or trial that runs this process, or None. A restart keeps the id."""
    if any(map(os.environ.get, ("CLOUD_ML_JOB_ID", "CLUSTER_SPEC"))):
        return f"{os.environ.get('CLOUD_ML_JOB_ID', '')}/{os.environ.get('CLOUD_ML_TRIAL_ID', '')}"
    return None


def is_trial() -> bool:
    """Whether this process runs as a trial of a hyperparameter study."""
    return any(map(os.environ.get, ("CLOUD_ML_TRIAL_ID", "CLOUD_ML_HP_METRIC_FILE")))


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The number of cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = quota_file.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no control group, or a quota of "max"
        return cores
