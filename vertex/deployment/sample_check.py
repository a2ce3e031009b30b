"""Checks that a deployment scores sample rows as its model does on this machine."""

import dataclasses
import datetime
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrforge.errors import CtrforgeError, DataError, JobError
from ctrforge.io.bigquery import reading_once
from ctrforge.io.paths import local_path
from inference.scoring.online import OnlineModel, open_with_workflow
from preprocess.execution.raw_dataset import read_options_for
from preprocess.readers.block import ReadStats
from preprocess.readers.partitions import partitions
from preprocess.readers.sources import as_sources, empty_error
from preprocess.readers.values import KEY_SEPARATOR
from preprocess.workflow.derived import DatePart
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import Split
from vertex.deployment.endpoint import Deployment, Endpoint

_ROWS = 20
# Relative, and absolute too. Processors differ in the last bits.
_TOLERANCE = 1e-5
# A new split takes a while to reach all of the service's front ends.
_ROUTING_SECONDS = 120
_LARGEST_EXACT_DOUBLE = 2**53


class WrongScoresError(JobError):
    """A deployment answers, but not as its model does."""


class SampleCheck:
    """Some raw rows, and the scores that a saved model gives them."""

    def __init__(self, model_dir: str, sample: str | None) -> None:
        self.model, fitted = open_with_workflow(local_path(model_dir))
        self._rows = _first_rows(sample, fitted) if sample else _made_up_rows(fitted)
        online = OnlineModel.of(self.model, fitted)
        self._expected, features = online.score(online.workflow.fields.from_dicts(self._rows))
        if len(features.problems) == len(self._rows):
            raise DataError(
                f"the model can't score the rows of the check: {features.problems[0].describe('the first')}",
                "Give a raw file of good rows as --sample.",
            )

    def run(self, endpoint: Endpoint, deployment: Deployment) -> None:
        """Sends the rows until the deployment is the one that answers. Raises JobError unless it agrees."""
        request = {"endpoint": endpoint.name, "instances": self._rows, "parameters": {"on_bad_rows": "null"}}
        # With this many tries, chance alone misses the deployment once in a million.
        tries = math.ceil(1400 / max(deployment.traffic, 1))
        deadline = time.monotonic() + _ROUTING_SECONDS
        while tries > 0 or time.monotonic() < deadline:
            try:
                reply = endpoint.connection.read("score the sample", "Prediction.Predict", request)
            except CtrforgeError as error:
                raise JobError(f"the check of {deployment} failed: {error}") from None
            if reply.get("deployedModelId") == deployment.id:
                return self._compare(reply.get("predictions", []), deployment)
            tries -= 1
            time.sleep(0 if tries > 0 else 1)
        raise JobError(
            f"{deployment} answered none of the check's requests.", "Read its logs in the console."
        )

    def _compare(self, predictions: Sequence[Any], deployment: Deployment) -> None:
        expected = self._expected
        try:
            found = np.array([np.full(expected.shape[1], row, float) for row in predictions])
        except (TypeError, ValueError):
            found = np.empty(0)
        if found.shape != expected.shape:
            problem = "its reply does not hold a score for each row"
        elif (wrong := ~np.isclose(found, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)).any():
            problem = (
                f"it gives a sample row {found[wrong][0]:.6g}, where the model gives {expected[wrong][0]:.6g}"
            )
        else:
            return
        raise WrongScoresError(
            f"{deployment} fails its check: {problem}.",
            "Build the serving image from this release of ctrforge, and register the model again.",
        )


@reading_once()
def _first_rows(location: str, fitted: FittedWorkflow) -> list[dict[str, Any]]:
    workflow = fitted.workflow
    options = read_options_for(workflow.for_scoring(labelled=False))
    options = dataclasses.replace(options, optional=(*workflow.labels, *workflow.weight_columns))
    sources = as_sources(location, "sample")
    for partition in partitions(sources, options):
        if rows := partition.read(options, ReadStats()).table.slice(0, _ROWS).to_pylist():
            return [{name: _as_json(value) for name, value in row.items()} for row in rows]
    raise empty_error(sources)


def _as_json(value: Any) -> Any:
    """A value that reaches the server unchanged, although the service turns numbers into doubles."""
    if isinstance(value, list):
        return list(map(_as_json, value))
    if value is None or value != value:
        return None
    return value if isinstance(value, int | float) and abs(value) < _LARGEST_EXACT_DOUBLE else str(value)


def _made_up_rows(fitted: FittedWorkflow) -> list[dict[str, Any]]:
    """Rows of the model's most common categories, with small numbers and a range of times."""
    workflow = fitted.workflow
    columns: dict[str, list[Any]] = {name: list(range(_ROWS)) for name in workflow.input_columns}
    for name, lookup in fitted.lookups.items():
        if workflow.chains[name][0].reads_text and len(workflow.features[name].inputs) == 1 and len(lookup):
            columns[workflow.features[name].inputs[0]] = next(lookup.values())[:_ROWS].to_pylist()
    for side in workflow.tables:
        keys = [key.split(KEY_SEPARATOR) for key in side.index.values[:_ROWS].to_pylist()]
        columns.update(zip(side.on, map(list, zip(*keys, strict=False)), strict=False))
    moments = [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=31 * n) for n in range(_ROWS)]
    for name, feature in workflow.features.items():
        if isinstance(part := workflow.first_operator(name), DatePart):
            columns[feature.inputs[0]] = [each.strftime(part.format or "%Y-%m-%d %H:%M") for each in moments]
    for name in fitted.lists:
        if not isinstance(workflow.first_operator(name), Split):  # which takes one text as a list
            column = workflow.features[name].inputs[0]
            columns[column] = [value if type(value) is list else [value] for value in columns.get(column, [])]
    return [
        {name: columns[name][number % len(columns[name])] for name in workflow.input_columns}
        for number in range(_ROWS)
    ]
