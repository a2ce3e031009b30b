"""A checked run, from wherever an earlier start of it left off to its saved and evaluated model."""

import contextlib
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ctrforge.engines.interface import Engine, Learner, Resume, Training
from ctrforge.errors import CtrforgeError, ModelError
from ctrforge.log import log
from ctrforge.loop import Callback, Loop
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import metric_names
from ctrforge.store import mirror
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.exclusive import exclusive
from ctrforge.store.folder import StoredFolder
from ctrforge.store.model import EVENTS_FILE, METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER, SavedModel
from ctrforge.store.paths import read_json, write_json
from ctrforge.store.staging import Staging, replacing
from ctrforge.store.weights import ModelFiles
from trainer.checkpoints import Checkpoints, RunState, drop_spent, resume
from trainer.event_log import EVENTS_VERSION, EventLog, hardware
from trainer.events import Events, Reports
from trainer.inputs import find_workflow
from trainer.pace import Pace
from trainer.profiling import PROFILE_FOLDER, USUAL_STEPS, Profiling
from trainer.reporting import ProgressLines, progress_bar
from trainer.selection import Judge
from trainer.settings import CHECKPOINTS_IN_MODEL, TrainSettings
from trainer.start import Start
from trainer.throughput import Throughput
from trainer.trackers import trackers
from trainer.trackers.tuning import Hypertune

_OVERFLOWS_TO_FIND_A_SCALE = 16


