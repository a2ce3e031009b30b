"""Turns what a model function returns into one loss for each label, and checks them against the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, listing
from ctrforge.graph.functions import concat
from ctrforge.graph.layers.losses import MultiCrossEntropyLoss, SquaredErrorLoss
from ctrforge.graph.objectives import (
    Heads,
    Objective,
    binary_cross_entropy,
    multi_cross_entropy,
    squared_error,
)
from ctrforge.graph.tensor import Tensor


def objectives_of(result: object, schema: Schema) -> list[Objective]:
    """Converts a model function's result into losses with named labels, in the order of the data's labels."""
    labels = schema.labels
    items = result if isinstance(result, list | tuple) else [result]
    listed = [objective for item in items for objective in _with_default_losses(item, schema, len(items))]
    if not listed or not all(isinstance(item, Objective) for item in listed):
        raise GraphError(
            f"the model function must return its logit tensor or its losses, but returned {result!r}."
        )

    objectives = [replace(objective, labels=objective.labels or labels) for objective in listed]
    named = [label for objective in objectives for label in objective.labels]
    for label in named:
        if label not in labels:
            raise GraphError(f"the model predicts {label!r}, but the data's labels are {listing(labels)}.")
    # A loss for one label has several only if it named none, and the data has several.
    ambiguous = [
        objective
        for objective in objectives
        if len(objective.labels) > 1 and not isinstance(objective.layer, MultiCrossEntropyLoss)
    ]
    if ambiguous or len(set(named)) < len(named):
        raise GraphError(
            f"each of the labels ({listing(labels)}) can have one loss.", "Return a dict of logits by label."
        )
    for objective in objectives:
        _check_task(objective, schema)
    if not any(weight for objective in objectives for weight in objective.layer.label_weights):
        raise GraphError("every loss has the weight 0, so nothing would be learned.", "Raise a weight.")
    return sorted(objectives, key=lambda objective: labels.index(objective.labels[0]))


def _with_default_losses(result: object, schema: Schema, count: int) -> list[Any]:
    """The losses of one of the `count` items that a model returned. Anything else is passed on."""

    def default_loss(output: Any, label: str | None) -> Objective:
        task = schema.task_of(label) if label else schema.task
        return (squared_error if task == "regression" else binary_cross_entropy)(output, label)

    weights = result.weights if isinstance(result, Heads) else {}
    if isinstance(result, Heads) and count == 1 and schema.task == "binary":
        # HugeCTR can train a model with one loss only. That loss is a mean, which these weights make a sum.
        summing = [len(result) * weights.get(label, 1) for label in result]
        return [multi_cross_entropy(concat(*result.values()), list(result), weights=summing)]
    if isinstance(result, Mapping):
        return [weights.get(label, 1) * default_loss(output, label) for label, output in result.items()]
    return [default_loss(result, None) if isinstance(result, Tensor) and count == 1 else result]


def _check_task(objective: Objective, schema: Schema) -> None:
    for label in objective.labels:
        is_quantity = schema.task_of(label) == "regression"
        if is_quantity and not isinstance(objective.layer, SquaredErrorLoss):
            raise GraphError(f"the label {label!r} is a quantity, so its loss must be squared_error.")
        if not is_quantity and isinstance(objective.layer, SquaredErrorLoss):
            raise GraphError(
                f"squared_error needs labels that are quantities, and {label!r} is binary.",
                "Preprocess or train with --regression, or name the label in --regression_labels.",
            )
