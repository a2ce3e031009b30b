"""A saved model, ready to score a few raw rows at a time. `Predictor` and the server both use it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctrforge.errors import ModelError
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import MODEL_FORMAT, Model, SavedModel
from ctrforge.store.weights import Weights
from inference.scoring.feeds import workflow_of
from inference.scoring.network import Network
from preprocess.compiled.deferred import Problem
from preprocess.compiled.rows import Rows
from preprocess.compiled.workflow import CompiledWorkflow, Features, transformation_of
from preprocess.workflow.fitted import FittedWorkflow

_NOT_FINITE = Problem(None, "its score is not a number. Look for huge values in its continuous fields.")


def no_workflow_message(root: Path, model: Model | None) -> str:
    """The sentence that says why the folder `root` can't score raw rows."""
    return f"{root} has no {'workflow' if model else MODEL_FORMAT.manifest_name} for raw rows."


def open_with_workflow(root: Path) -> tuple[SavedModel, FittedWorkflow]:
    """Opens a saved model and its workflow, or raises ModelError."""
    model = SavedModel.find(root)
    fitted = workflow_of(model) if model else None
    if model is None or fitted is None:
        remedy = "Score a dataset with `predict`." if model else "Give the --model_dir of `ctrforge train`."
        raise ModelError(no_workflow_message(root, model), remedy)
    return model, fitted


class OnlineModel:
    """A compiled workflow with its network. Once it is made, it reads no file by name."""

    def __init__(
        self,
        model: SavedModel,
        workflow: CompiledWorkflow,
        weights: Weights,
        tables: Sequence[StoredVectors],
        batch_size: int = 512,
    ) -> None:
        self.labels = model.schema.labels
        self.workflow = workflow
        self._network = Network(model.graph, model.schema, weights, tables, workflow.schema)
        self._batch_size = batch_size
        # The kernels skip products with zero, which could hide a weight that is not a number.
        self._is_finite = bool(np.isfinite(weights.dense).all())

    @classmethod
    def of(cls, model: SavedModel, fitted: FittedWorkflow) -> "OnlineModel":
        weights = model.weights(mapped=True)
        workflow = CompiledWorkflow(fitted, transformation_of(fitted))
        return cls(model, workflow, weights, list(map(StoredVectors, weights.tables)))

    def warm_up(self) -> None:
        """Scores some empty rows, so that no request has to wait while a kernel is compiled or loaded."""
        self.workflow.count_ids(self.score(self.workflow.fields.from_dicts([{}] * 8))[1])

    def score(self, rows: Rows, stops_early: bool = False) -> tuple[np.ndarray, Features]:
        """Returns the scores as `[rows, labels]`, and the features with their `problems`.

        A bad row's scores are NaN. With `stops_early`, one bad row leaves all rows without a score.
        """
        features = self.workflow.transform(rows, stops_early)
        count = len(rows.cells)
        if not count or (stops_early and features.problems):
            return np.full((count, len(self.labels)), np.nan, np.float32), features
        has_context = len(rows.varying) < len(rows.shared)
        if count <= self._batch_size:
            scores = self._network.score(features, has_context)
        else:
            parts = (slice(start, start + self._batch_size) for start in range(0, count, self._batch_size))
            batches = (Features(features.dense[part], features.bags[part], features.ids) for part in parts)
            scores = np.concatenate([self._network.score(batch, has_context) for batch in batches])
        is_finite = np.isfinite(scores)
        if features.problems or not (self._is_finite and is_finite.all()):
            for row in np.flatnonzero(~(is_finite.all(axis=1) & self._is_finite)).tolist():
                features.problems.setdefault(row, _NOT_FINITE)
            scores[list(features.problems)] = np.nan
        return scores, features
