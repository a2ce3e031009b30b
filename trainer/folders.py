"""Checks before the first step that a run will destroy nothing in the folders that it writes to."""

import os

from ctrforge.errors import OutputError, SettingsError, listing
from ctrforge.graph.graph import Graph
from ctrforge.io.folder import StoredFolder, holds_other_files
from ctrforge.io.ownership import check_not_stored, check_replaceable
from ctrforge.io.paths import local_path
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.model import CHECKPOINT_FORMAT, EVENTS_FILE, METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER
from ctrforge.store.weights import ModelFiles
from trainer.callbacks.profiling import TRACE_FILE
from trainer.settings import TrainSettings
from trainer.trackers.event_log import is_event_log


def check_folders(
    settings: TrainSettings, files: ModelFiles, graph: Graph, workflow: StoredFolder | None
) -> None:
    """Refuses a --model_dir or --checkpoint_dir in which the run would destroy something else."""
    folder = settings.model_folder
    if settings.checkpoint_folder.resolve() == folder.resolve():
        raise SettingsError(
            "--checkpoint_dir is the same folder as --model_dir. Name another, or leave it out."
        )
    if os.path.exists(folder / CHECKPOINT_FORMAT.manifest_name):
        raise OutputError(
            f"{folder} is a checkpoint, which the model would replace. Use another --model_dir."
        )
    if os.path.exists(folder / WORKFLOW_FOLDER) and holds_other_files(folder, MODEL_FORMAT):
        raise OutputError(
            f"{folder} holds a workflow that the model's would replace. Use another --model_dir."
        )
    _check_checkpoint_folder(settings)
    if not settings.dry_run:
        check_replaceable(folder, MODEL_FORMAT, _model_file_names(settings, files, graph, workflow))


def _check_checkpoint_folder(settings: TrainSettings) -> None:
    """Refuses a checkpoint folder in which the event log, or --restart, would destroy something else."""
    folder = settings.checkpoint_folder
    event_log = folder / EVENTS_FILE
    check_not_stored(event_log)
    if os.path.lexists(event_log) and not is_event_log(event_log):
        raise OutputError(
            f"{event_log} is not the event log of a run, and would be lost. "
            "Move it away, or use another --checkpoint_dir."
        )
    if not settings.restart:
        return
    if settings.init_from and folder.resolve() in local_path(settings.init_from).resolve().parents:
        raise SettingsError("--restart would delete the snapshot of --init_from. Use another --model_dir.")
    for checkpoint in CheckpointFolder(folder).all():
        if added := checkpoint.added_files():
            raise OutputError(
                f"--restart would delete {checkpoint.path}, which has files that are no part of the "
                f"checkpoint: {listing(added)}. Move them away."
            )


def _model_file_names(
    settings: TrainSettings, files: ModelFiles, graph: Graph, workflow: StoredFolder | None
) -> list[str]:
    """The names of the files that the run will commit to --model_dir."""
    names = [files.graph, files.dense, METRICS_FILE, EVENTS_FILE]
    for position in range(len(graph.tables)):
        names += [f"{files.table(position)}/{name}" for name in ("key", "slot_id", "emb_vector")]
    if graph.batch_norms:
        names.append(files.statistics)
    if settings.profile:
        names.append(TRACE_FILE)
    if workflow:
        stored = [workflow.format.manifest_name, *workflow.manifest["files"]]
        names += [f"{WORKFLOW_FOLDER}/{name}" for name in stored]
    return names
