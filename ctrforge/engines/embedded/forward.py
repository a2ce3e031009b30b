"""Each layer's forward pass in plain PyTorch. Autograd supplies the gradients."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from ctrforge.engines.embedded.losses import row_losses
from ctrforge.engines.embedded.randomness import KEEP_ALL, DropoutMask
from ctrforge.graph.layers import attention, crossing, dense, elementwise, embedded_only, losses, routing
from ctrforge.graph.layers.base import Layer


@dataclass(frozen=True)
class Context:
    """What a layer's forward pass may need beside its inputs and weights."""

    training: bool = False
    mask: DropoutMask = KEEP_ALL
    # BatchNorm's running mean and variance, which training updates in place.
    statistics: torch.Tensor | None = None


def forward(
    layer: Layer,
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor] = (),
    context: Context = Context(),
) -> list[torch.Tensor]:
    """Computes a layer's outputs. A loss layer gives one loss for each row."""
    x = inputs[0]
    match layer:
        case dense.InnerProduct():
            return [x @ weights[0] + weights[1]]
        case dense.MLP():
            for part, (activation, has_bias) in enumerate(zip(layer.activations, layer.biases, strict=True)):
                x = x @ weights[2 * part] + (weights[2 * part + 1] if has_bias else 0)
                x = x.relu() if activation == "Relu" else x
            return [x]
        case dense.WeightMultiply():
            return [(x[:, :, None] * weights[0]).flatten(1)]
        case dense.LayerNorm():
            return [functional.layer_norm(x, x.shape[-1:], weights[0], weights[1], layer.eps)]
        case dense.BatchNorm():
            return [_batch_norm(layer, x.float(), context) * weights[0] + weights[1]]
        case crossing.FmOrder2():
            fields = x.reshape(len(x), -1, layer.out_dim)
            return [0.5 * (fields.sum(1).square() - fields.square().sum(1))]
        case crossing.Interaction():
            vectors = torch.cat([x[:, None], inputs[1]], dim=1)
            count = vectors.shape[1]
            row, column = torch.tril_indices(count, count, -1, device=x.device)
            products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, row * count + column)
            return [torch.cat([x, products, x.new_zeros(len(x), 1)], dim=1)]
        case crossing.MultiCross() if layer.projection_dim:
            for u, v, bias in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
                x = inputs[0] * (x @ u @ v + bias) + x
            return [x]
        case crossing.MultiCross():
            for w, bias in zip(weights[::2], weights[1::2], strict=True):
                x = inputs[0] * (x @ w)[:, None] + bias + x
            return [x]
        case elementwise.ReLU():
            return [x.relu()]
        case elementwise.Sigmoid():
            return [x.sigmoid()]
        case elementwise.Softmax() if len(inputs) == 2:
            return [_masked_softmax(x if layer.factor is None else x * layer.factor, inputs[1])]
        case elementwise.PReLU_Dice():
            return [_dice(layer, x.float())]
        case elementwise.Softmax():
            return [x.softmax(-1)]
        case elementwise.ELU():
            return [functional.elu(x, layer.elu_alpha)]
        case elementwise.Dropout() if context.training:
            kept = context.mask.kept(x.numel() // x.shape[-1], x.shape[-1], x.device).view(x.shape)
            return [torch.where(kept, x * context.mask.scale, 0.0)]
        case elementwise.Dropout():
            return [x]
        case elementwise.ReduceSum():
            return [x.sum(layer.axis, keepdim=True)]
        case elementwise.ReduceMean():
            return [x.mean(layer.axis, keepdim=True)]
        case elementwise.Add():
            return [functools.reduce(torch.add, inputs)]
        case elementwise.Sub():
            return [x - inputs[1]]
        case elementwise.ElementwiseMultiply():
            return [functools.reduce(torch.mul, inputs)]
        case routing.Reshape() if layer.selected_slots:
            return [torch.cat([x[:, slot] for slot in layer.selected_slots], dim=1)]
        case routing.Reshape():
            return [x.reshape(-1, *([layer.time_step] if layer.time_step else []), layer.leading_dim)]
        case routing.Slice():
            return [x[..., start:stop] for start, stop in layer.ranges]
        case routing.Concat():
            return [torch.cat(list(inputs), dim=layer.axis_for(x.ndim))]
        case routing.Scale():
            return [x.repeat_interleave(layer.factor, dim=1 - layer.axis)]
        case routing.FusedReshapeConcat():
            joined = torch.cat(list(inputs), dim=2)
            return [joined[:, :-1].flatten(0, 1), joined[:, -1]]
        case routing.FusedReshapeConcatGeneral():
            return [torch.cat(list(inputs), dim=2).flatten(0, 1)]
        case attention.SequenceMask():
            sizes = layer.max_sequence_len_from, layer.max_sequence_len_to
            # HugeCTR cuts a length to a whole number, so position p is inside from a length of p + 1.
            rows, columns = (
                torch.arange(1, size + 1, device=x.device) <= length
                for size, length in zip(sizes, inputs, strict=True)
            )
            return [(rows[:, None, :, None] & columns[:, None, None, :]).to(x.dtype)]
        case attention.MatrixMultiply():
            return [x @ inputs[1]]
        case attention.MultiHeadAttention():
            return _attention(layer, inputs)
        case embedded_only.EmbeddedOnly():
            return [_embedded_only(layer, inputs, weights)]
        case losses.Loss():
            return [row_losses(layer, x, inputs[1])]
    raise NotImplementedError(f"{layer.type} has no forward pass")


def scores(loss: losses.Loss, logits: torch.Tensor) -> torch.Tensor:
    """Turns a loss's logits into predictions, with one column for each of its labels."""
    if isinstance(loss, losses.SquaredErrorLoss):
        values = logits * loss.spread + loss.centre
        return values.expm1() if loss.log else values
    return logits.softmax(1)[:, 1:] if isinstance(loss, losses.CrossEntropyLoss) else logits.sigmoid()


def _embedded_only(
    layer: Layer, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Computes the output of a layer that HugeCTR lacks."""
    x = inputs[0]
    match layer:
        case embedded_only.ScaleShift():
            return x * layer.scale + layer.shift
        case embedded_only.Power():
            return x**layer.exponent
        case embedded_only.Tanh():
            return x.tanh()
        case embedded_only.GELU():
            return functional.gelu(x, approximate="tanh")
        case embedded_only.Softplus():
            return functional.softplus(x)
        case embedded_only.Exp():
            return x.exp()
        case embedded_only.Log():
            return x.log()
        case embedded_only.StopGradient():
            return x.detach()
        case embedded_only.Maximum():
            return torch.maximum(x, inputs[1])
        case embedded_only.ReduceMax():
            return x.amax(layer.axis, keepdim=True)
        case embedded_only.Parameter():
            return weights[0].expand(len(x), *layer.shape)
        case embedded_only.Broadcast():
            return x.expand(-1, *layer.shape)
        case embedded_only.Transpose():
            return x.transpose(*layer.axes)
        case embedded_only.Unflatten():
            return x.reshape(-1, *layer.shape)
        case embedded_only.Take():
            return x.index_select(-1, _positions(layer.indices, x.device))
    raise NotImplementedError(f"{layer.type} has no forward pass")


@functools.cache
def _positions(indices: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Returns positions as a tensor that is made once, because a CUDA graph can't copy from the host."""
    return torch.tensor(indices, device=device)


def _masked_softmax(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    masked = x.float() - elementwise.Softmax.MASKED * (1 - mask.detach().float())
    powers = (masked - masked.detach().amax(-1, keepdim=True)).exp()
    return powers / (powers.sum(-1, keepdim=True) + elementwise.Softmax.EPSILON)


def _attention(layer: attention.MultiHeadAttention, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    def scores_of(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return query @ key.transpose(2, 3) * query.shape[3] ** -0.5

    def mix(weights: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return (weights @ value).transpose(1, 2).flatten(2)

    form = layer.form(len(inputs))
    if form in ("scores", "mix"):
        return [scores_of(*inputs) if form == "scores" else mix(*inputs)]
    query, key, value = (x.unflatten(2, (layer.num_attention_heads, -1)).transpose(1, 2) for x in inputs[:3])
    logits = scores_of(query, key)
    if form == "scores and values":
        return [logits, value]
    return [mix(_masked_softmax(logits, inputs[3]) if len(inputs) == 4 else logits.softmax(-1), value)]


def _dice(layer: elementwise.PReLU_Dice, x: torch.Tensor) -> torch.Tensor:
    values = x.detach()
    spread = (values.var(0, correction=0) + layer.eps).sqrt()
    standard = (values - values.mean(0)) / spread
    # HugeCTR's backward pass follows a value through the mean and the variance to its own row only.
    slope = (1 - (1 + standard.square()) / len(x)) / spread
    share = (standard + (x - values) * slope).sigmoid()
    return x * (share + (1 - share) * layer.elu_alpha)


def _batch_norm(layer: dense.BatchNorm, x: torch.Tensor, context: Context) -> torch.Tensor:
    """Normalises `x` without scale or shift. In training, it also updates the running statistics."""
    assert context.statistics is not None
    mean, variance = context.statistics
    if context.training:
        mean, variance = x.mean(0), x.var(0, correction=0)
        # As in cuDNN, the running variance is the unbiased one.
        latest = torch.stack([mean, variance * len(x) / max(len(x) - 1, 1)]).detach()
        context.statistics.lerp_(latest, layer.factor)
    return (x - mean) / (variance + layer.eps).sqrt()
