"""Vertex AI's prediction contract: `instances` and `parameters` in, `predictions` out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrforge.errors import listing, suggestion
from inference.scoring.online import OnlineModel
from inference.scoring.subgraph import SCORE, split_outputs
from inference.serving.plain_rows import decode_plain
from inference.serving.requests import (
    RefusedError,
    Reply,
    Request,
    check_nesting,
    check_row_count,
    context_of,
    count_openings,
    describe,
    encode_json,
    json_type,
    outputs_in_order,
    parameters_of,
    refusal_for,
    request_for,
)
from inference.serving.settings import ServeSettings
from preprocess.compiled.deferred import Problem
from preprocess.compiled.rows import Rows

_PARAMETERS = ("context", "names", "on_bad_rows", "outputs")
_MAX_ERRORS = 100


@dataclass(slots=True)
class VertexCall:
    """One call of the predict route."""

    request: Request
    # The rows that are no rows at all. Each is scored as an empty one, and its score is dropped.
    malformed: dict[int, Problem]
    # The width of each output that the call names. Without any, a prediction is the bare score.
    widths: dict[str, int]

    @classmethod
    def _checked(
        cls,
        rows: Rows,
        malformed: dict[int, Problem],
        parameters: dict[str, Any],
        model: OnlineModel,
        settings: ServeSettings,
    ) -> "VertexCall":
        request = request_for(rows, parameters, settings)
        if malformed and not request.allows_bad_rows:
            raise refusal_for(malformed, "instances")
        if (names := parameters.get("outputs")) is None:
            return cls(request, malformed, {})
        if type(names) is not list or set(map(type, names)) - {str}:
            raise RefusedError(400, f'parameters.outputs must be an array of names, such as ["{SCORE}"].')
        request.outputs = outputs_in_order(names, model.widths)
        return cls(request, malformed, {name: model.widths[name] for name in request.outputs})

    @classmethod
    def if_plain(cls, body: bytes, model: OnlineModel, settings: ServeSettings) -> "VertexCall | None":
        """The call in a body that `decode_plain` can read."""
        openings = count_openings(body)
        if openings > settings.max_rows or (plain := decode_plain(body, model.workflow.columns)) is None:
            return None
        rows, parameters = plain
        check_nesting(body, openings, len(rows), settings)
        _check_names(parameters)
        return cls._checked(rows, {}, parameters, model, settings)

    @classmethod
    def of(
        cls,
        content: dict[str, Any],
        model: OnlineModel,
        layouts: Sequence[Sequence[str]],
        settings: ServeSettings,
    ) -> "VertexCall":
        """The call in any parsed body. `layouts` are the lists of fields that an array may have."""
        rows = content.get("instances")
        if type(rows) is not list:
            found = (
                f"instances is {json_type(rows)}" if "instances" in content else "the body has no instances"
            )
            raise RefusedError(
                400, f'{found}. Send {{"instances": [ROW, ...]}}, with an object for each row.'
            )
        if "context" in content:
            raise RefusedError(400, 'context lies beside instances. Put it into "parameters".')
        check_row_count(len(rows), settings)
        _check_names(parameters := parameters_of(content))
        malformed = _name_fields(rows, _layouts(parameters, layouts)) if set(map(type, rows)) - {dict} else {}
        given = model.workflow.fields.from_dicts(rows, context_of(parameters))
        return cls._checked(given, malformed, parameters, model, settings)

    def reply(self, scores: np.ndarray, problems: dict[int, Problem]) -> Reply:
        """The reply for the rows' scores. `problems` gets the malformed rows too."""
        if self.widths:
            outputs = [_as_json(name, own) for name, own in split_outputs(scores, self.widths).items()]
            predictions: list[Any] = [
                dict(zip(self.widths, row, strict=True)) for row in zip(*outputs, strict=True)
            ]
        else:
            predictions = _as_json(SCORE, scores)
        problems.update(self.malformed)
        if not problems:
            return Reply(encode_json({"predictions": predictions}))
        if not self.request.allows_bad_rows:
            raise refusal_for(problems, "instances")
        for row in problems:
            predictions[row] = None
        errors = [describe(row, problems[row], "instances") for row in sorted(problems)[:_MAX_ERRORS]]
        return Reply(encode_json({"predictions": predictions, "metadata": {"errors": errors}}))


def _as_json(output: str, values: np.ndarray) -> list[Any]:
    """Each row's array of values. The score of a model with one label is a bare number."""
    return (values[:, 0] if output == SCORE and values.shape[1] == 1 else values).tolist()


def _check_names(parameters: Mapping[str, Any]) -> None:
    for name in parameters:
        if name not in _PARAMETERS:
            near = suggestion(name[:60], _PARAMETERS)
            raise RefusedError(
                400, f"there is no parameter {name[:60]!r}.{near} Choose from {listing(_PARAMETERS)}."
            )


def _name_fields(rows: list[Any], layouts: Sequence[Sequence[str]]) -> dict[int, Problem]:
    """Replaces each array among the rows with an object. Returns the problems of those that fit no layout."""
    by_length = {len(names): names for names in layouts}
    first_names = listing([name[:60] for name in layouts[-1][:3]])
    expected = f"an array of {len(layouts[-1])} fields, which begin with {first_names}"
    malformed = {}
    for number, row in enumerate(rows):
        if type(row) is list and len(row) in by_length:
            rows[number] = dict(zip(by_length[len(row)], row, strict=True))
        elif type(row) is not dict:
            found = f"an array of {len(row):,} values" if type(row) is list else json_type(row)
            malformed[number] = Problem(None, f"it is {found}. Send an object, or {expected}.")
            rows[number] = {}
    return malformed


def _layouts(parameters: Mapping[str, Any], default: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    names = parameters.get("names")
    if names is None:
        return default
    if type(names) is not list or set(map(type, names)) != {str} or len(set(names)) < len(names):
        raise RefusedError(
            400, "parameters.names must be an array of different names, one for each value of a row."
        )
    return [names]
