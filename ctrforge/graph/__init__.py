"""The functions with which models are written. A model is a function from `Inputs` to a logit.

The function runs once, on symbolic tensors, and so declares a graph of HugeCTR's layers. See docs/models.md.
"""

from ctrforge.graph.functions import (
    Categorical,
    batch_norm,
    concat,
    cross,
    dropout,
    elu,
    embedding,
    flatten,
    fm_order2,
    fused_mlp,
    interaction,
    layer_norm,
    linear,
    mlp,
    reduce_mean,
    reduce_sum,
    relu,
    repeat,
    reshape,
    sigmoid,
    sized_embeddings,
    softmax,
    split,
    weight_multiply,
)
from ctrforge.graph.inputs import Inputs
from ctrforge.graph.objectives import (
    Objective,
    binary_cross_entropy,
    cross_entropy,
    multi_cross_entropy,
    squared_error,
)
from ctrforge.graph.tensor import Tensor

__all__ = [
    "Categorical",
    "Inputs",
    "Objective",
    "Tensor",
    "batch_norm",
    "binary_cross_entropy",
    "concat",
    "cross",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "flatten",
    "fm_order2",
    "fused_mlp",
    "interaction",
    "layer_norm",
    "linear",
    "mlp",
    "multi_cross_entropy",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "repeat",
    "reshape",
    "sigmoid",
    "sized_embeddings",
    "softmax",
    "split",
    "squared_error",
    "weight_multiply",
]
