"""Saves a search's models as ordinary model folders."""

from typing import Any

from ctrforge.errors import ModelError
from ctrforge.io.manifest_checksum import CHECKSUM_KEY
from ctrforge.io.paths import local_path, write_json
from ctrforge.io.staging import replacing
from ctrforge.io.transfer import copy_file
from ctrforge.metrics.stream import Metrics
from ctrforge.store.model import METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER, WORKFLOW_FORMAT, SavedModel
from trainer.auto.blending import Blend, write_blend

# The entries that a commit writes itself, and the one that would pass the copy off as a run of `train`.
_NOT_COPIED = ("format", "files", CHECKSUM_KEY, "run")


def open_model(location: str) -> SavedModel:
    folder = local_path(location)
    model = SavedModel.find(folder) if folder.is_dir() else None
    if model is None:
        raise ModelError(f"{location}, which the search had trained, is gone.", "Run again with --restart.")
    return model


def save_blend(blend: Blend, location: str) -> str:
    """Saves a blend as a model with its members' workflow, and returns `location`."""
    members = [open_model(trial.folder) for trial in blend.members]
    with replacing(local_path(location), MODEL_FORMAT) as staging:
        members[0].workflow_folder(WORKFLOW_FORMAT).copy_to(staging.path / WORKFLOW_FOLDER)
        staging.commit(write_blend(blend, members, staging.path))
    return location


def publish(source: str, target: str, metrics: Metrics | None = None) -> None:
    """Replaces the model in `target` with a copy of the one in `source`, and with any new `metrics`."""
    folder = open_model(source).folder
    content: dict[str, Any] = {
        name: entry for name, entry in folder.manifest.items() if name not in _NOT_COPIED
    }
    with replacing(local_path(target), MODEL_FORMAT) as staging:
        for name, file in folder.verified_files().items():
            copy_file(file, staging.path / name)
        if metrics is not None:
            write_json(staging.path / METRICS_FILE, metrics)
        staging.commit(content)
