"""A checked run, from wherever an earlier start of it left off to its saved and evaluated model."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ctrforge.engines.interface import Engine, Resume, Training
from ctrforge.errors import ModelError
from ctrforge.log import log
from ctrforge.loop import Callback, Loop
from ctrforge.metrics.stream import Metrics
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.exclusive import exclusive
from ctrforge.store.folder import StoredFolder
from ctrforge.store.model import METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER, SavedModel
from ctrforge.store.paths import read_json, write_json
from ctrforge.store.staging import Staging, replacing
from ctrforge.store.weights import ModelFiles
from trainer.checkpoints import Checkpoints, RunState, drop_spent, resume
from trainer.inputs import find_workflow
from trainer.pace import Pace
from trainer.reporting import ProgressLines, progress_bar
from trainer.selection import EarlyStopping, KeptModel
from trainer.settings import CHECKPOINTS_IN_MODEL, TrainSettings
from trainer.start import Start
from trainer.trackers import Hypertune, tensorboard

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
        settings, hypertune = self.settings, Hypertune()
        model_dir, folder = settings.model_folder, CheckpointFolder(settings.checkpoint_folder)
        metrics = None if settings.restart else self._earlier_result(model_dir)
        with contextlib.ExitStack() as stack:
            if metrics:
                log.info(f"{model_dir} already holds this run's model; --restart trains it again")
                self.state.progress.step = int(metrics["steps"])
            else:
                stack.enter_context(exclusive(folder.root, "--model_dir and --checkpoint_dir"))
                metrics = self._train(model_dir, folder, hypertune, stack)
            hypertune.report_saved_model(metrics)
            drop_spent(folder, self.state)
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
        self, model_dir: Path, folder: CheckpointFolder, hypertune: Hypertune, stack: contextlib.ExitStack
    ) -> Metrics:
        settings, state, training = self.settings, self.state, self.training
        staging = stack.enter_context(replacing(model_dir, MODEL_FORMAT, settings.checkpoint_location))
        if workflow := find_workflow(training.train):
            workflow.copy_to(staging.path / WORKFLOW_FOLDER)
        if checkpoint := not settings.restart and resume(folder, state, staging.path):
            point = Resume(checkpoint.step, checkpoint.path, self.files)
            training = replace(training, initial=None, resume=point)
        trackers = [hypertune, tensorboard(settings, training.schedule, state.progress.step)]
        checkpoints = Checkpoints(folder, settings, state, staging.path, self.description)

        learner = self.engine.start(self.start.graph, self.start.schema, training)
        stack.enter_context(checkpoints.catching_sigterm())
        with contextlib.closing(learner), progress_bar(self.pace) as bar:
            # Only now, when nothing more can keep the run from starting.
            for old in reversed(folder.all()):
                if settings.restart or not old.is_committed:
                    old.remove()
            callbacks: list[Callback] = [
                checkpoints,
                ProgressLines(self.pace, training.batch_size, settings.display_interval),
                *trackers,
                EarlyStopping(state.selection, self.pace.patience),
                # After the stopping rule, so that it knows which evaluation is the last.
                KeptModel(state.selection, settings.keep, partial(learner.save, staging.path, self.files)),
                bar,
            ]
            loop = Loop(learner, self.pace.max_steps, self.pace.eval_interval, callbacks, state.progress)
            checkpoints.run(loop, learner)
            statistics = learner.statistics()
        if statistics.get("overflowed_steps", 0) > max(state.progress.step // 10, _OVERFLOWS_TO_FIND_A_SCALE):
            log.warning(
                f"{statistics['overflowed_steps']} steps overflowed. Lower --loss_scale, or use bf16."
            )

        metrics = {**self._measure(staging), **statistics}
        write_json(staging.path / METRICS_FILE, metrics)
        staging.commit({**self.description, "run": self._signature})
        log.info(
            f"{state.progress.stop_reason}; saved the model of step {state.selection.step} in {model_dir}"
        )
        return metrics

    def _measure(self, staging: Staging) -> Metrics:
        settings, state = self.settings, self.state
        measured = state.selection.metrics
        if self.engine.can_score:
            saved = self.engine.load(SavedModel(staging.preview(self.description)))
            valid = self.training.valid
            measured = saved.measure(
                valid, self.training.batch_size // self.engine.gpu_count, settings.eval_batches or None
            )
        else:
            log.info("HugeCTR can't score saved files here, so the metrics are those of training")
        return {
            **measured,
            "saved_step": state.selection.step,
            "steps": state.progress.step,
            "epochs": state.progress.step / self.pace.steps_per_epoch,
            "seconds": state.seconds,
        }
