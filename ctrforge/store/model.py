"""A model folder: HugeCTR's graph and weight files, and a manifest that says how to feed them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.data.schema import Provenance, Schema
from ctrforge.errors import GraphError, ModelError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_from_json
from ctrforge.store.folder import Format, StoredFolder
from ctrforge.store.paths import read_json

MODEL_FORMAT = Format("model", 1, "manifest.json", ModelError)
METRICS_FILE = "metrics.json"
WORKFLOW_FOLDER = "workflow"


@dataclass(frozen=True)
class ModelFiles:
    """The names that HugeCTR gives the files of a model called `name`."""

    name: str

    @property
    def graph(self) -> str:
        return f"{self.name}.json"

    @property
    def dense(self) -> str:
        return f"{self.name}_dense_0.model"

    def table(self, position: int) -> str:
        return f"{self.name}{position}_sparse_0.model"


def write_table(
    folder: Path, keys: np.ndarray, slots: np.ndarray | None, vectors: Iterable[np.ndarray]
) -> None:
    """`vectors` come in pieces, so that saving needs no second copy of the table."""
    folder.mkdir(exist_ok=True)
    write_array(folder / "key", [keys], "<i8")
    if slots is not None:
        write_array(folder / "slot_id", [slots], "<u8")
    write_array(folder / "emb_vector", vectors, "<f4")


def write_array(file: Path, pieces: Iterable[np.ndarray], dtype: str) -> None:
    with open(file, "wb") as stream:
        for piece in pieces:
            stream.write(np.ascontiguousarray(piece, dtype).reshape(-1).data)


def describe_model(
    name: str, schema: Schema, provenance: Provenance, settings: dict[str, Any]
) -> dict[str, Any]:
    """The manifest's entries that `SavedModel` reads back."""
    return {
        "name": name,
        "schema": schema.to_json(),
        "slot_sizes": [slot.size for slot in schema.slots],
        "provenance": provenance.to_json(),
        "settings": settings,
    }


class SavedModel:
    """Reads a model folder. Every file is checked against the manifest before it is used."""

    def __init__(self, folder: StoredFolder) -> None:
        self.folder = folder
        with folder.reading_manifest() as manifest:
            self.files = ModelFiles(manifest["name"])
            self.schema = Schema.from_json(manifest["schema"])
            self.provenance = Provenance.from_json(manifest["provenance"])
            self.graph = self._read_graph()
            if manifest["slot_sizes"] != [slot.size for slot in self.schema.slots]:
                raise ValueError("its slot sizes differ from its schema's")
            if not self.graph.data.matches(self.schema):
                raise ValueError(f"its schema does not fit the inputs of {self.files.graph}")

    @classmethod
    def open(cls, root: Path) -> "SavedModel":
        folder = StoredFolder.open(root, MODEL_FORMAT)
        if not folder.manifest:
            cause = f"has no {MODEL_FORMAT.manifest_name}" if root.is_dir() else "is not a folder"
            raise ModelError(f"{root} {cause}. Give the --model_dir of a finished `ctrforge train`.")
        return cls(folder)

    def _read_graph(self) -> Graph:
        file = self.folder.verified(self.files.graph)
        try:
            return graph_from_json(read_json(file, ModelError))
        except GraphError as error:
            raise ModelError(f"{file}: {error}") from None

    def dense_weights(self) -> np.ndarray:
        return self._read_array(self.files.dense, "<f4", self.graph.dense_parameter_count)

    def table(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """A table's keys, with slot offsets added, and one vector for each."""
        folder, width = self.files.table(position), self.graph.tables[position].layer.width
        keys = self._read_array(f"{folder}/key", "<i8")
        return keys, self._read_array(f"{folder}/emb_vector", "<f4", len(keys) * width).reshape(-1, width)

    @property
    def has_workflow(self) -> bool:
        return any(name.startswith(f"{WORKFLOW_FOLDER}/") for name in self.folder.manifest["files"])

    def workflow_folder(self, format: Format) -> StoredFolder:
        return self.folder.subfolder(WORKFLOW_FOLDER, format)

    def _read_array(self, name: str, dtype: str, count: int | None = None) -> np.ndarray:
        file = self.folder.verified(name)
        values = np.fromfile(file, dtype)
        if count is not None and len(values) != count:
            raise ModelError(
                f"{file} holds {len(values):,} values, but the graph needs {count:,}. "
                "Restore the model, or train it again."
            )
        return values
