"""Checks of what HugeCTR needs from a machine."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence

from ctrforge.engines.diagnosis import Finding, check_shared_memory
from ctrforge.engines.hugectr import runtime
from ctrforge.engines.interface import Engine
from ctrforge.engines.settings import EngineSettings
from ctrforge.runtime import cuda_driver

# NVIDIA builds release 23.08 for sm 60 to 90, and its inference library for sm 70 to 90.
_KNOWN_RELEASE = "23.8."  # as the module's __version__ starts
_TRAINING_MAJORS = range(6, 10)
_SCORING_MAJORS = range(7, 10)
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # the system call's number


def findings(settings: EngineSettings, engine: Engine) -> Iterator[Finding]:
    """Checks the GPUs, shared memory and NUMA permission that HugeCTR needs."""
    present = cuda_driver.gpus()
    used = [present[number] for number in settings.gpus[0]] if settings.gpus else present
    yield check_build(str(getattr(runtime.load(), "__version__", "of an unknown release")), used)
    if engine.gpu_count > 1:
        yield check_shared_memory()
    if platform.machine() in _SET_MEMPOLICY:
        yield check_memory_policy()


def check_build(release: str, gpus: Sequence[cuda_driver.Gpu]) -> Finding:
    """Checks that NVIDIA's build of this HugeCTR release has compiled code for the GPUs."""
    name = "GPU code"
    if not release.startswith(_KNOWN_RELEASE):
        return Finding(name, "skipped", f"ctrforge doesn't know which GPUs HugeCTR {release} is built for")
    for gpu in gpus:
        if gpu.capability[0] not in _SCORING_MAJORS:
            task = "score" if gpu.capability[0] in _TRAINING_MAJORS else "train"
            return Finding(
                name,
                "failed",
                f"NVIDIA's build of HugeCTR {release} has no code to {task} on {gpu}",
                "Use a GPU of compute capability 7.0 to 9.0, such as a T4, A100 or H100, "
                "or the portable image.",
            )
    return Finding(name, "ok", f"NVIDIA's build of HugeCTR {release} has code for these GPUs")


def check_memory_policy() -> Finding:
    """Checks that the process may set its NUMA policy.

    HugeCTR does so at every step, which Docker forbids without the SYS_NICE capability.
    """
    system_call = ctypes.CDLL(None, use_errno=True).syscall
    if system_call(_SET_MEMPOLICY[platform.machine()], 0, None, ctypes.c_ulong(0)) == 0:  # MPOL_DEFAULT
        return Finding("NUMA policy", "ok", "set_mempolicy is allowed")
    return Finding(
        "NUMA policy",
        "warning",
        f"set_mempolicy failed ({os.strerror(ctypes.get_errno())}), so HugeCTR may log that at every step",
        "In Docker, pass --cap-add SYS_NICE before the image.",
    )
