"""A saved model, ready to score a few raw rows at a time. `Predictor` and the server both use it."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ctrforge.errors import ModelError
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import MODEL_FORMAT, Model, SavedModel
from ctrforge.store.weights import Weights
from inference.scoring.feeds import workflow_of
from inference.scoring.network import Network
from inference.scoring.subgraph import SCORE, check_scores_rows_alone, output_widths
from preprocess.compiled.deferred import Problem
from preprocess.compiled.rows import Rows
from preprocess.compiled.workflow import CompiledWorkflow, Features, transformation_of
from preprocess.workflow.fitted import FittedWorkflow

_NOT_FINITE = Problem(None, "its score is not a number. Look for huge values in its continuous fields.")
# Clients choose the outputs, and the network for each choice has its own copy of the dense weights.
_MAX_NETWORKS = 16


def no_workflow_message(root: Path, model: Model | None) -> str:
    """The sentence that says why the folder `root` can't score raw rows."""
    return f"{root} has no {'workflow' if model else MODEL_FORMAT.manifest_name} for raw rows."


def open_with_workflow(root: Path) -> tuple[SavedModel, FittedWorkflow]:
    """Opens a saved model and its workflow for scoring requests, or raises ModelError."""
    model = SavedModel.find(root)
    fitted = workflow_of(model) if model else None
    if model is None or fitted is None:
        remedy = "Score a dataset with `predict`." if model else "Give the --model_dir of `ctrforge train`."
        raise ModelError(no_workflow_message(root, model), remedy)
    check_scores_rows_alone(model.graph)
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
        # The number of values that each output has for a row.
        self.widths = output_widths(model.graph)
        self._new_network = functools.partial(
            Network, model.graph, model.schema, weights, tables, workflow.schema, batch_size=batch_size
        )
        # For each choice of outputs so far, its network and the features that it leaves unused.
        self._networks: dict[tuple[str, ...], tuple[Network, Collection[str]]] = {}
        self._network_for((SCORE,))

    @classmethod
    def of(cls, model: SavedModel, fitted: FittedWorkflow) -> "OnlineModel":
        weights = model.weights(mapped=True)
        workflow = CompiledWorkflow(fitted, transformation_of(fitted))
        return cls(model, workflow, weights, list(map(StoredVectors, weights.tables)))

    def warm_up(self) -> None:
        """Scores some empty rows, so that no request has to wait while a kernel is compiled or loaded."""
        rows = self.workflow.fields.from_dicts([{}] * 8)
        for outputs in {tuple(self.widths), *zip(self.widths)}:
            self.workflow.count_ids(self.score(rows, outputs=outputs)[1])

    def score(
        self, rows: Rows, stops_early: bool = False, outputs: tuple[str, ...] = (SCORE,)
    ) -> tuple[np.ndarray, Features]:
        """Returns the `outputs` side by side as `[rows, values]`, and the features with their `problems`.

        A bad row's values are NaN. With `stops_early`, one bad row leaves all rows without values.
        """
        network, unused = self._network_for(outputs)
        features = self.workflow.transform(rows, stops_early, unused)
        count = len(rows.cells)
        if not count or (stops_early and features.problems):
            width = sum(self.widths[name] for name in outputs)
            return np.full((count, width), np.nan, np.float32), features
        values = network.score(features, has_context=len(rows.varying) < len(rows.shared))
        is_finite = np.isfinite(values)
        if features.problems or not is_finite.all():
            for row in np.flatnonzero(~is_finite.all(axis=1)).tolist():
                features.problems.setdefault(row, _NOT_FINITE)
            values[list(features.problems)] = np.nan
        return values, features

    def _network_for(self, outputs: tuple[str, ...]) -> tuple[Network, Collection[str]]:
        if (found := self._networks.get(outputs)) is None:
            network = self._new_network(outputs)
            given = self.workflow.schema
            unused = () if SCORE in outputs else {*given.dense, *given.categorical} - network.subgraph.columns
            if len(self._networks) >= _MAX_NETWORKS:
                self._networks.clear()
            found = self._networks[outputs] = network, unused
        return found
