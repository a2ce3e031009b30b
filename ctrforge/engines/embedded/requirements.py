"""Checks that this machine can run a job, made before training so that each error has a remedy."""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import numba
import torch

from ctrforge.errors import EngineError, SettingsError
from ctrforge.log import log
from ctrforge.runtime import cuda_driver, forking

# The CUDA 12.6 build runs on Pascal to Hopper with any CUDA 12 driver. Newer GPUs need the CUDA 13 build.
_OLDER_BUILD = "cu126"
_NEWER_BUILD = "cu130"


def _build_text(build: str) -> str:
    """Names a CUDA build of PyTorch and the commands that install it, for a message."""
    index = f"https://download.pytorch.org/whl/{build}"
    return (
        f"PyTorch's {build} build: `pip install --force-reinstall torch --index-url {index}`, "
        f"or for the portable image, `--build-arg TORCH_INDEX={index}`"
    )


def driver_text() -> str | None:
    """Returns the newest CUDA version that the driver supports, such as "12.2", or None without a driver."""
    version = cuda_driver.driver_version()
    return None if version is None else "{}.{}".format(*version)


def check_build_fits_driver() -> None:
    """Raises SettingsError if the driver shows a GPU that this build of PyTorch can't reach."""
    version = cuda_driver.driver_version()
    if version is None or not cuda_driver.gpus():
        return
    if torch.version.cuda is None:
        raise SettingsError(
            f"this machine has a GPU, but PyTorch {torch.__version__} was built without CUDA.",
            f"Install {_build_text(_NEWER_BUILD if version[0] >= 13 else _OLDER_BUILD)}.",
        )
    # A build runs on every driver of its major version.
    if version[0] < int(torch.version.cuda.partition(".")[0]):
        other_build = f", or install {_build_text(_OLDER_BUILD)}" if version[0] == 12 else ""
        raise SettingsError(
            f"the GPU's driver supports CUDA {driver_text()}, but PyTorch was built for CUDA "
            f"{torch.version.cuda}.",
            f"Update the driver{other_build}.",
        )


def use_gpu(device: torch.device, announce: bool = True) -> None:
    """Makes the GPU the current one, and proves with a small product that PyTorch can compute on it."""
    forking.claim_gpu()
    check_build_fits_driver()
    try:
        torch.cuda.set_device(device)
        name = torch.cuda.get_device_name(device)
        capability = torch.cuda.get_device_capability(device)
        if announce:
            log.info(
                f"{device} is {name}; its driver supports CUDA {driver_text()}, "
                f"and PyTorch was built for CUDA {torch.version.cuda}"
            )
        _check_build_has_code(name, capability)
        ones = torch.ones((8, 8), device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise EngineError(
            f"{device} failed a small test computation: {cause}.",
            "Check with `nvidia-smi` that the GPU is free and healthy. "
            f"If PyTorch has no kernels for an older GPU, install {_build_text(_OLDER_BUILD)}.",
        ) from error


def _check_build_has_code(name: str, capability: tuple[int, int]) -> None:
    """Raises SettingsError if PyTorch was not compiled for a GPU of this compute capability.

    Machine code (sm_) runs on later GPUs of its major version, and PTX (compute_) on all later GPUs.
    """
    architectures = torch.cuda.get_arch_list()
    matches = (re.match(r"(sm|compute)_(\d+)", entry) for entry in architectures)
    targets = [(match[1], divmod(int(match[2]), 10)) for match in matches if match]
    if not targets or any(
        target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets
    ):
        return
    build = _OLDER_BUILD if capability < (10, 0) else _NEWER_BUILD
    raise SettingsError(
        f"PyTorch {torch.__version__} has no code for the {name} (sm_{capability[0]}{capability[1]}), "
        f"only for {', '.join(architectures)}.",
        f"Install {_build_text(build)}.",
    )


def is_triton_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def check_triton(device: torch.device, is_asked_for: bool) -> None:
    """Raises SettingsError if Triton is missing, or lacks a GPU or what it needs to compile."""
    user = "--kernels triton" if is_asked_for else "it"
    if device.type != "cuda" and not is_triton_interpreted():
        raise SettingsError(f"{user} needs a GPU.", "On a CPU, leave --kernels out.")
    if importlib.util.find_spec("triton") is None:
        raise SettingsError(
            f"{user} needs Triton, which PyTorch's CUDA builds bring.", "Install one of those builds."
        )
    if not is_triton_interpreted():
        check_compiler(user, device)


def check_compiler(user: str, device: torch.device) -> None:
    """Raises SettingsError if a compiler or Python's headers are missing. `user` is what needs them.

    Triton compiles C code at its first launch, and torch.compile on a CPU compiles C++.
    """
    if device.type == "cuda":
        language, variable = "C", "CC"
        packages = "gcc libc6-dev"
        defaults = ["gcc", "clang"]
    else:
        language, variable = "C++", "CXX"
        packages = "g++"
        defaults = ["clang++" if sys.platform == "darwin" else "g++"]
    otherwise = f" Or leave {user} out." if user.startswith("--") else ""
    names = [os.environ[variable]] if variable in os.environ else defaults
    if not any(map(shutil.which, names)):
        raise SettingsError(
            f"{user} needs a {language} compiler, and {' or '.join(names)} was not found.",
            f"Install one (`apt-get install {packages}`) or name it in ${variable}.{otherwise}",
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        raise SettingsError(
            f"{user} needs Python's headers, and {header} is missing.",
            f"Install the headers (`apt-get install python3-dev`).{otherwise}",
        )


def warn_of_competing_thread_pools() -> None:
    """Warns if numba runs without OpenMP, because its threads then compete with PyTorch's."""
    if numba.get_num_threads() > 1 and numba.threading_layer() == "workqueue":
        log.warning(
            "numba runs on its workqueue threads, which compete with PyTorch's and can slow training down. "
            "Install OpenMP (`apt-get install libgomp1`), and leave $NUMBA_THREADING_LAYER unset."
        )
