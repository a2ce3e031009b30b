"""How much memory a device has, and how arrays are copied to it."""

import os

import numpy as np
import torch


def memory_bytes(device: torch.device) -> int:
    """Returns the total memory of a GPU, or of this machine if the device is the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns an array as a tensor on the device. On a CPU, the two share their memory."""
    tensor = torch.from_numpy(array)
    # A copy from pinned memory doesn't make the host wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
