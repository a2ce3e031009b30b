"""A checked run, from wherever an earlier start of it left off to its saved and evaluated model."""

import contextlib
import sys
import time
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
from ctrforge.io.staging import replacing
from ctrforge.log import log
from ctrforge.loop import Callback, Loop
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import metric_names
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.model import EVENTS_FILE, METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER
from ctrforge.store.weights import ModelFiles
from trainer.callbacks.checkpoints import Checkpoints, RunState, drop_spent, resume
from trainer.callbacks.early_stopping import EarlyStopping
from trainer.callbacks.preflight import Preflight
from trainer.callbacks.profiling import PROFILE_FOLDER, USUAL_STEPS, Profiling
from trainer.callbacks.progress import ProgressLines, progress_bar
from trainer.callbacks.throughput import Throughput
from trainer.finishing import AWAITS_SCORING, Finishing
from trainer.planning.initial_model import InitialModel
from trainer.planning.inputs import find_workflow
from trainer.planning.run_schedule import RunSchedule
from trainer.saving.checkpoint_writer import CheckpointWriter
from trainer.saving.kept_model import KeptModel
from trainer.saving.model_writer import ModelWriter
from trainer.settings import CHECKPOINTS_IN_MODEL, TrainSettings
from trainer.trackers import trackers
from trainer.trackers.event_log import EVENTS_VERSION, EventLog, hardware
from trainer.trackers.events import Events, Reports
from trainer.trackers.tuning import Hypertune

_OVERFLOWS_TO_FIND_A_SCALE = 16


