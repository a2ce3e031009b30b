"""Draws the learning curves, from the events that the trainer wrote into a model's folder."""

import contextlib
import json
import math
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ctrforge.errors import ModelError
from ctrforge.io.paths import read_json, read_text
from ctrforge.log import log
from ctrforge.metrics.tasks import metric_names
from ctrforge.store.model import EVENTS_FILE, METRICS_FILE, Model, SavedModel
from inference.report.charts import Series, chart
from inference.report.formatting import metric_title

_MAX_POINTS = 300
_MAX_DOTS = 30


def learning_charts(model: Model) -> list[Element]:
    """Draws the loss and the task's main metric by training step. A model without events gets no chart."""
    events = _read_events(model)
    if not events:
        return []
    main_metric = metric_names(model.schema)[0]
    losses = _series(events, "train", "loss")
    # Only for one binary label is the training loss the same quantity as validation's log loss.
    if model.schema.task == "binary" and len(model.schema.labels) == 1:
        losses = [*_series(events, "validation", "logloss"), *losses]
    validation = _series(events, "validation", main_metric)
    plots = [
        ("Loss", "While the model trained. Lower is better.", losses),
        (metric_title(main_metric), "On the validation data, while the model trained.", validation),
    ]
    saved_step = _saved_step(model)
    return [
        chart(f"{name} by step", note, ("step", name), series, integer_x=True, mark=_mark(saved_step, series))
        for name, note, series in plots
        if series
    ]


def _read_events(model: Model) -> list[dict[str, Any]]:
    """The readable events of the run that trained a model, if its folder has them."""
    if not isinstance(model, SavedModel):
        return []
    file = model.folder.path(EVENTS_FILE)
    if not file.is_file():
        return []
    try:
        lines = read_text(file, ModelError).splitlines()
    except ModelError as error:
        log.warning(f"the report has no learning curves: {error}")
        return []
    events = []
    for line in lines:
        try:
            events.append(json.loads(line))
        except ValueError:  # a run that was killed leaves half a line
            continue
    return [event for event in events if isinstance(event, dict)]


def _series(events: list[dict[str, Any]], kind: str, metric: str) -> list[Series]:
    """One metric by step, from the `train` or `validation` events, as a list of one series or of none."""
    pairs = ((event.get("step"), event.get(metric)) for event in events if event.get("event") == kind)
    # A resumed run repeats steps, and the later values replace the earlier.
    by_step = dict(pair for pair in pairs if all(map(_is_finite_number, pair)))
    if not by_step:
        return []
    points = np.array(sorted(by_step.items()), float)
    if len(points) > _MAX_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, _MAX_POINTS)])
    if kind == "train":
        return [Series("training", points, "secondary")]
    return [Series("validation", points, "primary", "dots" if len(points) <= _MAX_DOTS else "line")]


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _saved_step(model: Model) -> Any:
    """The training step whose weights the model holds, or None if that is not recorded."""
    with contextlib.suppress(ModelError):  # a checkpoint has no metrics
        return read_json(model.locate(METRICS_FILE), ModelError).get("saved_step")
    return None


def _mark(saved_step: Any, series: list[Series]) -> tuple[str, float] | None:
    """The name and position of the line that marks the saved step, if the chart spans that step."""
    steps = np.concatenate([line.points[:, 0] for line in series])
    if isinstance(saved_step, int) and steps.min() <= saved_step <= steps.max():
        return "saved", saved_step
    return None
