"""When a run takes checkpoints, and how it picks one up.

A checkpoint stands after a step and before that step's evaluation, so SIGTERM never waits for one.
"""

import contextlib
import signal
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from ctrforge.engines.interface import Learner
from ctrforge.errors import ModelError, SettingsError, listing
from ctrforge.log import log
from ctrforge.loop import Callback, Loop, Progress
from ctrforge.metrics.stream import Metrics
from ctrforge.runtime.environment import job_id
from ctrforge.runtime.processes import on_sigterm
from ctrforge.store.checkpoint import Checkpoint, CheckpointFolder
from trainer.callbacks.early_stopping import Selection
from trainer.callbacks.throughput import Speed
from trainer.planning.identity import differences
from trainer.saving.checkpoint_writer import CheckpointWriter
from trainer.saving.kept_model import KeptModel
from trainer.settings import TrainSettings


@dataclass
class RunState:
    """All that the trainer itself must remember."""

    identity: dict[str, Any]
    ending: dict[str, Any]
    started: float
    progress: Progress = field(default_factory=Progress)
    selection: Selection = field(default_factory=Selection)
    speeds: dict[str, Speed] = field(default_factory=lambda: {"train": Speed(), "eval": Speed()})
    # By which trackers know a resumed run.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def signature(self) -> dict[str, Any]:
        """A saved model is this run's result if its manifest holds the same."""
        return {"identity": self.identity, "ending": self.ending}

    def to_record(self) -> dict[str, Any]:
        progress = self.progress
        return {
            **self.signature,
            "step": progress.step,
            "seconds": self.seconds,
            "training_seconds": progress.training_seconds,
            "loss_limit": progress.loss_limit,
            "selection": vars(self.selection),
            "speeds": {name: vars(speed) for name, speed in self.speeds.items()},
            "run_id": self.run_id,
        }

    def restore(self, record: dict[str, Any]) -> None:
        self.started -= record["seconds"]
        self.progress = Progress(
            record["step"], training_seconds=record["training_seconds"], loss_limit=record["loss_limit"]
        )
        self.selection = Selection.from_record(record["selection"])
        self.speeds |= {name: Speed(**speed) for name, speed in record.get("speeds", {}).items()}
        self.run_id = record.get("run_id", self.run_id)


def resume(folder: CheckpointFolder, state: RunState, kept: KeptModel) -> Checkpoint | None:
    """Restores `state` and the kept model from the newest whole checkpoint."""
    if (newest := folder.newest_whole()) is None:
        return None
    record, last_step = newest.record(), state.ending["max_steps"]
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
    if state.selection.step:
        kept.restore_best(newest)
    return newest


def drop_spent(folder: CheckpointFolder, state: RunState) -> None:
    """Once the model is saved, only snapshots are of use. Another run's checkpoints stay."""
    for checkpoint in reversed(folder.all()):
        with contextlib.suppress(ModelError):
            record = checkpoint.record() if checkpoint.is_committed else state.to_record()
            is_ours = not differences(record["identity"], state.identity)
            if is_ours and record["step"] <= state.progress.step and not checkpoint.is_snapshot:
                checkpoint.remove()


class _Terminated(BaseException):
    pass


class Checkpoints(Callback):
    """Put it first among the callbacks: it lets SIGTERM interrupt an evaluation, but not what follows one."""

    def __init__(self, writer: CheckpointWriter, settings: TrainSettings, state: RunState) -> None:
        self.interval = settings.snapshot_interval
        self._seconds_apart = 60 * settings.checkpoint_minutes
        self._writer, self._state = writer, state
        self._is_asked_to_end = self._is_evaluating = False

    def catching_sigterm(self) -> contextlib.AbstractContextManager[None]:
        """After the last evaluation the signal is passed over, as saving the model is all that is left."""
        return on_sigterm(self._on_sigterm)

    def _on_sigterm(self) -> None:
        self._is_asked_to_end = True
        if self._is_evaluating:
            self._is_evaluating = False
            raise _Terminated

    def run(self, loop: Loop, learner: Learner) -> None:
        self._learner, self._saved_at = learner, time.monotonic()
        try:
            loop.run()
        except _Terminated:
            self._save_before_ending(loop.progress.step)
            raise SystemExit(128 + signal.SIGTERM) from None
        finally:
            self._is_evaluating = False
            del self._learner

    def after_steps(self, progress: Progress) -> None:
        is_snapshot = bool(self.interval) and progress.step % self.interval == 0
        is_due = 0 < self._seconds_apart <= time.monotonic() - self._saved_at
        if is_snapshot or (is_due and not self._writer.is_uploading):
            self._save(progress.step, is_snapshot)
        if self._is_asked_to_end:
            raise _Terminated

    def before_evaluation(self, progress: Progress) -> None:
        self._is_evaluating = True

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._is_evaluating = False

    def _save(self, step: int, is_snapshot: bool) -> None:
        self._writer.save(self._learner, step, is_snapshot, self._state.to_record())
        self._saved_at = time.monotonic()

    def _save_before_ending(self, step: int) -> None:
        self._writer.wait()
        if self._writer.saved_step != step:
            self._save(step, is_snapshot=False)
            self._writer.wait()
        saved = self._writer.saved_step
        start = "there" if saved == step else f"step {saved}" if saved else "the start"
        log.info(f"stopped by SIGTERM at step {step}; the same command resumes from {start}")
