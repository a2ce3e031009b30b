"""Each layer's forward pass in plain PyTorch. Autograd supplies the gradients."""

import functools
from collections.abc import Sequence

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ctrforge.engines.embedded.randomness import DropoutMask
from ctrforge.graph import layers


def forward(
    layer: layers.Layer,
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor] = (),
    mask: DropoutMask | None = None,
) -> list[torch.Tensor]:
    """`mask` is given to a dropout layer in training."""
    x = inputs[0]
    match layer:
        case layers.InnerProduct():
            return [x @ weights[0] + weights[1]]
        case layers.WeightMultiply():
            return [(x[:, :, None] * weights[0]).flatten(1)]
        case layers.FmOrder2():
            fields = x.reshape(len(x), -1, layer.out_dim)
            return [0.5 * (fields.sum(1).square() - fields.square().sum(1))]
        case layers.Interaction():
            vectors = torch.cat([x[:, None], inputs[1]], dim=1)
            count = vectors.shape[1]
            row, column = torch.tril_indices(count, count, -1, device=x.device)
            products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, row * count + column)
            return [torch.cat([x, products, x.new_zeros(len(x), 1)], dim=1)]
        case layers.ReLU():
            return [x.relu()]
        case layers.Dropout():
            if mask is None:
                return [x]
            kept = mask.kept(x.numel() // x.shape[-1], x.shape[-1], x.device).view(x.shape)
            return [torch.where(kept, x * mask.scale, 0.0)]
        case layers.Reshape():
            return [x.reshape(-1, *([layer.time_step] if layer.time_step else []), layer.leading_dim)]
        case layers.Slice():
            return [x[..., start:stop] for start, stop in layer.ranges]
        case layers.Concat():
            return [torch.cat(list(inputs), dim=layer.axis)]
        case layers.ReduceSum():
            return [x.sum(layer.axis, keepdim=True)]
        case layers.Add():
            return [functools.reduce(torch.add, inputs)]
        case layers.Sub():
            return [x - inputs[1]]
        case layers.ElementwiseMultiply():
            return [functools.reduce(torch.mul, inputs)]
        case layers.BinaryCrossEntropyLoss():
            # One loss a row; the batch's loss is their mean.
            return [binary_cross_entropy_with_logits(x, inputs[1], reduction="none")]
    raise NotImplementedError(f"{layer.type} has no forward pass")
