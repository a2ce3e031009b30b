"""The `docker run` line that the image's entrypoint suggests when the container lacks its data or a GPU."""

import os
import shlex
from collections.abc import Sequence

from ctrforge.runtime.environment import job_id

# HugeCTR's README asks for shared memory, locked memory and SYS_NICE.
_GPU_FLAGS = "--gpus all --ipc=host --cap-add SYS_NICE --ulimit memlock=-1"
_MOUNT = '-v "$PWD:/workspace"'
_entrypoint_arguments: Sequence[str] | None = None


def remember_arguments(words: Sequence[str]) -> None:
    """Tells this module that the process is the image's entrypoint, and what followed the image's name."""
    global _entrypoint_arguments
    _entrypoint_arguments = words


def command_line(words: Sequence[str], with_gpus: bool = True) -> str:
    image = os.environ.get("CTRFORGE_IMAGE") or "trainer"
    return " ".join(["docker run", *[_GPU_FLAGS] * with_gpus, _MOUNT, shlex.join([image, *words])])


def advice_for_a_missing_gpu() -> str | None:
    """None unless this process is the entrypoint of a container that the user started."""
    if _entrypoint_arguments is None or job_id():
        return None
    return (
        "Docker gives a container GPUs only if its own --gpus comes before the image's name. "
        f"Run this, with any other mounts that you need:\n\n  {command_line(_entrypoint_arguments)}\n"
    )
