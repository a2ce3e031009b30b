"""The arithmetic of the layers for sequences, for scoring: masks, matrix products and attention."""

import numpy as np

from ctrforge.graph.layers.attention import MultiHeadAttention, SequenceMask
from inference.scoring import kernels
from inference.scoring.normalization import masked_softmax, softmax


def sequence_mask(layer: SequenceMask, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    rows = np.arange(1, layer.max_sequence_len_from + 1) <= first
    columns = np.arange(1, layer.max_sequence_len_to + 1) <= second
    return (rows[:, None, :, None] & columns[:, None, None, :]).astype(np.float32)


def matrix_product(left: np.ndarray, right: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """The product over the last two axes, times `factor`."""
    out = np.empty((*left.shape[:-1], right.shape[-1]), np.float32)
    stacks = [np.ascontiguousarray(x).reshape(-1, *x.shape[-2:]) for x in (left, right, out)]
    kernels.matrix_products(stacks[0], stacks[1], np.float32(factor), stacks[2])
    return out


def in_heads(x: np.ndarray, heads: int) -> np.ndarray:
    """A view of `[batch, n, width]` as `[batch, heads, n, width / heads]`."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def attend(layer: MultiHeadAttention, *inputs: np.ndarray) -> np.ndarray:
    """The layer's first output. The second, where it has one, is its values `in_heads`."""
    form = layer.form(len(inputs))
    if form in ("scores", "mix"):
        return _scores(*inputs) if form == "scores" else _mix(*inputs)
    query, key, value = (in_heads(x, layer.num_attention_heads) for x in inputs[:3])
    scores = _scores(query, key)
    if form == "scores and values":
        return scores
    return _mix(masked_softmax(scores, inputs[3]) if len(inputs) == 4 else softmax(scores), value)


def _scores(query: np.ndarray, key: np.ndarray) -> np.ndarray:
    return matrix_product(query, key.swapaxes(2, 3), query.shape[3] ** -0.5)


def _mix(weights: np.ndarray, value: np.ndarray) -> np.ndarray:
    by_query = np.ascontiguousarray(matrix_product(weights, value).swapaxes(1, 2))
    return by_query.reshape(*by_query.shape[:2], -1)
