"""The learning curves, from the events that the trainer left in a model's folder."""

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
from inference.report.wording import title_of

_MOST_POINTS = 300
_MOST_DOTS = 30


def _events(model: Model) -> list[dict[str, Any]]:
    if not isinstance(model, SavedModel) or not (file := model.folder.path(EVENTS_FILE)).is_file():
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
    pairs = ((event.get("step"), event.get(metric)) for event in events if event.get("event") == kind)
    # A resumed run repeats steps, and its values count.
    by_step = dict(
        pair for pair in pairs if all(isinstance(x, int | float) and math.isfinite(x) for x in pair)
    )
    if not by_step:
        return []
    points = np.array(sorted(by_step.items()), float)
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
    if kind == "train":
        return [Series("training", points, "other")]
    return [Series("validation", points, "own", "dots" if len(points) <= _MOST_DOTS else "line")]


def learning_charts(model: Model) -> list[Element]:
    events, leading = _events(model), metric_names(model.schema)[0]
    # Only then is the loss the same quantity in training and in validation.
    is_alike = model.schema.task == "binary" and len(model.schema.labels) == 1
    validation_loss = _series(events, "validation", "logloss") if is_alike else []
    drawn = [
        (
            "Loss",
            "While the model trained. Lower is better.",
            [*validation_loss, *_series(events, "train", "loss")],
        ),
        (
            title_of(leading),
            "On the validation data, while the model trained.",
            _series(events, "validation", leading),
        ),
    ]
    saved = _saved_step(model) if events else None
    return [
        chart(f"{name} by step", note, ("step", name), series, True, _mark(saved, series))
        for name, note, series in drawn
        if series
    ]


def _saved_step(model: Model) -> Any:
    with contextlib.suppress(ModelError):  # a checkpoint has no metrics
        return read_json(model.locate(METRICS_FILE), ModelError).get("saved_step")
    return None


def _mark(step: Any, series: list[Series]) -> tuple[str, float] | None:
    steps = np.concatenate([own.points[:, 0] for own in series])
    return ("saved", step) if isinstance(step, int) and steps.min() <= step <= steps.max() else None
