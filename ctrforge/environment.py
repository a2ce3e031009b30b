"""What the machine and the launcher tell a process."""

import math
import os
from pathlib import Path


def default_model_dir() -> str:
    return os.environ.get("AIP_MODEL_DIR") or "/tmp/saved_model"


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = quota_file.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no control group, or a quota of "max"
        return cores
