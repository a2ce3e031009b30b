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
    """Records that this process is the image's entrypoint, and the words that followed the image's name."""
    global _entrypoint_arguments
    _entrypoint_arguments = words


def command_line(words: Sequence[str], with_gpus: bool = True) -> str:
    """The `docker run` command that runs the image with `words`, and with the current folder mounted."""
    image = os.environ.get("CTRFORGE_IMAGE") or "trainer"
    docker_flags = f"{_GPU_FLAGS} {_MOUNT}" if with_gpus else _MOUNT
    return f"docker run {docker_flags} {shlex.join([image, *words])}"


def advice_for_a_missing_gpu() -> str | None:
    """Advice on giving the container a GPU, or None outside a container that the user started."""
    if _entrypoint_arguments is None or job_id():
        return None
    return (
        "Docker gives a container GPUs only if its own --gpus comes before the image's name. "
        f"Run this, with any other mounts that you need:\n\n  {command_line(_entrypoint_arguments)}\n"
    )
