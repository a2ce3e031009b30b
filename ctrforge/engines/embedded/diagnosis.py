"""Checks of what the embedded engine needs from a machine."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator

import numba
import torch

import ctrforge.jit  # noqa: F401 (it sets the order in which numba tries its threading layers)
from ctrforge.engines import EngineSettings
from ctrforge.engines.diagnosis import Finding, check_shared_memory
from ctrforge.engines.interface import Engine


def findings(settings: EngineSettings, engine: Engine) -> Iterator[Finding]:
    if settings.device != "cpu" and torch.cuda.device_count():
        # Choosing the engine has already refused a GPU or a driver that this build can't use.
        architectures = " ".join(torch.cuda.get_arch_list())
        yield Finding(
            "GPU code", "ok", f"PyTorch is built with CUDA {torch.version.cuda} for {architectures}"
        )
        if engine.gpu_count > 1:
            yield check_shared_memory()
        yield check_compiler()
    yield check_threading_layer()


def check_compiler() -> Finding:
    """Triton compiles a Python extension in C when it launches its first kernel."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    command = [compiler, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc", "-", "-o"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            command.append(os.path.join(folder, "empty.so"))
            subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return Finding(
            "C compiler",
            "warning",
            f"{compiler} can't build a Python extension, so --kernels triton and --compile won't work",
            "Install gcc and the headers of libc and Python. On Debian: gcc libc6-dev python3-dev.",
        )
    return Finding("C compiler", "ok", f"{compiler} can build a Python extension, as Triton needs")


def check_threading_layer() -> Finding:
    numba.get_num_threads()  # starts the thread pool
    if (layer := numba.threading_layer()) == "omp":
        return Finding("numba threads", "ok", "numba's threading layer is omp, as PyTorch's is")
    return Finding(
        "numba threads",
        "warning",
        f"numba's threading layer is {layer}, so its threads compete with PyTorch's for the cores",
        "Install OpenMP's library (libgomp1 on Debian), and unset NUMBA_THREADING_LAYER.",
    )
