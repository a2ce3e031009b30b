"""The model that Triton's Python backend runs. It can be imported only there."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from ctrforge.errors import DataError
from inference.scoring.online import OnlineModel, open_with_workflow
from inference.scoring.subgraph import split_outputs
from inference.scoring.tensors import columns_and_context, tensor_inputs


class RawRowsModel:
    """Scores requests that have a tensor for each raw column. A subclass sets the model's folder, `root`."""

    root: Path

    def initialize(self, arguments: Mapping[str, str]) -> None:
        saved, fitted = open_with_workflow(self.root)
        self._online = OnlineModel.of(saved, fitted)
        self._online.warm_up()
        self._inputs = tensor_inputs(fitted)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return list(map(self._response, requests))

    def _response(self, request: Any) -> Any:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        allows_bad_rows = json.loads(request.parameters() or "{}").get("on_bad_rows") == "null"
        try:
            columns, context, count = columns_and_context(tensors, self._inputs)
        except DataError as error:
            return _refusal(str(error))
        rows = self._online.workflow.fields.from_columns(columns, count, context)
        # Triton has checked the names. A request that names none gets all outputs.
        names = request.requested_output_names() or self._online.widths
        widths = {name: width for name, width in self._online.widths.items() if name in names}
        values, features = self._online.score(rows, not allows_bad_rows, tuple(widths))
        if features.problems and not allows_bad_rows:
            row = min(features.problems)
            return _refusal(features.problems[row].describe(f"rows[{row}]"))
        outputs = split_outputs(values, widths).items()
        return triton.InferenceResponse([triton.Tensor(name, own.copy()) for name, own in outputs])


def _refusal(message: str) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, triton.TritonError.INVALID_ARG))
