"""Picks the device, and sizes the thread pools."""

import os

import numba
import torch

from ctrforge.engines import EngineSettings
from ctrforge.environment import usable_cores
from ctrforge.errors import SettingsError


def choose_device(settings: EngineSettings) -> torch.device:
    """A job that asks for a GPU never falls back to the CPU."""
    wanted = [gpu for node in settings.gpus or () for gpu in node]
    asked = f"--gpus {[list(node) for node in settings.gpus]}" if settings.gpus else "--device cuda"
    present = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device != "cpu" and (wanted or settings.device == "cuda") and max(wanted or [0]) >= present:
        raise SettingsError(
            f"{asked} needs GPU {max(wanted or [0])}, but PyTorch sees {present or 'no'} GPU"
            f"{'' if present == 1 else 's'} here. To use the CPU, pass --device cpu and leave --gpus out."
        )
    if len(wanted) > 1:
        raise SettingsError(
            f"{asked}: several GPUs are not supported yet on the embedded engine. Name one, "
            "as in --gpus '[[0]]', "
            "or leave --gpus out."
        )
    if settings.device == "cpu" and any(wanted):
        raise SettingsError(f"{asked} names a GPU, but --device cpu uses none. Leave one of them out.")
    return torch.device("cuda", (wanted or [0])[0]) if present else torch.device("cpu")


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def first_device() -> torch.device:
    share_cores()
    return choose_device(EngineSettings())


def share_cores() -> None:
    """Gives numba the threads that PyTorch has, within the container's quota."""
    threads = min(torch.get_num_threads(), usable_cores(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
