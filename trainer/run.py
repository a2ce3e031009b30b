"""Carries out a planned training run: resumes or starts it, trains, and saves and scores the model."""

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ctrforge.engines.interface import Engine, Learner, Resume, TrainConfig
from ctrforge.errors import CtrforgeError, DivergedError, ModelError
from ctrforge.io import mirror
from ctrforge.io.folder import StoredFolder
from ctrforge.io.locking import exclusive
from ctrforge.io.paths import is_on_mount, read_json
from ctrforge.io.scratch import local_scratch
from ctrforge.io.staging import recover, replacing
from ctrforge.log import log
from ctrforge.loop import Callback, Loop
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import metric_names
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.model import EVENTS_FILE, METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER
from ctrforge.store.weights import ModelFiles
from trainer.callbacks.checkpoints import Checkpoints
from trainer.callbacks.early_stopping import EarlyStopping
from trainer.callbacks.preflight import Preflight
from trainer.callbacks.profiling import DEFAULT_PROFILE_STEPS, TRACE_FILE, Profiling
from trainer.callbacks.progress import ProgressLines, progress_bar
from trainer.callbacks.reporting import EventReporter
from trainer.callbacks.throughput import Throughput
from trainer.finishing import AWAITS_SCORING, Finishing
from trainer.planning.initial_model import InitialModel
from trainer.planning.run_schedule import RunSchedule
from trainer.resuming import remove_unneeded_checkpoints, resume
from trainer.saving.checkpoint_writer import CheckpointWriter
from trainer.saving.kept_model import KeptModel
from trainer.saving.model_writer import ModelWriter
from trainer.settings import CHECKPOINTS_IN_MODEL, TrainSettings
from trainer.state import RunState
from trainer.trackers import trackers
from trainer.trackers.event_log import EVENTS_VERSION, EventLog, hardware
from trainer.trackers.events import EventStream
from trainer.trackers.tuning import Hypertune

# Dynamic loss scaling may overflow this often while it searches for its first scale.
_OVERFLOWS_TO_FIND_A_SCALE = 16


