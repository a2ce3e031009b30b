"""The results of `ctrforge doctor`'s checks of a machine, and the checks that both engines share."""

import shutil
from dataclasses import dataclass
from typing import Literal

from ctrforge.errors import CtrforgeError
from ctrforge.graph.summary import bytes_text

Status = Literal["ok", "warning", "failed", "skipped"]
# HugeCTR's README asks for this much. Docker's default is 64 MB.
_SHARED_MEMORY_BYTES = 1 << 30

# The doctor finds a GPU's fallback to a slower path by these words in a job's log.
FAILED_SELF_CHECK = "failed its check"


@dataclass(frozen=True)
class Finding:
    """The result of one check of the machine, with a remedy if the check did not pass."""

    name: str
    status: Status
    detail: str
    remedy: str | None = None

    @classmethod
    def of_error(cls, name: str, status: Status, error: CtrforgeError) -> "Finding":
        """Makes a finding from an error's cause and remedy."""
        return cls(name, status, error.cause.rstrip("."), error.remedy or None)


def check_shared_memory(folder: str = "/dev/shm") -> Finding:
    """Checks that there is enough shared memory for NCCL, which exchanges data between GPUs through it."""
    size = shutil.disk_usage(folder).total
    detail = f"{folder} holds {bytes_text(size)}"
    if size >= _SHARED_MEMORY_BYTES:
        return Finding("shared memory", "ok", detail)
    return Finding(
        "shared memory",
        "warning",
        f"{detail}, which may be too little for NCCL on several GPUs",
        "In Docker, pass --ipc=host or --shm-size=1g before the image.",
    )
