"""What the machine and the launcher tell a process."""

import math
import os
from pathlib import Path

_VERTEX_FOLDERS = {
    "model_dir": "AIP_MODEL_DIR",
    "checkpoint_dir": "AIP_CHECKPOINT_DIR",
    "tensorboard_dir": "AIP_TENSORBOARD_LOG_DIR",
}


def vertex_folder(setting: str) -> str | None:
    """The default that Vertex AI gives a trainer's setting."""
    return os.environ.get(_VERTEX_FOLDERS[setting]) or None


def job_id() -> str | None:
    """Names this Vertex AI job or trial, the same after a restart. None outside one."""
    if any(map(os.environ.get, ("CLOUD_ML_JOB_ID", "CLUSTER_SPEC"))):
        return f"{os.environ.get('CLOUD_ML_JOB_ID', '')}/{os.environ.get('CLOUD_ML_TRIAL_ID', '')}"
    return None


def is_trial() -> bool:
    return any(map(os.environ.get, ("CLOUD_ML_TRIAL_ID", "CLOUD_ML_HP_METRIC_FILE")))


def bucket_mount() -> Path:
    return Path(os.environ.get("CTRFORGE_BUCKET_MOUNT") or "/gcs")


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = quota_file.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no control group, or a quota of "max"
        return cores