@dataclass(frozen=True)
class Run:
    """A training run whose settings and data have been checked. `complete` carries it out."""

    settings: TrainSettings
    engine: Engine
    initial: InitialModel
    # The workflow that made the training data, if it lies beside them.
    workflow: StoredFolder | None
    files: ModelFiles
    config: TrainConfig
    run_schedule: RunSchedule
    # The model's manifest, without its files.
    description: dict[str, Any]
    state: RunState
    # Callbacks that follow the trainer's own.
    further_callbacks: Sequence[Callback] = ()

    def complete(self) -> Metrics:
        """Does whatever is left of the run, and returns the saved model's metrics.

        If an earlier start of the same run has saved the model, nothing is trained again.
        """
        settings = self.settings
        state = self.state
        model_dir = settings.model_folder
        folder = CheckpointFolder(settings.checkpoint_folder)
        tuner = Hypertune(self.run_schedule.monitor)
        events = EventStream([tuner], self.run_schedule.steps_per_epoch, lambda: state.seconds)
        finishing = Finishing(settings, self.engine, self.config, state, events, self.description)
        earlier, metrics = (None, {}) if settings.restart else self._earlier_result(model_dir)
        with contextlib.ExitStack() as stack:
            if earlier is None:
                writer = self._claim_folders(folder, stack)
                stack.push(lambda kind, error, frames: events.close(succeeded=kind is None))
                metrics = self._train(writer, folder, finishing, stack)
            else:
                log.info(f"{model_dir} already holds this run's model; --restart trains it again")
                recover(model_dir, MODEL_FORMAT)
                state.progress.step = int(metrics["steps"])
                if earlier.manifest.get(AWAITS_SCORING):
                    metrics = finishing.score_again(earlier, self._claim_folders(folder, stack), metrics)
                with contextlib.suppress(OSError, CtrforgeError):  # a killed process may have left its log
                    mirror.remove(folder.root / EVENTS_FILE)
            with finishing.attempt("the report to the tuning service"):
                tuner.report_result(metrics)
            if not finishing.failures:
                with finishing.attempt("removing the checkpoints"):
                    remove_unneeded_checkpoints(folder, state)
            finishing.raise_failures(metrics["saved_step"])
        with contextlib.suppress(OSError):  # the folder stays if it holds snapshots
            (model_dir / CHECKPOINTS_IN_MODEL).rmdir()
        return metrics

    def _earlier_result(self, model_dir: Path) -> tuple[StoredFolder | None, Metrics]:
        """The model and metrics that an earlier start of this run saved, or `(None, {})`."""
        with contextlib.suppress(ModelError):  # a damaged model is trained again
            saved = StoredFolder.open(model_dir, MODEL_FORMAT)
            stored = saved.manifest.get("run", {})
            identity = self.state.identity
            if self.settings.continues_in_place:  # finishing has replaced the weights that it began with
                identity = {**identity, "init_from": stored.get("identity", {}).get("init_from")}
            if stored == {**self.state.signature, "identity": identity}:
                metrics = read_json(saved.verified_files()[METRICS_FILE], ModelError)
                self.state.identity = identity
                return saved, metrics
        return None, {}

    def _claim_folders(self, checkpoints: CheckpointFolder, stack: contextlib.ExitStack) -> ModelWriter:
        """Locks the run's folders, checks that they can be written, and returns the model's writer."""
        model_dir = self.settings.model_folder
        owner = self.settings.checkpoint_location
        stack.enter_context(exclusive(checkpoints.root, "--model_dir and --checkpoint_dir"))
        # A staging folder that is never committed. After a kill, the next start clears it.
        work = stack.enter_context(replacing(model_dir, MODEL_FORMAT, owner)).path
        if is_on_mount(work):
            work = stack.enter_context(local_scratch())
        return ModelWriter(model_dir, owner, work)

    def _train(
        self, writer: ModelWriter, folder: CheckpointFolder, finishing: Finishing, stack: contextlib.ExitStack
    ) -> Metrics:
        """Trains from the newest checkpoint or the first step, then saves and scores the model."""
        settings = self.settings
        state = self.state
        config = self.config
        events = finishing.events
        kept = KeptModel(
            writer.work,
            self.files,
            self.initial.schema,
            config.train.provenance,
            lambda: stack.enter_context(local_scratch()),
            config.train.negative_rate,
        )
        if self.workflow:
            self.workflow.copy_to(kept.folder / WORKFLOW_FOLDER)
        checkpoint = None if settings.restart else resume(folder, state, kept)
        if checkpoint:
            resume_point = Resume(checkpoint.step, checkpoint.path, self.files)
            config = replace(config, initial=None, resume=resume_point)
        step = state.progress.step
        events.sinks += trackers(settings, step)
        checkpoint_writer = stack.enter_context(CheckpointWriter(folder, kept, self.description, step))
        checkpoints = Checkpoints(checkpoint_writer, settings, state)
        learner = self.engine.start(self.initial.graph, self.initial.schema, config)
        stack.enter_context(checkpoints.catching_sigterm())
        try:
            # Old checkpoints are removed only now, when nothing more can keep the run from starting.
            for old in reversed(folder.all()):
                if settings.restart or not old.is_committed:
                    old.remove()
            event_log = EventLog(folder.root / EVENTS_FILE, step)
            shown_metrics = list(
                dict.fromkeys([*metric_names(self.initial.schema)[:2], self.run_schedule.monitor.metric])
            )
            events.sinks += [event_log, ProgressLines(shown_metrics, settings.display_interval, step)]
            events.emit("start", step, **self._start_event())
            self._run_loop(learner, checkpoints, kept, finishing)
            checkpoint_writer.wait()
            finishing.choose_weights(kept, writer, folder)
            metrics = self._result()
            with finishing.attempt("reading the engine's statistics"):
                metrics |= _statistics(learner, state.progress.step)
            finishing.save(kept, writer, metrics, event_log.content)
        finally:
            with finishing.attempt("freeing the engine's memory"):
                learner.close()
        return finishing.score(kept.open, writer, metrics, event_log.content)

    def _run_loop(
        self, learner: Learner, checkpoints: Checkpoints, kept: KeptModel, finishing: Finishing
    ) -> None:
        """Runs the training loop with all its callbacks, until a stopping condition holds."""
        run_schedule = self.run_schedule
        progress = self.state.progress
        selection = self.state.selection
        with progress_bar(run_schedule) as bar:
            callbacks = [checkpoints, *self._callbacks(learner, finishing.events, kept), bar]
            loop = Loop(
                learner,
                run_schedule.max_steps,
                run_schedule.eval_interval,
                callbacks,
                progress,
                eval_start=run_schedule.eval_start,
                evaluate_first=self._evaluates_start(learner),
            )
            try:
                checkpoints.run(loop, learner)
            except Exception as error:
                if isinstance(error, DivergedError) or progress.stop_reason is None:
                    raise
                # Every step has been taken, so there is a model to save.
                with finishing.attempt("the last validation"):
                    raise
                if not kept.has_weights and kept.save(learner, progress.step):
                    selection.step = progress.step
        if self.settings.profile and not (kept.folder / TRACE_FILE).exists():
            log.warning("the run ended before a step was traced. Lower --throughput_warmup.")

    def _evaluates_start(self, learner: Learner) -> bool:
        """Whether the run begins by evaluating the model of --init_from, which then competes for "best"."""
        if self.initial.weights is None or self.state.progress.step:
            return False
        if not learner.can_validate_start:
            log.warning(
                "this engine can't evaluate the model of --init_from here, so a worse model may be saved. "
                "Compare the two with `ctrforge evaluate --baseline`."
            )
        return learner.can_validate_start

    def _start_event(self) -> dict[str, Any]:
        """The content of the `start` event: the run's name, settings and hardware."""
        config = self.config
        derived = {"batch_size": config.pass_rows, "lr": config.schedule.lr, "metric": config.metric}
        return {
            "format_version": EVENTS_VERSION,
            "run_name": self.settings.run_name or f"{self.files.name}-{time.strftime('%Y%m%d-%H%M%S')}",
            "run_id": self.state.run_id,
            "settings": {**self.description["settings"], **derived},
            "hardware": hardware(self.engine),
            "max_steps": self.run_schedule.max_steps,
        }

    def _callbacks(self, learner: Learner, events: EventStream, kept: KeptModel) -> list[Callback]:
        """Builds the callbacks for throughput, events, early stopping, profiling and the preflight check."""
        settings = self.settings
        run_schedule = self.run_schedule
        state = self.state
        step = state.progress.step
        warmup_end = step + run_schedule.throughput_warmup
        preflight_step = 1
        optional: list[Callback] = []
        if settings.profile:
            trace_end = min(
                warmup_end + (settings.profile_steps or DEFAULT_PROFILE_STEPS),
                run_schedule.max_steps or sys.maxsize,
            )
            if warmup_end < trace_end:
                optional.append(Profiling(learner, events, kept.folder, step, warmup_end, trace_end))
                preflight_step = 1 if warmup_end else trace_end  # keeps the check out of the trace
                warmup_end = trace_end  # tracing slows the steps down
        if settings.preflight and preflight_step != run_schedule.max_steps:
            optional.append(Preflight(self.engine, learner, kept, self.config, preflight_step))
        return [
            Throughput(state.speeds["train"], state.speeds["eval"], self.config.batch_size, step, warmup_end),
            EventReporter(events, learner, self.config, run_schedule, settings.display_interval, step),
            EarlyStopping(
                state.selection,
                run_schedule,
                settings.keep,
                partial(kept.save, learner),
                lambda: state.seconds,
            ),
            # These follow early stopping, so that profiling knows which evaluation is the last.
            *optional,
            *self.further_callbacks,
        ]

    def _result(self) -> Metrics:
        """The content of metrics.json, with the kept model's metrics as they were measured in training."""
        state = self.state
        selection = state.selection
        result = {
            **selection.metrics,
            "saved_step": selection.step,
            "steps": state.progress.step,
            "epochs": state.progress.step / self.run_schedule.steps_per_epoch,
            "seconds": state.seconds,
            "best_step": selection.best_step,
            "best_epoch": selection.best_step / self.run_schedule.steps_per_epoch,
            "time_to_best": selection.seconds_to_best,
        }
        if self.settings.target is not None:
            result["time_to_target"] = selection.seconds_to_target
        for name, meter in state.speeds.items():
            result |= meter.result(name)
        return result


def _statistics(learner: Learner, steps: int) -> Metrics:
    """Returns the learner's statistics, and warns if many steps overflowed in fp16."""
    statistics = learner.statistics()
    if statistics.get("overflowed_steps", 0) > max(steps // 10, _OVERFLOWS_TO_FIND_A_SCALE):
        log.warning(f"{statistics['overflowed_steps']} steps overflowed. Lower --loss_scale, or use bf16.")
    return statistics
