"""Resumes a run from its newest checkpoint, and removes the checkpoints once the run is done."""

import contextlib

from ctrforge.errors import ModelError, SettingsError, listing
from ctrforge.log import log
from ctrforge.runtime.environment import job_id
from ctrforge.store.checkpoint import Checkpoint, CheckpointFolder
from trainer.planning.identity import differences
from trainer.saving.kept_model import KeptModel
from trainer.state import RunState


def resume(folder: CheckpointFolder, state: RunState, kept: KeptModel) -> Checkpoint | None:
    """Restores `state` and the kept model from the newest complete checkpoint, and returns that.

    Returns None if there is no checkpoint, and raises SettingsError if it belongs to another run.
    """
    if (newest := folder.newest_whole()) is None:
        return None
    record = newest.record()
    last_step = state.resumable_settings["max_steps"]
    remedy = "Pass --restart to delete the checkpoints there, or use another --model_dir and --checkpoint_dir"
    if job_id():
        remedy = "Give the job a new --output, or delete the checkpoints there"
    if changed := differences(record["identity"], state.identity):
        raise SettingsError(
            f"{newest.path} is from another run, which differs in {listing(changed)}. {remedy}."
        )
    if last_step and newest.step > last_step:
        raise SettingsError(f"{newest.path} is past this run's last step, {last_step}. {remedy}.")
    log.info(f"resuming from {newest.path}")
    state.restore(record)
    kept.restore_best(newest)
    return newest


def remove_unneeded_checkpoints(folder: CheckpointFolder, state: RunState) -> None:
    """Removes a finished run's checkpoints. Snapshots and the checkpoints of other runs stay."""
    for checkpoint in reversed(folder.all()):
        with contextlib.suppress(ModelError):
            record = checkpoint.record() if checkpoint.is_committed else state.to_record()
            is_ours = not differences(record["identity"], state.identity)
            if is_ours and record["step"] <= state.progress.step and not checkpoint.is_snapshot:
                checkpoint.remove()
