"""Opens a model folder: HugeCTR's graph and weight files, and a manifest that names the columns."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

from ctrforge.data.schema import Provenance, Schema
from ctrforge.errors import DataError, GraphError, ModelError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_from_json
from ctrforge.io.folder import Format, StoredFolder, edited_error
from ctrforge.io.paths import read_json
from ctrforge.store.model_version import version_needed
from ctrforge.store.weights import ModelFiles, Weights

# `version_needed` says what version 2 adds. Any other model is still written as version 1.
MODEL_FORMAT = Format("model", 2, "manifest.json", ModelError)
# Version 2 adds a moving average of the weights. A checkpoint without one is still written as version 1.
CHECKPOINT_FORMAT = Format("checkpoint", 2, "checkpoint.json", ModelError)
# Version 2 has derived features or a weight column. Any other workflow is still written as version 1.
WORKFLOW_FORMAT = Format("workflow", 3, "workflow.json", DataError)
METRICS_FILE = "metrics.json"
EVENTS_FILE = "events.jsonl"
WORKFLOW_FOLDER = "workflow"


def describe_model(
    name: str, graph: Graph, schema: Schema, provenance: Provenance, settings: dict[str, Any]
) -> dict[str, Any]:
    """The entries of a model's manifest, which `SavedModel` reads back."""
    return {
        "format_version": version_needed(graph, schema),
        "name": name,
        "schema": schema.to_json(),
        "slot_sizes": [slot.size for slot in schema.slots],
        "provenance": provenance.to_json(),
        "settings": settings,
    }


def read_graph(file: Path) -> Graph:
    """Reads a model's graph from HugeCTR's JSON. A damaged file raises ModelError."""
    try:
        return graph_from_json(read_json(file, ModelError))
    except GraphError as error:
        raise ModelError(f"{file}: {error}") from None


def layers_digest(graph_json: dict[str, Any], schema: Schema) -> str:
    """A hash of a graph's JSON and of its input columns, which ignores the optimizer and the workspace."""
    layers = copy.deepcopy(graph_json["layers"])
    for table in layers[1 : 1 + len(schema.sparse)]:
        del table["optimizer"], table["sparse_embedding_hparam"]["workspace_size_per_gpu_in_mb"]
        del table["sparse_embedding_hparam"]["max_vocabulary_size_global"]
    return hashlib.sha256(json.dumps([layers, schema.to_json()], sort_keys=True).encode()).hexdigest()


class Model:
    """The base class of a trained model on disk: its files, its graph and the columns that it reads."""

    root: Path
    files: ModelFiles
    graph: Graph
    graph_file: Path
    schema: Schema
    provenance: Provenance

    def locate(self, name: str) -> Path:
        """The path of the model's file `name`."""
        return self.root / name

    def weights(self, mapped: bool = False) -> Weights:
        """Reads the weights, keyed as `schema` makes keys. With `mapped`, the tables stay on disk."""
        return Weights.read(self.locate, self.files, self.graph, mapped)


class FreshModel(Model):
    """A model whose files an engine has just written, and which has no manifest yet."""

    def __init__(self, root: Path, files: ModelFiles, schema: Schema, provenance: Provenance) -> None:
        self.root = root
        self.files = files
        self.schema = schema
        self.provenance = provenance
        self.graph_file = root / files.graph
        self.graph = read_graph(self.graph_file)


class SavedModel(Model):
    """A model folder that ctrforge wrote. Every file is checked against the manifest before it is used."""

    def __init__(self, folder: StoredFolder) -> None:
        self.folder = folder
        self.root = folder.root
        self._verified: dict[str, Path] = {}
        with folder.reading_manifest() as manifest:
            self.files = ModelFiles(manifest["name"])
            self.schema = Schema.from_json(manifest["schema"])
            self.provenance = Provenance.from_json(manifest["provenance"])
            self.graph_file = self.locate(self.files.graph)
            self.graph = read_graph(self.graph_file)
            if manifest["slot_sizes"] != [slot.size for slot in self.schema.slots]:
                raise ValueError("its slot sizes differ from its schema's")
            if not self.graph.data.matches(self.schema):
                raise ValueError(f"its schema does not fit the inputs of {self.files.graph}")
            if folder.lacks_checksum and not self._has_trained_schema():
                sign = "the columns and slot sizes that the model was trained with"
                raise edited_error(folder.path(MODEL_FORMAT.manifest_name), MODEL_FORMAT, sign)

    def _has_trained_schema(self) -> bool:
        """Whether the manifest's schema agrees with what else the training run recorded of it."""
        manifest = self.folder.manifest
        run = manifest.get("run", {})
        if CHECKPOINT_FORMAT.manifest_name in manifest["files"]:
            run = read_json(self.locate(CHECKPOINT_FORMAT.manifest_name), ModelError)
        identity = run.get("identity", {})
        # Only the embedded engine saves the very graph that the run's identity has a hash of.
        if identity.get("engine") == "embedded":
            return layers_digest(read_json(self.graph_file, ModelError), self.schema) == identity["model"]
        settings = manifest["settings"]
        sizes = {slot.name: slot.size for slot in self.schema.slots}
        if given := settings.get("slot_size_array"):
            return set(sizes.values()) <= set(given)
        # A warm start takes its slot sizes from the earlier model, and not from the data.
        return bool(settings.get("init_from")) or sizes.items() <= self.provenance.cardinalities.items()

    @classmethod
    def find(cls, root: Path) -> "SavedModel | None":
        """Opens the model in `root`, or returns None if that folder has no manifest."""
        if not root.is_dir():
            raise ModelError(f"{root} is not a folder. Give the folder of a saved model.")
        folder = StoredFolder.open(root, MODEL_FORMAT)
        return cls(folder) if folder.manifest else None

    def locate(self, name: str) -> Path:
        if name not in self._verified:  # a checksum reads the whole file
            self._verified[name] = self.folder.verified(name)
        return self._verified[name]

    @property
    def has_workflow(self) -> bool:
        return any(name.startswith(f"{WORKFLOW_FOLDER}/") for name in self.folder.manifest["files"])

    def workflow_folder(self, format: Format) -> StoredFolder:
        """The copy of the preprocessing workflow that is stored inside the model's folder."""
        return self.folder.subfolder(WORKFLOW_FOLDER, format)
