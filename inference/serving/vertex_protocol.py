"""Vertex AI's prediction contract: `instances` and `parameters` in, `predictions` out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ctrforge.errors import listing, suggestion
from inference.serving.requests import (
    RefusedError,
    Reply,
    Request,
    apply_parameters,
    check_row_count,
    describe,
    encode_json,
    json_type,
    parameters_of,
    refusal_for,
)
from inference.serving.settings import ServeSettings
from preprocess.compiled.deferred import Problem

_PARAMETERS = ("context", "names", "on_bad_rows")
_MAX_ERRORS = 100


class VertexCall:
    """One call of the predict route. `layouts` are the lists of fields that an array may have."""

    def __init__(
        self, content: dict[str, Any], layouts: Sequence[Sequence[str]], settings: ServeSettings
    ) -> None:
        rows = content.get("instances")
        if type(rows) is not list:
            found = (
                f"instances is {json_type(rows)}" if "instances" in content else "the body has no instances"
            )
            raise RefusedError(
                400, f'{found}. Send {{"instances": [ROW, ...]}}, with an object for each row.'
            )
        check_row_count(len(rows), settings)
        self.request = Request(len(rows), rows)
        # The rows that are no rows at all. Each is scored as an empty one, and its score is dropped.
        self._malformed: dict[int, Problem] = {}
        parameters = parameters_of(content) if len(content) > 1 else {}
        if "context" in content:
            raise RefusedError(400, 'context lies beside instances. Put it into "parameters".')
        if parameters:
            for name in parameters.keys() - set(_PARAMETERS):
                near = suggestion(name[:60], _PARAMETERS)
                raise RefusedError(
                    400, f"there is no parameter {name[:60]!r}.{near} Choose from {listing(_PARAMETERS)}."
                )
        if set(map(type, rows)) - {dict}:
            self._name_fields(rows, _layouts(parameters, layouts))
        if parameters:
            apply_parameters(self.request, parameters, settings)
        if self._malformed and not self.request.allows_bad_rows:
            raise refusal_for(self._malformed, "instances")

    def _name_fields(self, rows: list[Any], layouts: Sequence[Sequence[str]]) -> None:
        """Replaces each array among the rows with an object."""
        by_length = {len(names): names for names in layouts}
        first_names = listing([name[:60] for name in layouts[-1][:3]])
        expected = f"an array of {len(layouts[-1])} fields, which begin with {first_names}"
        for number, row in enumerate(rows):
            if type(row) is list and len(row) in by_length:
                rows[number] = dict(zip(by_length[len(row)], row, strict=True))
            elif type(row) is not dict:
                found = f"an array of {len(row):,} values" if type(row) is list else json_type(row)
                self._malformed[number] = Problem(None, f"it is {found}. Send an object, or {expected}.")
                rows[number] = {}

    def reply(self, scores: np.ndarray, problems: dict[int, Problem]) -> Reply:
        """The reply for the rows' scores. `problems` gets the malformed rows too."""
        predictions = (scores[:, 0] if scores.shape[1] == 1 else scores).tolist()
        problems.update(self._malformed)
        if not problems:
            return Reply(encode_json({"predictions": predictions}))
        if not self.request.allows_bad_rows:
            raise refusal_for(problems, "instances")
        for row in problems:
            predictions[row] = None
        errors = [describe(row, problems[row], "instances") for row in sorted(problems)[:_MAX_ERRORS]]
        return Reply(encode_json({"predictions": predictions, "metadata": {"errors": errors}}))


def _layouts(parameters: Mapping[str, Any], default: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    names = parameters.get("names")
    if names is None:
        return default
    if type(names) is not list or set(map(type, names)) != {str} or len(set(names)) < len(names):
        raise RefusedError(
            400, "parameters.names must be an array of different names, one for each value of a row."
        )
    return [names]
