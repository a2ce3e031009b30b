"""Linear layers on oneDNN. PyTorch's default, MKL, has half its speed on some of AMD's processors."""

from collections.abc import Callable
from unittest import mock

import torch
from torch.nn import functional

_usual_linear = functional.linear


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if len(weight) == 1:
        return _usual_linear(x, weight, bias)
    if torch.compiler.is_compiling():  # it can't take oneDNN's tensors, but gives oneDNN its convolutions
        image = x.reshape(1, len(x), 1, -1).permute(0, 3, 1, 2)
        return functional.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)
    return _usual_linear(x.to_mkldnn(), weight, bias).to_dense()


def on_onednn(function: Callable) -> Callable:
    return mock.patch.object(functional, "linear", _linear)(function)