@dataclass(frozen=True)
class Run:
    settings: TrainSettings
    engine: Engine
    start: InitialModel
    files: ModelFiles
    training: TrainConfig
    pace: RunSchedule
    # The model's manifest, without its files.
    description: dict[str, Any]
    state: RunState

    def complete(self) -> Metrics:
        settings, state = self.settings, self.state
        model_dir, folder = settings.model_folder, CheckpointFolder(settings.checkpoint_folder)
        tuner = Hypertune(self.pace.goal)
        events = Events([tuner], self.pace.steps_per_epoch, lambda: state.seconds)
        finishing = Finishing(settings, self.engine, self.training, state, events, self.description)
        earlier, metrics = (None, {}) if settings.restart else self._earlier_result(model_dir)
        with contextlib.ExitStack() as stack:
            if earlier is None:
                writer = self._claim_folders(folder, stack)
                stack.push(lambda kind, error, frames: events.close(succeeded=kind is None))
                metrics = self._train(writer, folder, finishing, stack)
            else:
                log.info(f"{model_dir} already holds this run's model; --restart trains it again")
                state.progress.step = int(metrics["steps"])
                if earlier.manifest.get(AWAITS_SCORING):
                    metrics = finishing.score_again(earlier, self._claim_folders(folder, stack), metrics)
                with contextlib.suppress(OSError, CtrforgeError):  # a kill may have left it
                    mirror.remove(folder.root / EVENTS_FILE)
            with finishing.attempt("the report to the tuning service"):
                tuner.report_result(metrics)
            if not finishing.failures:
                with finishing.attempt("removing the checkpoints"):
                    drop_spent(folder, state)
            finishing.raise_failures(metrics["saved_step"])
        with contextlib.suppress(OSError):  # it stays if it holds snapshots
            (model_dir / CHECKPOINTS_IN_MODEL).rmdir()
        return metrics

    def _earlier_result(self, model_dir: Path) -> tuple[StoredFolder | None, Metrics]:
        """The model and metrics that an earlier start of this run saved, if it did."""
        with contextlib.suppress(ModelError):  # a damaged model is trained again
            saved = StoredFolder.open(model_dir, MODEL_FORMAT)
            stored, identity = saved.manifest.get("run", {}), self.state.identity
            if self.settings.continues_in_place:  # finishing has replaced the weights that it began with
                identity = {**identity, "init_from": stored.get("identity", {}).get("init_from")}
            if stored == {**self.state.signature, "identity": identity}:
                metrics = read_json(saved.verified_files()[METRICS_FILE], ModelError)
                self.state.identity = identity
                return saved, metrics
        return None, {}

    def _claim_folders(self, checkpoints: CheckpointFolder, stack: contextlib.ExitStack) -> ModelWriter:
        """Proves that both folders can be written, and makes a local folder to work in."""
        model_dir, owner = self.settings.model_folder, self.settings.checkpoint_location
        stack.enter_context(exclusive(checkpoints.root, "--model_dir and --checkpoint_dir"))
        # A staging folder that is never committed. After a kill, the next start clears it.
        work = stack.enter_context(replacing(model_dir, MODEL_FORMAT, owner)).path
        if is_on_mount(work):
            work = stack.enter_context(local_scratch())
        return ModelWriter(model_dir, owner, work)

    def _train(
        self, writer: ModelWriter, folder: CheckpointFolder, finishing: Finishing, stack: contextlib.ExitStack
    ) -> Metrics:
        settings, state, training, events = self.settings, self.state, self.training, finishing.events
        kept = KeptModel(
            writer.work,
            self.files,
            self.start.schema,
            training.train.provenance,
            lambda: stack.enter_context(local_scratch()),
        )
        if workflow := find_workflow(training.train):
            workflow.copy_to(kept.folder / WORKFLOW_FOLDER)
        if checkpoint := not settings.restart and resume(folder, state, kept):
            point = Resume(checkpoint.step, checkpoint.path, self.files)
            training = replace(training, initial=None, resume=point)
        step = state.progress.step
        events.sinks += trackers(settings, step)
        checkpoint_writer = stack.enter_context(CheckpointWriter(folder, kept, self.description, step))
        checkpoints = Checkpoints(checkpoint_writer, settings, state)
        learner = self.engine.start(self.start.graph, self.start.schema, training)
        stack.enter_context(checkpoints.catching_sigterm())
        try:
            # Only now, when nothing more can keep the run from starting.
            for old in reversed(folder.all()):
                if settings.restart or not old.is_committed:
                    old.remove()
            event_log = EventLog(folder.root / EVENTS_FILE, step)
            shown = list(dict.fromkeys([*metric_names(self.start.schema)[:2], self.pace.goal.metric]))
            events.sinks += [event_log, ProgressLines(shown, settings.display_interval, step)]
            events.emit("start", step, **self._introduction())
            self._run_loop(learner, checkpoints, kept, finishing)
            checkpoint_writer.wait()
            finishing.settle_on_weights(kept, writer, folder)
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
        pace, progress, selection = self.pace, self.state.progress, self.state.selection
        with progress_bar(pace) as bar:
            callbacks = [checkpoints, *self._watchers(learner, finishing.events, kept), bar]
            loop = Loop(
                learner, pace.max_steps, pace.eval_interval, callbacks, progress, True, pace.eval_start
            )
            try:
                checkpoints.run(loop, learner)
            except Exception as error:
                if isinstance(error, DivergedError) or progress.stop_reason is None:
                    raise
                # Every step has been taken, so there is a model to save.
                with finishing.attempt("the last validation"):
                    raise
                if not selection.step and kept.save(learner, progress.step):
                    selection.step = progress.step
        if self.settings.profile and not (kept.folder / PROFILE_FOLDER).exists():
            log.warning("the run ended before a step was traced. Lower --throughput_warmup.")

    def _introduction(self) -> dict[str, Any]:
        training = self.training
        derived = {"batch_size": training.pass_rows, "lr": training.schedule.lr, "metric": training.metric}
        return {
            "format_version": EVENTS_VERSION,
            "run_name": self.settings.run_name or f"{self.files.name}-{time.strftime('%Y%m%d-%H%M%S')}",
            "run_id": self.state.run_id,
            "settings": {**self.description["settings"], **derived},
            "hardware": hardware(self.engine),
            "max_steps": self.pace.max_steps,
        }

    def _watchers(self, learner: Learner, events: Events, kept: KeptModel) -> list[Callback]:
        settings, pace, state, step = self.settings, self.pace, self.state, self.state.progress.step
        warm, preflight_step, optional = step + pace.throughput_warmup, 1, list[Callback]()
        if settings.profile:
            last = min(warm + (settings.profile_steps or USUAL_STEPS), pace.max_steps or sys.maxsize)
            if warm < last:
                optional.append(Profiling(learner, events, kept.folder, step, warm, last))
                preflight_step = 1 if warm else last  # or the trace would show it
                warm = last  # tracing slows the steps down
        if settings.preflight and preflight_step != pace.max_steps:
            optional.append(Preflight(self.engine, learner, kept, self.training, preflight_step))
        return [
            Throughput(state.speeds["train"], state.speeds["eval"], self.training.batch_size, step, warm),
            Reports(events, learner, self.training, pace, settings.display_interval, step),
            EarlyStopping(
                state.selection, pace, settings.keep, partial(kept.save, learner), lambda: state.seconds
            ),
            # After the judge, so that profiling knows which evaluation is the last.
            *optional,
        ]

    def _result(self) -> Metrics:
        """What metrics.json holds, with the kept model's metrics as training measured them."""
        settings, state, selection = self.settings, self.state, self.state.selection
        return {
            **selection.metrics,
            "saved_step": selection.step,
            "steps": state.progress.step,
            "epochs": state.progress.step / self.pace.steps_per_epoch,
            "seconds": state.seconds,
            "best_step": selection.best_step,
            "best_epoch": selection.best_step / self.pace.steps_per_epoch,
            "time_to_best": selection.seconds_to_best,
            **({} if settings.target is None else {"time_to_target": selection.seconds_to_target}),
            **{
                key: value
                for name, speed in state.speeds.items()
                for key, value in speed.result(name).items()
            },
        }


def _statistics(learner: Learner, steps: int) -> Metrics:
    statistics = learner.statistics()
    if statistics.get("overflowed_steps", 0) > max(steps // 10, _OVERFLOWS_TO_FIND_A_SCALE):
        log.warning(f"{statistics['overflowed_steps']} steps overflowed. Lower --loss_scale, or use bf16.")
    return statistics
