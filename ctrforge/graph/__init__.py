"""The model DSL. A model is a function from `Inputs` to a logit; see docs/models.md."""

from ctrforge.graph.functions import (
    concat,
    dropout,
    embedding,
    flatten,
    fm_order2,
    interaction,
    linear,
    mlp,
    reduce_sum,
    relu,
    reshape,
    split,
    weight_multiply,
)
from ctrforge.graph.inputs import Inputs
from ctrforge.graph.tensor import Tensor

__all__ = [
    "Inputs",
    "Tensor",
    "concat",
    "dropout",
    "embedding",
    "flatten",
    "fm_order2",
    "interaction",
    "linear",
    "mlp",
    "reduce_sum",
    "relu",
    "reshape",
    "split",
    "weight_multiply",
]
