"""Softmax and LayerNorm for scoring. numpy is slow along a short axis, so the engine's kernels do them."""

import ctypes

import numpy as np

from ctrforge.engines.embedded.cpu.kernels import normalization
from ctrforge.graph.layers.elementwise import Softmax
from ctrforge.jit.decorators import Native

_FLOATS = ctypes.POINTER(ctypes.c_float)


def _call(kernel: Native, *arguments: int | np.ndarray) -> None:
    """Runs a kernel of the engine on the calling thread. The arrays must be contiguous and float32."""
    words = (each.ctypes.data_as(_FLOATS) if isinstance(each, np.ndarray) else each for each in arguments)
    kernel.compiled.ctypes(*words)


def _floats(values: np.ndarray | list[float]) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)


def softmax(x: np.ndarray) -> np.ndarray:
    """The softmax over the last axis."""
    return _softmax(x, _floats([]), 0, 0, [1, 0, 0])


def masked_softmax(x: np.ndarray, mask: np.ndarray, factor: float | None = None) -> np.ndarray:
    """HugeCTR's masked softmax. The mask has the shape of `x`, or is shared by the heads on its axis 1."""
    heads, queries = x.size // mask.size, mask.size // (len(x) * x.shape[-1])
    constants = [1 if factor is None else factor, Softmax.MASKED, Softmax.EPSILON]
    return _softmax(x, _floats(mask), heads, queries, constants)


def _softmax(x: np.ndarray, mask: np.ndarray, heads: int, queries: int, constants: list[float]) -> np.ndarray:
    out = np.empty(x.shape, np.float32)
    sizes = x.size // x.shape[-1], x.shape[-1]
    _call(normalization.softmax, *sizes, _floats(x), mask, heads, queries, _floats(constants), out)
    return out


def layer_norm(x: np.ndarray, scale: np.ndarray, shift: np.ndarray, eps: float) -> np.ndarray:
    rows = x.size // x.shape[-1]
    out = np.empty(x.shape, np.float32)
    for_training = np.empty_like(out), np.empty(rows, np.float32)
    inputs = _floats(x), _floats(scale), _floats(shift), _floats([eps])
    _call(normalization.layer_norm, rows, x.shape[-1], *inputs, *for_training, out)
    return out
