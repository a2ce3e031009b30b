"""Blends trained models into one, whose graph adds up their logits with fitted weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge import models
from ctrforge.data.schema import Schema
from ctrforge.graph import Inputs, Tensor, concat, linear
from ctrforge.graph.declare import declare
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.sizing import table_sizes
from ctrforge.metrics.platt import logits_of
from ctrforge.optimizer import Optimizer
from ctrforge.store.calibration import without_calibration
from ctrforge.store.model import SavedModel, describe_model
from ctrforge.store.weights import ModelFiles, TableRows, Weights
from trainer.auto.trials import Trial

FILES = ModelFiles("blend")
_MAX_MEMBERS = 4
# A member costs time in every scoring, so it must lower the log loss by this share.
_MIN_GAIN = 3e-4
_NEWTON_STEPS = 25


@dataclass(frozen=True)
class Blend:
    """Trials whose logits, times `weights` and plus `shift`, give the logit of the blend."""

    members: Sequence[Trial]
    weights: Sequence[float]
    shift: float
    logloss: float


def choose_blend(
    leader: Trial, scored: Sequence[tuple[Trial, np.ndarray]], labels: np.ndarray, row_weights: np.ndarray
) -> Blend:
    """Adds to the leader, one at a time, the model that lowers the validation log loss most.

    `scored` has each trial with its scores on the validation rows.
    """
    logits = {trial.folder: logits_of(scores) for trial, scores in scored}

    def fit(members: list[Trial]) -> Blend:
        inputs = np.stack([*(logits[member.folder] for member in members), np.ones(len(labels))], axis=1)
        parameters, logloss = _logistic_regression(inputs, labels, row_weights / row_weights.mean())
        return Blend(members, parameters[:-1].tolist(), float(parameters[-1]), logloss)

    best = fit([leader])
    while len(best.members) < _MAX_MEMBERS:
        larger = (fit([*best.members, trial]) for trial, _ in scored if trial not in best.members)
        blend = min(
            (each for each in larger if min(each.weights) > 0), key=lambda each: each.logloss, default=best
        )
        # A further weight gains 1/2 in summed loss by chance alone, and rarely over 2.
        if best.logloss - blend.logloss < max(_MIN_GAIN * best.logloss, 2 / len(labels)):
            break
        best = blend
    return best


def _logistic_regression(
    inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fits the members' weights and a shift by Newton's method. Returns them with their mean log loss.

    A weak prior pulls the weights towards equal shares, which decides between members that nearly agree.
    """
    count = inputs.shape[1] - 1
    prior = np.r_[np.full(count, 1 / count), 0.0]
    precision = np.diag([*[10.0] * count, 1e-6])
    parameters = prior.copy()
    for _ in range(_NEWTON_STEPS):
        scores = np.exp(-np.logaddexp(0, -inputs @ parameters))
        gradient = inputs.T @ (weights * (scores - labels)) + precision @ (parameters - prior)
        step = np.linalg.solve((inputs.T * (weights * scores * (1 - scores))) @ inputs + precision, gradient)
        parameters -= step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-6:
            break
    logits = inputs @ parameters
    return parameters, float(np.mean(weights * (np.logaddexp(0, logits) - labels * logits)))


def _blend(x: Inputs, members: Sequence[tuple[str, Mapping[str, Any]]]) -> Tensor:
    return linear(concat(*(getattr(models, name)(x, **arguments) for name, arguments in members)), 1)


def write_blend(blend: Blend, saved: Sequence[SavedModel], folder: Path) -> dict[str, Any]:
    """Writes the blend's graph and weights into `folder`, and returns the entries of its manifest.

    `saved` are the members' models, which must be calibrated and come from one workflow.
    """
    first = saved[0]
    members = [(trial.candidate.model, dict(trial.candidate.arguments)) for trial in blend.members]
    declared = declare(_blend, _dataset_schema(first.schema), members=members)
    dense, scales = [], []
    statistics: list[np.ndarray] = []
    tables: list[TableRows] = []
    shift = blend.shift
    offset = 0
    for model, weight in zip(saved, blend.weights, strict=True):
        own = model.weights(mapped=True)
        count = without_calibration(model.graph).dense_parameter_count
        own_scale, own_shift = own.dense[count:]
        dense.append(own.dense[:count])
        scales.append(weight * own_scale)
        shift += weight * own_shift
        statistics += own.statistics
        # A table's keys begin after the ids of all earlier tables.
        tables += [replace(rows, keys=rows.keys + offset) for rows in own.tables]
        offset += sum(map(sum, model.schema.slot_sizes))
    Weights(np.concatenate([*dense, scales, [shift]]), statistics, tables).write(folder, FILES)
    # The graph's file must name an optimizer for each table, though a blend is not trained.
    sizes = table_sizes(declared.graph, declared.schema, Optimizer(), None, 1)
    (folder / FILES.graph).write_text(
        graph_to_json(declared.graph, [Optimizer()] * len(sizes), sizes), "ascii"
    )
    settings = {"model": FILES.name, "members": [model.folder.manifest["settings"] for model in saved]}
    kept = {name: first.folder.manifest[name] for name in ("unseen",) if name in first.folder.manifest}
    return {**describe_model(FILES.name, declared.graph, declared.schema, first.provenance, settings), **kept}


def _dataset_schema(schema: Schema) -> Schema:
    """A model's schema with each categorical column once, as its dataset has them."""
    return replace(schema, sparse=(tuple(dict.fromkeys(schema.slots)),))
