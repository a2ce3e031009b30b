"""Scoring on HugeCTR."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines.hugectr import checks, lowering, runtime, sources
from ctrforge.engines.hugectr.calls import make
from ctrforge.engines.hugectr.rewriting import rewritten
from ctrforge.engines.hugectr.scratch import scratch_root, temporary_folder
from ctrforge.engines.scorer import Scorer
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import EngineError, ModelError
from ctrforge.graph.hugectr_json import node_to_json
from ctrforge.io.paths import read_json
from ctrforge.metrics.stream import Scored
from ctrforge.store.model import Model


class HugeCTRScorer(Scorer):
    """Scores a saved model with HugeCTR's InferenceSession."""

    def __init__(self, hugectr: ModuleType, model: Model, gpu: int, settings: EngineSettings) -> None:
        checks.check_scoring(model)
        self._hugectr, self._model, self._gpu, self._settings = hugectr, model, gpu, settings
        self.schema, self.scratch_dir = model.schema, scratch_root(settings)

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        model, schema = self._model, self.schema
        checks.check_list_lengths(model.graph, schema, data)
        batches = min(math.ceil(data.rows / batch_size), max_batches or data.rows)
        with temporary_folder(scratch_root(self._settings)) as folder:
            file_list = sources.stage(data, schema, folder / "data")
            graph_file = self._graph_for_inference(folder)

            def locate(name: str) -> Path:
                return graph_file if name == model.files.graph else model.locate(name)

            call = lowering.session(model.graph, model.files, locate, batch_size, self._gpu, self._settings)
            arguments = lowering.predict_arguments(file_list, schema, batches)
            with runtime.calling("score"):
                session = make(call, self._hugectr, {})
                scores = np.asarray(
                    session.predict(**{k: make(v, self._hugectr, {}) for k, v in arguments.items()})
                )
                del session
        if scores.size != batches * batch_size * len(schema.labels):
            raise EngineError(f"HugeCTR returned {scores.size:,} scores for {batches * batch_size:,} rows.")
        # HugeCTR fills its last batch from the first rows again; the labels end where the data does.
        scores = scores.reshape(batches, batch_size, -1)
        labels = Reader(data, Schema(schema.labels, (), ())).once(batch_size, batches)
        return ((batch.labels, scores[number, : len(batch)]) for number, batch in enumerate(labels))

    def _graph_for_inference(self, folder: Path) -> Path:
        """The model's graph file, or a copy in `folder` if the graph needs rewriting or `projection_dim`."""
        graph, content = rewritten(self._model.graph), read_json(self._model.graph_file, ModelError)
        if graph.nodes != self._model.graph.nodes:
            content["layers"][1 + len(graph.tables) :] = map(node_to_json, graph.nodes)
        elif not lowering.restore_projections(content, graph):
            return self._model.graph_file
        (folder / "graph.json").write_text(json.dumps(content))
        return folder / "graph.json"
