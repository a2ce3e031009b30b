"""The models that the server is given: private copies of them, their checks, and the watch for new ones."""

import contextlib
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.errors import ModelError, OutputError, cause_of, listing
from ctrforge.io import mirror
from ctrforge.io.folder import StoredFolder, checksum
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.store.model import MODEL_FORMAT, SavedModel
from ctrforge.store.weights import release_pages
from inference.scoring.online import OnlineModel, open_with_workflow
from inference.scoring.tensors import TensorInput, tensor_inputs
from inference.serving.settings import ServeSettings
from preprocess.readers.block import rejoin_names
from preprocess.workflow.fitted import FittedWorkflow

_VERSION_DIGITS = 12
_ROWS_TO_CHECK_AT_ONCE = 1 << 18
# A model that was refused is tried again this often, in case the fault was a full disk or the network's.
_RETRY_SECONDS = 60


@dataclass(frozen=True)
class ServedModel:
    """A model that is ready for requests."""

    saved: SavedModel
    fitted: FittedWorkflow
    online: OnlineModel
    # The beginning of the SHA-256 of the model's manifest.
    version: str
    inputs: dict[str, TensorInput]

    @classmethod
    def load(cls, root: Path) -> "ServedModel":
        """Opens a model and warms it up."""
        saved, fitted = open_with_workflow(root)
        online = OnlineModel.of(saved, fitted)
        online.warm_up()
        return cls(saved, fitted, online, version_of(saved.folder), tensor_inputs(fitted))


def version_of(folder: StoredFolder) -> str:
    """A short name for a model, which differs between any two."""
    return checksum(folder.path(MODEL_FORMAT.manifest_name))[:_VERSION_DIGITS]


def array_layouts(fitted: FittedWorkflow, settings: ServeSettings) -> list[list[str]]:
    """The lists of fields that a row which is given as an array may have."""
    workflow = fitted.workflow
    if settings.names:
        return [rejoin_names(settings.names, workflow.input_columns)]
    if not workflow.header_names:
        return [list(workflow.input_columns)]
    optional = (*workflow.labels, *workflow.weight_columns)
    return [list(workflow.header_names), [name for name in workflow.header_names if name not in optional]]


class Versions:
    """Copies each model in --model_dir to a private folder, and checks it there.

    The workers map the copy, so nothing that happens in --model_dir can change a model that is in service.
    """

    def __init__(self, settings: ServeSettings, scratch: Path) -> None:
        self._settings = settings
        self._scratch = scratch
        self._copies = 0
        self._version = ""
        self._outputs: tuple[Any, ...] = ()
        self._widths: dict[str, int] = {}
        self._seen: Any = None
        self._retry_at = 0.0
        self._last_refusal = ""

    def first(self) -> ServedModel:
        """The model to start with. A missing or damaged one raises its error."""
        self._seen = self._signature()
        return self._checked()

    def newer(self) -> ServedModel | None:
        """A good model that has replaced the one in service, if there is one. A bad one is logged once."""
        try:
            signature = self._signature()
            if signature == self._seen and not (self._last_refusal and time.monotonic() > self._retry_at):
                return None
            self._seen = signature
            folder = StoredFolder.open(local_path(self._settings.model_location), MODEL_FORMAT)
            if folder.manifest and version_of(folder) == self._version:
                folder.verified_files()  # damage is worth a warning, as the next start would fail
                served = None
            else:
                served = self._checked()
        except Exception as error:  # whatever is wrong with the new model, the old one must go on
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if (cause := cause_of(error)) != self._last_refusal:
                log.warning(
                    f"still serving version {self._version}, because the new model can't be used: {cause}"
                )
            self._last_refusal = cause
            return None
        self._last_refusal = ""
        return served

    def _signature(self) -> Any:
        """What changes when any of the model's files does."""
        folder = StoredFolder.open(local_path(self._settings.model_location), MODEL_FORMAT)
        states = []
        for file in map(folder.path, folder.manifest.get("files", ())):
            with contextlib.suppress(OSError):
                status = os.stat(file)
                states.append(mirror.version_of(file) or (status.st_ino, status.st_size, status.st_mtime_ns))
        return folder.manifest, states

    def _checked(self) -> ServedModel:
        source, _ = open_with_workflow(local_path(self._settings.model_location))
        self._copies += 1
        copy = self._scratch / str(self._copies)
        try:
            _copy(source.folder, copy)
            served = ServedModel.load(copy)
            _check_is_finite(served.saved, self._settings.model_location)
            self._check_outputs(served)
        except BaseException:
            shutil.rmtree(copy, ignore_errors=True)
            raise
        self._version = served.version
        return served

    def _check_outputs(self, served: ServedModel) -> None:
        """Refuses a model whose scores the clients of the first one would misread."""
        schema = served.saved.schema
        outputs = schema.labels_of("regression"), schema.labels
        if outputs != (self._outputs or outputs):
            raise ModelError(
                f"it predicts {listing(schema.labels)} for the task {schema.task}, unlike the current one.",
                "To serve it, start the server again.",
            )
        widths = served.online.widths
        if lost := [name for name, width in self._widths.items() if widths.get(name) != width]:
            raise ModelError(
                f"it lacks the current model's output {lost[0]!r} of {self._widths[lost[0]]} values.",
                "To serve it, start the server again.",
            )
        self._outputs, self._widths = outputs, widths


def _copy(folder: StoredFolder, target: Path) -> None:
    try:
        folder.copy_to(target)
    except OSError as error:
        raise OutputError(
            f"{folder.root} can't be copied to {target.parents[1]}: {error.strerror or error}.",
            "The server works from a copy. Point $TMPDIR at a writable disk that has room for two models.",
        ) from None


def _check_is_finite(model: SavedModel, name: str) -> None:
    weights = model.weights(mapped=True)
    for values in (weights.dense, *weights.statistics, *(rows.vectors for rows in weights.tables)):
        for start in range(0, len(values), _ROWS_TO_CHECK_AT_ONCE):
            if not np.isfinite(values[start : start + _ROWS_TO_CHECK_AT_ONCE]).all():
                raise ModelError(
                    f"{name} has weights that are not numbers.", "Train it again, with a lower --lr."
                )
            release_pages(values)
