"""Saves and scores the model after a run's last step.

The model is saved first, so that no later failure can lose it.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ctrforge.engines.interface import Engine, TrainConfig
from ctrforge.errors import AfterTrainingError, CtrforgeError, EngineError, as_typed, cause_of
from ctrforge.io.folder import StoredFolder
from ctrforge.log import log
from ctrforge.metrics.stream import Metrics
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.model import EVENTS_FILE, METRICS_FILE, Model, SavedModel
from trainer.calibrating import calibrated
from trainer.saving.kept_model import KeptModel
from trainer.saving.model_writer import ModelWriter
from trainer.settings import TrainSettings
from trainer.state import RunState
from trainer.trackers.event_log import as_line
from trainer.trackers.events import EventStream

# The manifest key that marks a saved model whose metrics are still those of training.
AWAITS_SCORING = "awaits_scoring"
_FINAL_SCORING = "the final scoring"
# An exit code above this one stands for a signal.
_SIGNAL_EXIT_BASE = 128


@dataclass
class Finishing:
    """The steps after training: choosing the weights, saving them, and scoring the saved model.

    A step that fails is recorded, and the others still run. `raise_failures` reports them all at the end.
    """

    settings: TrainSettings
    engine: Engine
    config: TrainConfig
    state: RunState
    events: EventStream
    # The model's manifest, without its files.
    description: dict[str, Any]
    # The cause of each step that has failed, by the step's name.
    failures: dict[str, str] = field(default_factory=dict)
    # The exit code of a failure that a restart may cure, such as the loss of a rank in a Vertex AI job.
    _retried_exit_code: int | None = None

    @contextlib.contextmanager
    def attempt(self, step: str) -> Iterator[None]:
        """Runs a `with` block as the named step, and records its exception instead of raising it."""
        try:
            yield
        except Exception as error:
            self.failures[step] = cause_of(error)
            self._note_exit_code(error)
            if not isinstance(error, CtrforgeError | OSError):  # a bug, whose report needs the traceback
                log.warning(f"{step} failed", exc_info=error)

    def _note_exit_code(self, error: Exception | None) -> None:
        """Remembers an error's exit code if that code asks the job's scheduler for a restart."""
        if isinstance(error, CtrforgeError) and error.exit_code > _SIGNAL_EXIT_BASE:
            self._retried_exit_code = error.exit_code

    def _with_exit_code(self, error: EngineError) -> EngineError:
        """Gives the error the exit code that asks for a restart, if an earlier failure had one."""
        error.exit_code = self._retried_exit_code or error.exit_code
        return error

    def raise_failures(self, saved_step: int) -> None:
        """Raises one `AfterTrainingError` that names every failed step, if any step failed."""
        if self.failures:
            model_dir = as_typed(self.settings.model_folder)
            failed = " Also, ".join(f"{step} failed: {cause}" for step, cause in self.failures.items())
            message = f"the model of step {saved_step} is saved in {model_dir}, but {failed}"
            raise self._with_exit_code(AfterTrainingError(message, model_dir, list(self.failures)))

    def choose_weights(self, kept: KeptModel, writer: ModelWriter, checkpoints: CheckpointFolder) -> None:
        """Decides which weights become the final model.

        These are the weights that --keep asks for. If saving them failed, earlier weights or the newest
        checkpoint's take their place, and the failure is recorded.
        """
        selection = self.state.selection
        wants_best = self.settings.keep == "best" and selection.best_value is not None
        wanted_step = selection.best_step if wants_best else self.state.progress.step
        if selection.step == wanted_step and kept.has_weights and not kept.failure:
            return
        cause = cause_of(kept.failure) if kept.failure else "See the warning at that step."
        self._note_exit_code(kept.failure)
        if unverified := writer.keep_unverified(kept.attempt, kept.attempted_step):
            cause += f" What the engine wrote is in {unverified}."
        if not kept.has_weights:
            if (checkpoint := checkpoints.newest_whole()) is None:
                message = f"the trained model could not be saved, and there is no checkpoint: {cause}"
                raise self._with_exit_code(EngineError(message))
            kept.restore_latest(checkpoint)
            selection.step = checkpoint.step
        is_kept = selection.step == wanted_step
        self.failures["checking its files" if is_kept else f"saving the model of step {wanted_step}"] = cause

    def save(self, kept: KeptModel, writer: ModelWriter, metrics: Metrics, event_log: bytes) -> None:
        """Commits the kept model to --model_dir, with the metrics that were measured during training."""
        # Without this entry the next start resumes from a checkpoint, as it should after a failure. But a run
        # that replaces its own --init_from can't be repeated.
        if not self.failures or self.settings.continues_in_place:
            self.description = {**self.description, "run": self.state.signature}
        writer.commit_model(kept.folder, {**self.description, AWAITS_SCORING: True}, metrics, event_log)
        state = self.state
        log.info(
            f"{state.progress.stop_reason}; saved the model of step {state.selection.step} in {writer.folder}"
        )
        if not state.selection.step and not self.failures:
            log.warning(
                "no trained model beat the model of --init_from, so the saved model has its weights. "
                "To save the trained weights all the same, pass --keep last."
            )

    def score_again(self, saved: StoredFolder, writer: ModelWriter, metrics: Metrics) -> Metrics:
        """Scores a model that an earlier start of the run saved but failed to score."""
        self.description = {**self.description, "run": self.state.signature}
        self.state.started -= metrics["seconds"]
        writer.committed = saved.manifest["files"]
        return self.score(
            partial(SavedModel, saved), writer, metrics, saved.verified(EVENTS_FILE).read_bytes()
        )

    def score(
        self, open_model: Callable[[], Model], writer: ModelWriter, metrics: Metrics, event_log: bytes
    ) -> Metrics:
        """Evaluates the saved model on the validation data, and stores and returns the updated metrics.

        With --calibrate, it first calibrates the model. The new weights are committed with their metrics, so
        a failure leaves the model as it was trained.
        """
        changed = None
        with self.attempt(_FINAL_SCORING):
            model = open_model()
            fitted: Metrics = {}
            if self.settings.calibrate:
                with contextlib.closing(self.engine.load(model)) as scorer:
                    scored = scorer.score(self.config.valid, *self._batches())
                    model, fitted = calibrated(model, scored, self.config, writer.work)
                changed = model.root
            metrics = {**metrics, **self._measure(model), **fitted, "seconds": self.state.seconds}
        result = self.events.emit("result", metrics["steps"], **metrics)
        if _FINAL_SCORING in self.failures:
            retry = ", and the same command tries the scoring again" if "run" in self.description else ""
            self.failures[_FINAL_SCORING] += f" {METRICS_FILE} has the metrics of training{retry}."
            if self.settings.calibrate:
                self.failures[_FINAL_SCORING] += " The model is not calibrated yet."
        else:
            with self.attempt("saving the calibration" if changed else f"updating {METRICS_FILE}"):
                writer.commit_results(self.description, metrics, event_log + as_line(result), changed)
        return metrics

    def _measure(self, model: Model) -> Metrics:
        """Loads a model and returns its validation metrics, or none if the engine can't score."""
        if not self.engine.can_score:
            log.info("HugeCTR can't score saved files here, so the metrics are those of training")
            return {}
        return self.engine.load(model).measure(self.config.valid, *self._batches(), self.config.valid_groups)

    def _batches(self) -> tuple[int, int | None]:
        """The size of the final evaluation's batches, and any limit on their number."""
        # The scorer counts batches on each GPU, and the settings count them over all GPUs.
        gpus = self.engine.gpu_count
        return self.config.eval_rows // gpus, self.settings.eval_batches * gpus or None
