"""Reads matrices of ids from files that `torch.save` wrote."""

import importlib.util

import numpy as np

from ctrforge.errors import DataError, SettingsError
from ctrforge.io import mirror
from preprocess.readers.sources import Source


def is_tensor_file(source: Source) -> bool:
    """Whether a source is a .pt or .pth file."""
    return source.is_file and source.content.suffix.lower() in (".pt", ".pth")


def read_matrix(source: Source) -> np.ndarray:
    """Loads a two-dimensional integer tensor as an int64 array, without running any code in the file."""
    if importlib.util.find_spec("torch") is None:
        raise SettingsError(f"reading {source.name} needs PyTorch. Install it with `pip install torch`.")
    import torch

    remedy = "Save one matrix of whole numbers with torch.save."
    try:
        tensor = torch.load(mirror.fetch(source.content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive can raise any kind
        raise DataError(
            f"{source.name} is damaged, or no plain tensor ({type(error).__name__}).", remedy
        ) from None
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise DataError(f"{source.name} holds a {type(tensor).__name__}, not a dense tensor.", remedy)
    if tensor.ndim != 2 or not tensor.numel() or tensor.is_floating_point() or tensor.is_complex():
        raise DataError(f"{source.name} holds {tensor.dtype} of shape {list(tensor.shape)}.", remedy)
    return tensor.numpy().astype(np.int64, copy=False)
