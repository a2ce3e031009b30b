"""Each loss layer's forward pass in plain PyTorch. A label of NaN is missing, and adds nothing."""

import torch
from torch.nn import functional

from ctrforge.graph.layers import losses


def row_losses(layer: losses.Loss, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Returns each row's loss as `[batch, 1]`, times the weights of the layer's labels."""
    if isinstance(layer, losses.EntireSpaceLoss):
        logits, labels = _over_all_rows(logits, labels)
    # HugeCTR's MultiCrossEntropyLoss also takes a label of -1 for a missing one.
    is_known = labels >= -0.5 if isinstance(layer, losses.MultiCrossEntropyLoss) else ~labels.isnan()
    # Replaced before the arithmetic, because a NaN would reach the gradient even through a mask.
    each = torch.where(is_known, _label_losses(layer, logits, torch.where(is_known, labels, 0.0)), 0.0)
    if not isinstance(layer, losses.MultiCrossEntropyLoss):
        return each if layer.loss_weight == 1 else each * layer.loss_weight
    # Filled on the device, because a CUDA graph can't copy from the host.
    factors = torch.stack([logits.new_full((), factor) for factor in layer.label_weights])
    return (each * factors).sum(1, keepdim=True)


def _label_losses(layer: losses.Loss, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    match layer:
        case losses.CrossEntropyLoss():
            return -logits.log_softmax(1).gather(1, (labels >= 0.5).long())
        case losses.SquaredErrorLoss():
            target = labels.log1p() if layer.log else labels
            return (logits - (target - layer.centre) / layer.spread).square()
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")


def _over_all_rows(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Turns the logit and the label of a conversion given a click into those of a click with a conversion."""
    click_logit, conversion_logit = logits.unbind(1)
    click, conversion = labels.unbind(1)
    joint = conversion_logit - functional.softplus(functional.softplus(conversion_logit) - click_logit)
    conversion = torch.where(conversion.isnan() & (click == 0), 0.0, conversion)
    return torch.stack([click_logit, joint], 1), torch.stack([click, conversion], 1)
