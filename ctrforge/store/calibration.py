"""Stores a scale and a shift for each label's logit in a model's files, as one more linear layer.

The layer is an ordinary InnerProduct in front of each loss, so both engines and ONNX apply it without knowing
of it. Its weights come last in the dense file, so the trained network is whatever comes before them.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctrforge.errors import ModelError
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.hugectr_json import node_to_json
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.dense import InnerProduct
from ctrforge.graph.layers.losses import CrossEntropyLoss, Loss
from ctrforge.io.paths import read_json, writing
from ctrforge.store.model import Model, read_graph
from ctrforge.store.weights import ModelFiles, read_array, write_array

_LAYER_PREFIX = "logit_calibration"


@dataclass(frozen=True)
class Calibration:
    """Replaces a label's logit with `scale * logit + shift`."""

    scale: float = 1.0
    shift: float = 0.0

    def after(self, first: "Calibration") -> "Calibration":
        """The calibration that applies `first`, and then this one."""
        return Calibration(self.scale * first.scale, self.scale * first.shift + self.shift)


def without_calibration(graph: Graph) -> Graph:
    """The graph of the trained network alone. Its dense weights are the first ones of the file."""
    logits = {node.name: node.bottoms[0] for node in graph.nodes if node.name.startswith(_LAYER_PREFIX)}
    nodes = [
        replace(node, bottoms=tuple(logits.get(name, name) for name in node.bottoms))
        for node in graph.nodes
        if node.name not in logits
    ]
    return Graph(graph.data, [*graph.tables, *nodes])


def write_calibrated(
    graph_file: Path, dense_file: Path, by_label: Sequence[Calibration], folder: Path, files: ModelFiles
) -> None:
    """Writes a model's graph and dense weights into `folder`, with `by_label` in place of any calibration.

    The new files may replace the ones that are read. Other hard links to those keep their content.
    """
    stored = read_graph(graph_file)
    graph = without_calibration(stored)
    arrays = [read_array(dense_file, "<f4", stored.dense_parameter_count)[: graph.dense_parameter_count]]
    # The entries are edited and not written anew, because HugeCTR's own have more fields than a Graph.
    content = read_json(graph_file, ModelError)
    loss_entries: dict[str, dict[str, object]] = {
        loss.name: {} for loss in graph.nodes if isinstance(loss.layer, Loss)
    }
    entries = []
    for entry in content["layers"]:
        top = str(entry.get("top"))
        if top in loss_entries:
            loss_entries[top] = entry
        elif not top.startswith(_LAYER_PREFIX):
            entries.append(entry)

    remaining = list(by_label)
    for number, loss in enumerate(graph.losses, start=1):
        logit, label = loss.bottoms
        own = [remaining.pop(0) for _ in range(graph.data.labels[label])]
        if isinstance(loss.layer, CrossEntropyLoss):  # its logit is the second output minus the first
            own = [replace(own[0], shift=0.0), own[0]]
        node: Node[Layer] = Node(InnerProduct(len(own)), (logit,), (f"{_LAYER_PREFIX}{number}",))
        entries.append(node_to_json(node))
        arrays += [np.diag([each.scale for each in own]), np.array([each.shift for each in own])]
        loss_entries[loss.name]["bottom"] = [node.name, label]
    content["layers"] = [*entries, *loss_entries.values()]

    with writing(folder):
        draft = folder / f"{_LAYER_PREFIX}.draft"
        write_array(draft, arrays, "<f4")
        os.replace(draft, folder / files.dense)
        draft.write_text(json.dumps(content, indent=2, sort_keys=True), encoding="ascii")
        os.replace(draft, folder / files.graph)


class CalibratedModel(Model):
    """A model with another calibration. Its graph and dense weights are written into `folder`."""

    def __init__(self, model: Model, by_label: Sequence[Calibration], folder: Path) -> None:
        write_calibrated(model.graph_file, model.locate(model.files.dense), by_label, folder, model.files)
        self._model = model
        self.root = folder
        self.files = model.files
        self.schema = model.schema
        self.provenance = model.provenance
        self.graph_file = folder / model.files.graph
        self.graph = read_graph(self.graph_file)

    def locate(self, name: str) -> Path:
        return self.root / name if name in (self.files.graph, self.files.dense) else self._model.locate(name)
