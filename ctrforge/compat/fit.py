"""Implements `Model.fit` on ctrforge's training loop."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ctrforge.compat.errors import ScriptError
from ctrforge.compat.limits import LIMITS, hugectr_log, warn_once
from ctrforge.compat.step_runner import StepRunner
from ctrforge.engines.interface import Steppable
from ctrforge.loop import Callback, Loop, Progress
from ctrforge.metrics.stream import Metrics


class TrainingCallback:
    """The base class of the callbacks that a script gives to `CreateSolver(training_callbacks=...)`."""

    def on_training_start(self) -> None:
        pass

    def on_training_end(self, current_iter: int) -> None:
        pass

    def on_eval_start(self, current_iter: int) -> bool:
        return False

    def on_eval_end(self, current_iter: int, eval_results: dict[str, float]) -> bool:
        """Called after each evaluation. Returning True stops training."""
        return False


class Fit(Steppable, Callback):
    """One call of `Model.fit`, which logs, evaluates and saves at the same iterations as HugeCTR.

    HugeCTR counts its iterations from 0, so iteration i is the loop's step i + 1.
    """

    steps_per_call = 1

    def __init__(
        self, runner: StepRunner, display: int, snapshot: int, save_snapshot: Callable[[int], None]
    ) -> None:
        self._runner = runner
        self._solver = runner.solver
        self._display = display
        self._snapshot = snapshot
        self._save_snapshot = save_snapshot
        self._callbacks: Sequence[Any] = (
            self._solver.training_callbacks if self._solver.repeat_dataset else ()
        )
        self._progress = Progress()
        self._displayed_at = self._started = time.perf_counter()
        self._hit_target = False

    def run(self, num_epochs: int, max_iter: int, eval_interval: int) -> None:
        """Trains to the end, or until a callback or the target AUC stops it."""
        solver = self._solver
        if (max_iter if solver.repeat_dataset else num_epochs) <= 0:
            needed = "max_iter" if solver.repeat_dataset else "num_epochs"
            raise ScriptError(f"with repeat_dataset={solver.repeat_dataset}, fit needs {needed} above 0.")
        if not solver.repeat_dataset:
            max_iter = num_epochs * self._start_epochs()
        elif num_epochs > 0:
            warn_once("with repeat_dataset=True, fit ignores num_epochs and runs for max_iter.")

        for callback in self._callbacks:
            callback.on_training_start()
        interval = LIMITS.steps_between_evaluations(eval_interval)
        Loop(self, LIMITS.steps(max_iter), interval, [self], self._progress, evaluate_last=False).run()
        if self._hit_target:
            return
        for callback in self._callbacks:
            callback.on_training_end(self._progress.step - 1)
        steps = self._progress.step
        seconds = time.perf_counter() - self._started
        if solver.repeat_dataset:
            hugectr_log(f"Finish {steps} iterations with batchsize: {solver.batchsize} in {seconds:.2f}s.")
        else:
            ending = f"with batchsize {solver.batchsize} in {seconds:.2f}s."
            hugectr_log(f"Finish {num_epochs} epochs {steps} global iterations {ending}")

    def _start_epochs(self) -> int:
        """Rewinds the training data, and returns the number of iterations in an epoch.

        As in HugeCTR, an epoch's last iteration finds no batch.
        """
        solver = self._solver
        reader = self._runner.train_reader
        if solver.training_callbacks:
            warn_once("with repeat_dataset=False, HugeCTR never calls training_callbacks.")
        reader.rewind()
        batches = reader.rows / solver.batchsize
        if batches < 1 and solver.drop_incomplete_batch:
            warn_once(f"the {reader.rows:,} training rows don't fill one batch, so nothing is trained.")
        return 1 + (math.floor(batches) if solver.drop_incomplete_batch else math.ceil(batches))

    def train(self, steps: int) -> list[float]:
        """Runs one iteration, and rewinds the training data at the end of an epoch."""
        self._runner.learning_rate = self._runner.scheduler.get_next()
        if not self._runner.train_step():
            self._runner.train_reader.rewind()
        # The loop must not see a NaN, because HugeCTR checks the loss only when it displays it.
        return [0.0]

    def after_steps(self, progress: Progress) -> None:
        """Logs the loss and saves a snapshot when they are due."""
        if self._display > 0 and progress.step % self._display == 0:
            loss = self._runner.loss
            now = time.perf_counter()
            if math.isnan(loss):
                raise ScriptError(f"Loss cannot converge: it is NaN at iteration {progress.step}. Lower lr.")
            timing = f"Time({self._display} iters): {now - self._displayed_at:.6g}s"
            hugectr_log(
                f"Iter: {progress.step} {timing} Loss: {loss:.6g} lr:{self._runner.learning_rate:.6g}"
            )
            self._displayed_at = now
        if self._snapshot > 0 and progress.step > 1 and (progress.step - 1) % self._snapshot == 0:
            self._save_snapshot(progress.step - 1)

    def validate(self) -> Metrics:
        """Evaluates up to `max_eval_batches` batches, and returns the metrics."""
        for callback in self._callbacks:
            callback.on_eval_start(self._progress.step - 1)
        self._evaluated_from = time.perf_counter()
        for _ in range(LIMITS.eval_batches(self._solver.max_eval_batches)):
            if not self._runner.eval_step():
                self._runner.eval_reader.rewind()
                break
        return dict(self._runner.take_metrics())

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        """Logs the metrics, and stops training if a callback asks or the target AUC is passed."""
        for name, value in metrics.items():
            hugectr_log(f"Evaluation, {name}: {value:.6g}")
        seconds = time.perf_counter() - self._evaluated_from
        hugectr_log(f"Eval Time for {self._solver.max_eval_batches} iters: {seconds:.6g}s")
        target = {kind.name: value for kind, value in self._solver.metrics_spec.items()}.get("AUC", math.inf)
        stop_requests = [
            callback.on_eval_end(progress.step - 1, dict(metrics)) for callback in self._callbacks
        ]
        if any(stop_requests):
            progress.stop_reason = "a callback asked"
        elif metrics.get("AUC", 0) > target:
            hugectr_log(f"Hit target accuracy AUC {target:.5f} at {progress.step - 1} iterations.")
            progress.stop_reason = "reached the target"
            self._hit_target = True
