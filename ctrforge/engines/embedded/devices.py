"""Gives each rank its device, and sizes the thread pools."""

import os
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch

from ctrforge.engines import EngineSettings
from ctrforge.engines.embedded.requirements import check_build_fits_driver, driver_text, use_gpu
from ctrforge.errors import NoGpuError, SettingsError
from ctrforge.log import log
from ctrforge.runtime.environment import usable_cores
from ctrforge.runtime.launch import Launch


@dataclass(frozen=True)
class Layout:
    """A rank is one process on one device. This one has the first of `devices`, and starts the rest."""

    size: int
    devices: dict[int, torch.device]
    ranks_on_machine: int
    threads: int | None = None

    @property
    def rank(self) -> int:
        return min(self.devices)

    def __str__(self) -> str:
        device = self.devices[self.rank]
        return str(device) if self.size == 1 else f"{self.size} ranks on {device.type}"


def choose_layout(
    settings: EngineSettings, launch: Launch, all_gpus: bool, needs_gpus: bool = True
) -> Layout:
    """A job that asks for a GPU never falls back to the CPU. `all_gpus` is for when --gpus is not given.

    Without `needs_gpus`, as in a dry run, the layout may name GPUs that this machine lacks.
    """
    present = 0 if settings.device == "cpu" else torch.cuda.device_count()
    asked = f"--gpus {[list(node) for node in settings.gpus]}" if settings.gpus else "--device cuda"
    is_one_per_device = launch.by in ("torchrun", "mpirun")
    nodes = settings.gpus or [tuple(range(present if all_gpus and present else 1))] * launch.count
    gpus = [gpu for node in nodes for gpu in node]
    if is_one_per_device and not settings.gpus:
        size, own = launch.count, {launch.index: launch.local_index}
    elif is_one_per_device and len(gpus) == launch.count:
        size, own = launch.count, {launch.index: gpus[launch.index]}
    elif len(nodes) == launch.count:
        size, own = len(gpus), dict(enumerate(nodes[launch.index], sum(map(len, nodes[: launch.index]))))
    else:
        started = "this process was started alone" if launch.count == 1 else f"{launch.by} has {launch.count}"
        raise SettingsError(
            f"{asked} needs a process on each of {len(nodes)} machines, or one for each of {len(gpus)} "
            f"GPUs, but {started}. Match them, under torchrun, mpirun or Vertex AI."
        )

    if is_one_per_device and not settings.gpus and launch.index == 0 and launch.local_count < present:
        log.warning(
            f"{launch.by} started {launch.local_count} processes here, "
            f"so some of the {present} GPUs are idle."
        )
    wants_gpu = settings.device == "cuda" or (settings.device == "auto" and bool(present or settings.gpus))
    if needs_gpus and wants_gpu and (highest := max(own.values())) >= present:
        check_build_fits_driver()
        raise (SettingsError if present else NoGpuError)(
            f"{asked if settings.gpus or not present else launch.by} needs GPU {highest}, but PyTorch sees "
            f"{present or 'no'} GPU{'' if present == 1 else 's'} here. To use the CPU, pass --device cpu and "
            "leave --gpus out."
        )
    devices = {
        rank: torch.device("cuda", gpu) if wants_gpu else torch.device("cpu") for rank, gpu in own.items()
    }
    return Layout(
        size, devices, size if launch.is_on_one_machine else launch.local_count * len(own), settings.threads
    )


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def describe_device(device: torch.device) -> dict[str, Any]:
    gpu = (
        {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda, "driver_cuda": driver_text()}
        if device.type == "cuda"
        else {}
    )
    numba.get_num_threads()  # numba chooses its threading layer when it starts its threads
    threads = {"threads": torch.get_num_threads(), "numba_threading_layer": numba.threading_layer()}
    return {"torch": str(torch.__version__), **threads, **gpu}


def first_device() -> torch.device:
    share_cores()
    device = choose_layout(EngineSettings(), Launch(), all_gpus=False).devices[0]
    if device.type == "cuda":
        use_gpu(device)
    return device


def share_cores(processes: int = 1, asked: int | None = None) -> None:
    """Gives numba the threads that PyTorch has: by default, at most this process's part of the CPU quota."""
    cores = max(usable_cores() // processes, 1)
    threads = min(asked or min(torch.get_num_threads(), cores), numba.config.NUMBA_NUM_THREADS)
    if threads < (asked or 0):
        log.warning(f"--threads is {asked}, but this process can use {threads} cores, and takes that many.")
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU doesn't make the host wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
