"""Gives each rank its device, and sizes the thread pools."""

import functools
from dataclasses import dataclass
from typing import Any

import numba
import torch

from ctrforge.engines.embedded.requirements import check_build_fits_driver, driver_text, use_gpu
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import NoGpuError, SettingsError
from ctrforge.log import log
from ctrforge.runtime import forking
from ctrforge.runtime.environment import usable_cores
from ctrforge.runtime.launch import Launch


@dataclass(frozen=True)
class Layout:
    """The assignment of ranks to devices, as one process sees it. A rank is one process on one device.

    `size` counts the ranks on all machines. This process is the first rank in `devices`, and starts the
    others there.
    """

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
    """Assigns ranks to devices, from --device, --gpus and the way in which this process was launched.

    A job that asks for a GPU never falls back to the CPU. Without --gpus, `all_gpus` chooses between every
    GPU and the first. Without `needs_gpus`, as in a dry run, the layout may name GPUs that this machine
    lacks.
    """
    present = 0 if settings.device == "cpu" else torch.cuda.device_count()
    asked = f"--gpus {[list(node) for node in settings.gpus]}" if settings.gpus else "--device cuda"
    is_one_per_device = launch.by in ("torchrun", "mpirun")
    nodes = settings.gpus or [tuple(range(present if all_gpus and present else 1))] * launch.count
    gpus = [gpu for node in nodes for gpu in node]
    # `local_gpus` maps each rank that this process runs or starts to its GPU.
    if is_one_per_device and not settings.gpus:
        size = launch.count
        local_gpus = {launch.index: launch.local_index}
    elif is_one_per_device and len(gpus) == launch.count:
        size = launch.count
        local_gpus = {launch.index: gpus[launch.index]}
    elif len(nodes) == launch.count:
        size = len(gpus)
        first_rank = sum(map(len, nodes[: launch.index]))
        local_gpus = dict(enumerate(nodes[launch.index], first_rank))
    else:
        started = "this process was started alone" if launch.count == 1 else f"{launch.by} has {launch.count}"
        raise SettingsError(
            f"{asked} needs a process on each of {len(nodes)} machines, or one for each of {len(gpus)} "
            f"GPUs, but {started}.",
            "Start that many processes with torchrun, mpirun or Vertex AI, or change --gpus.",
        )

    if is_one_per_device and not settings.gpus and launch.index == 0 and launch.local_count < present:
        log.warning(
            f"{launch.by} started {launch.local_count} processes here, "
            f"so some of the {present} GPUs are idle."
        )
    wants_gpu = settings.device == "cuda" or (settings.device == "auto" and bool(present or settings.gpus))
    highest = max(local_gpus.values())
    if needs_gpus and wants_gpu and highest >= present:
        check_build_fits_driver()
        requester = asked if settings.gpus or not present else launch.by
        visible = "1 GPU" if present == 1 else f"{present or 'no'} GPUs"
        error = SettingsError if present else NoGpuError
        raise error(
            f"{requester} needs GPU {highest}, but PyTorch sees {visible} here.",
            "To use the CPU, pass --device cpu and leave --gpus out.",
        )
    devices = {
        rank: torch.device("cuda", gpu) if wants_gpu else torch.device("cpu")
        for rank, gpu in local_gpus.items()
    }
    ranks_on_machine = size if launch.is_on_one_machine else launch.local_count * len(local_gpus)
    return Layout(size, devices, ranks_on_machine, settings.threads)


def describe_device(device: torch.device) -> dict[str, Any]:
    """Returns the library versions, the thread count and the GPU's name, for a run's log."""
    gpu = (
        {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda, "driver_cuda": driver_text()}
        if device.type == "cuda"
        else {}
    )
    numba.get_num_threads()  # numba chooses its threading layer when it starts its threads
    threads = {"threads": torch.get_num_threads(), "numba_threading_layer": numba.threading_layer()}
    return {"torch": str(torch.__version__), **threads, **gpu}


def first_device() -> torch.device:
    """Prepares and returns the default device: the first GPU if there is one, and otherwise the CPU."""
    share_cores()
    device = choose_layout(EngineSettings(), Launch(), all_gpus=False).devices[0]
    if device.type == "cuda":
        use_gpu(device)
    return device


def adapt_to_fork(device: torch.device) -> None:
    """Lets a forked process use a model that its parent loaded on the CPU, and refuses one on a GPU."""
    if device.type == "cuda":
        forking.claim_gpu()
    if forking.has_stale_threads() and torch.get_num_threads() > 1:
        share_cores()


@functools.cache
def _warn_of_one_thread() -> None:
    log.warning(
        "this process was forked from one that had loaded PyTorch, so it computes on one thread. "
        "To use more threads, start the process with multiprocessing's spawn method."
    )


def share_cores(processes: int = 1, asked: int | None = None) -> None:
    """Sets the count of threads of both PyTorch and numba.

    Unless a count is `asked` for, it is at most this process's part of the cores, which `processes` share.
    """
    if forking.has_stale_threads():
        if (asked or torch.get_num_threads()) > 1:
            _warn_of_one_thread()
        asked = 1
    cores = max(usable_cores() // processes, 1)
    threads = min(asked or min(torch.get_num_threads(), cores), numba.config.NUMBA_NUM_THREADS)
    if threads < (asked or 0):
        log.warning(f"--threads is {asked}, but this process can use {threads} cores, and takes that many.")
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
