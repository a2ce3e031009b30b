"""The checks that `ctrforge doctor` makes of what the embedded engine needs from a machine."""

from collections.abc import Iterator

import numba
import torch

import ctrforge.jit.decorators  # noqa: F401 (it sets the order in which numba tries its threading layers)
from ctrforge.engines.diagnosis import Finding, check_shared_memory
from ctrforge.engines.embedded import requirements
from ctrforge.engines.embedded.devices import choose_layout
from ctrforge.engines.interface import Engine
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import CtrforgeError
from ctrforge.runtime.launch import Launch


def findings(settings: EngineSettings, engine: Engine) -> Iterator[Finding]:
    """Yields the outcome of each check that applies to this machine's devices."""
    devices = choose_layout(settings, Launch(), all_gpus=True).devices.values()
    if gpus := [device for device in devices if device.type == "cuda"]:
        yield check_gpus(gpus)
        if len(gpus) > 1:
            yield check_shared_memory()
        yield check_compiler()
    elif settings.device == "auto":
        try:
            requirements.check_build_fits_driver()
        except CtrforgeError as error:  # a job would use the CPU, beside an idle GPU
            yield Finding.of_error("GPU code", "warning", error)
    yield check_threading_layer()


def check_gpus(gpus: list[torch.device]) -> Finding:
    """Checks that PyTorch can compute on each GPU."""
    try:
        for gpu in gpus:
            requirements.use_gpu(gpu, announce=False)
    except CtrforgeError as error:
        return Finding.of_error("GPU code", "failed", error)
    architectures = ", ".join(torch.cuda.get_arch_list())
    return Finding("GPU code", "ok", f"PyTorch is built with CUDA {torch.version.cuda} for {architectures}")


def check_compiler() -> Finding:
    """Checks that Triton has a C compiler and Python's headers."""
    try:
        requirements.check_compiler("--kernels triton", torch.device("cuda"))
    except CtrforgeError as error:
        return Finding.of_error("C compiler", "warning", error)
    return Finding("C compiler", "ok", "Triton has a C compiler and Python's headers")


def check_threading_layer() -> Finding:
    """Checks that numba runs on OpenMP, and so shares its threads with PyTorch."""
    numba.get_num_threads()  # numba chooses its threading layer when it starts its threads
    if (layer := numba.threading_layer()) == "omp":
        return Finding("numba threads", "ok", "numba's threading layer is omp, as PyTorch's is")
    return Finding(
        "numba threads",
        "warning",
        f"numba's threading layer is {layer}, so its threads compete with PyTorch's for the cores",
        "Install OpenMP (`apt-get install libgomp1`), and leave $NUMBA_THREADING_LAYER unset.",
    )
