"""Decides when a run saves checkpoints.

A checkpoint is taken after a step and before that step's evaluation, so SIGTERM never has to wait for an
evaluation.
"""

import contextlib
import signal
import time

from ctrforge.engines.interface import Learner
from ctrforge.log import log
from ctrforge.loop import Callback, Loop, Progress
from ctrforge.metrics.stream import Metrics
from ctrforge.runtime.processes import on_sigterm
from trainer.saving.checkpoint_writer import CheckpointWriter
from trainer.settings import TrainSettings
from trainer.state import RunState


class _Terminated(BaseException):
    """Raised to leave the training loop after SIGTERM."""


class Checkpoints(Callback):
    """Saves checkpoints on a timer, at each snapshot step, and on SIGTERM.

    It must be the first callback, so that SIGTERM can interrupt an evaluation but not the other callbacks'
    handling of the result.
    """

    def __init__(self, writer: CheckpointWriter, settings: TrainSettings, state: RunState) -> None:
        self.interval = settings.snapshot_interval
        self._interval_seconds = 60 * settings.checkpoint_minutes
        self._writer = writer
        self._state = state
        self._got_sigterm = False
        self._is_evaluating = False

    def catching_sigterm(self) -> contextlib.AbstractContextManager[None]:
        """A context in which SIGTERM makes the run save a checkpoint and exit.

        After the last evaluation the signal is ignored, as only saving the model is left.
        """
        return on_sigterm(self._on_sigterm)

    def _on_sigterm(self) -> None:
        """Notes the signal for the end of the current steps, or interrupts an evaluation at once."""
        self._got_sigterm = True
        if self._is_evaluating:
            self._is_evaluating = False
            raise _Terminated

    def run(self, loop: Loop, learner: Learner) -> None:
        """Runs the loop. If SIGTERM interrupts it, saves a checkpoint and exits the process."""
        self._learner = learner
        self._saved_at = time.monotonic()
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
        is_due = 0 < self._interval_seconds <= time.monotonic() - self._saved_at
        if is_snapshot or (is_due and not self._writer.is_uploading):
            self._save(progress.step, is_snapshot)
        if self._got_sigterm:
            raise _Terminated

    def before_evaluation(self, progress: Progress) -> None:
        self._is_evaluating = True

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._is_evaluating = False

    def _save(self, step: int, is_snapshot: bool) -> None:
        self._writer.save(self._learner, step, is_snapshot, self._state.to_record())
        self._saved_at = time.monotonic()

    def _save_before_ending(self, step: int) -> None:
        """Saves a checkpoint of `step` unless there is one, and logs where the run will resume."""
        self._writer.wait()
        if self._writer.saved_step != step:
            self._save(step, is_snapshot=False)
            self._writer.wait()
        saved = self._writer.saved_step
        resume_point = "the start" if not saved else "there" if saved == step else f"step {saved}"
        log.info(f"stopped by SIGTERM at step {step}; the same command resumes from {resume_point}")