@dataclass(frozen=True)
class Run:
    settings: TrainSettings
    engine: Engine
    start: Start
    files: ModelFiles
    training: Training
    pace: Pace
    # The model's manifest, without its files.
    description: dict[str, Any]
    state: RunState

    def complete(self) -> Metrics:
        settings, state = self.settings, self.state
        model_dir, folder = settings.model_folder, CheckpointFolder(settings.checkpoint_folder)
        events = Events([Hypertune(self.pace.goal)], self.pace.steps_per_epoch, lambda: state.seconds)
        metrics = None if settings.restart else self._earlier_result(model_dir)
        with contextlib.ExitStack() as stack:
            if metrics:
                log.info(f"{model_dir} already holds this run's model; --restart trains it again")
                state.progress.step = int(metrics["steps"])
                events.emit("result", state.progress.step, **metrics)
                with contextlib.suppress(OSError, CtrforgeError):  # a kill may have left it
                    mirror.remove(folder.root / EVENTS_FILE)
            else:
                stack.enter_context(exclusive(folder.root, "--model_dir and --checkpoint_dir"))
                stack.push(lambda kind, error, frames: events.close(succeeded=kind is None))
                metrics = self._train(model_dir, folder, events, stack)
            drop_spent(folder, state)
        with contextlib.suppress(OSError):  # it stays if it holds snapshots
            (model_dir / CHECKPOINTS_IN_MODEL).rmdir()
        return metrics

    @property
    def _signature(self) -> dict[str, Any]:
        return {"identity": self.state.identity, "ending": self.state.ending}

    def _earlier_result(self, model_dir: Path) -> Metrics | None:
        with contextlib.suppress(ModelError):  # a damaged model is trained again
            saved = StoredFolder.open(model_dir, MODEL_FORMAT)
            stored, identity = saved.manifest.get("run", {}), self.state.identity
            if self.settings.continues_in_place:  # finishing has replaced the weights that it began with
                identity = {**identity, "init_from": stored.get("identity", {}).get("init_from")}
            if stored == {**self._signature, "identity": identity}:
                metrics = read_json(saved.verified_files()[METRICS_FILE], ModelError)
                self.state.identity = identity
                return metrics
        return None

    def _train(
        self, model_dir: Path, folder: CheckpointFolder, events: Events, stack: contextlib.ExitStack
    ) -> Metrics:
        settings, state, training = self.settings, self.state, self.training
        staging = stack.enter_context(replacing(model_dir, MODEL_FORMAT, settings.checkpoint_location))
        if workflow := find_workflow(training.train):
            workflow.copy_to(staging.path / WORKFLOW_FOLDER)
        if checkpoint := not settings.restart and resume(folder, state, staging.path):
            point = Resume(checkpoint.step, checkpoint.path, self.files)
            training = replace(training, initial=None, resume=point)
        step, pace = state.progress.step, self.pace
        events.sinks += trackers(settings, step)
        checkpoints = Checkpoints(folder, settings, state, staging.path, self.description)
        learner = self.engine.start(self.start.graph, self.start.schema, training)
        stack.enter_context(checkpoints.catching_sigterm())
        with contextlib.closing(learner), progress_bar(pace) as bar:
            # Only now, when nothing more can keep the run from starting.
            for old in reversed(folder.all()):
                if settings.restart or not old.is_committed:
                    old.remove()
            event_log = EventLog(folder.root / EVENTS_FILE, step)
            shown = list(dict.fromkeys([*metric_names(self.start.schema)[:2], pace.goal.metric]))
            events.sinks += [event_log, ProgressLines(shown, settings.display_interval, step)]
            events.emit("start", step, **self._introduction())
            save = partial(learner.save, staging.path, self.files)
            judge = Judge(state.selection, pace, settings.keep, save, lambda: state.seconds)
            callbacks = [checkpoints, *self._watchers(learner, events, staging.path, judge), bar]
            loop = Loop(
                learner, pace.max_steps, pace.eval_interval, callbacks, state.progress, True, pace.eval_start
            )
            checkpoints.run(loop, learner)
            statistics = learner.statistics()
        if settings.profile and not (staging.path / PROFILE_FOLDER).exists():
            log.warning("the run ended before a step was traced. Lower --throughput_warmup.")
        if statistics.get("overflowed_steps", 0) > max(state.progress.step // 10, _OVERFLOWS_TO_FIND_A_SCALE):
            log.warning(
                f"{statistics['overflowed_steps']} steps overflowed. Lower --loss_scale, or use bf16."
            )

        metrics = {**self._measure(staging), **statistics}
        write_json(staging.path / METRICS_FILE, metrics)
        events.emit("result", state.progress.step, **metrics)
        event_log.copy_to(staging.path / EVENTS_FILE)
        staging.commit({**self.description, "run": self._signature})
        log.info(
            f"{state.progress.stop_reason}; saved the model of step {state.selection.step} in {model_dir}"
        )
        return metrics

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

    def _watchers(self, learner: Learner, events: Events, staged: Path, judge: Judge) -> list[Callback]:
        settings, pace, speeds, step = self.settings, self.pace, self.state.speeds, self.state.progress.step
        warm, profiling = step + pace.throughput_warmup, list[Callback]()
        if settings.profile:
            last = min(warm + (settings.profile_steps or USUAL_STEPS), pace.max_steps or sys.maxsize)
            if warm < last:
                profiling.append(Profiling(learner, events, staged, step, warm, last))
                warm = last  # tracing slows the steps down
        return [
            Throughput(speeds["train"], speeds["eval"], self.training.batch_size, step, warm),
            Reports(events, learner, self.training, pace, settings.display_interval, step),
            judge,
            # After the judge, so that it knows which evaluation is the last.
            *profiling,
        ]

    def _measure(self, staging: Staging) -> Metrics:
        settings, state, selection = self.settings, self.state, self.state.selection
        measured = state.selection.metrics
        if self.engine.can_score:
            saved = self.engine.load(SavedModel(staging.preview(self.description)))
            valid = self.training.valid
            measured = saved.measure(
                valid, self.training.eval_rows // self.engine.gpu_count, settings.eval_batches or None
            )
        else:
            log.info("HugeCTR can't score saved files here, so the metrics are those of training")
        return {
            **measured,
            "saved_step": state.selection.step,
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
