"""`Model.fit`, on the one training loop."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ctrforge.compat.errors import ScriptError
from ctrforge.compat.limits import LIMITS, report, warn_once
from ctrforge.engines.interface import Steppable
from ctrforge.loop import Callback, Loop, Progress
from ctrforge.metrics.stream import Metrics

if TYPE_CHECKING:
    from ctrforge.compat.model import Model


class TrainingCallback:
    def on_training_start(self) -> None:
        pass

    def on_training_end(self, current_iter: int) -> None:
        pass

    def on_eval_start(self, current_iter: int) -> bool:
        return False

    def on_eval_end(self, current_iter: int, eval_results: dict[str, float]) -> bool:
        return False


class Fit(Steppable, Callback):
    """One call of `fit`. HugeCTR counts its iterations from 0, so iteration i is the loop's step i + 1."""

    steps_per_call = 1

    def __init__(self, model: "Model", display: int, snapshot: int, snapshot_prefix: str) -> None:
        self._model, self._solver = model, model._solver
        self._display, self._snapshot, self._snapshot_prefix = display, snapshot, snapshot_prefix
        self._callbacks: Sequence[Any] = (
            self._solver.training_callbacks if self._solver.repeat_dataset else ()
        )
        self._progress = Progress()
        self._displayed_at = self._started = time.perf_counter()
        self._hit_target = False

    def run(self, num_epochs: int, max_iter: int, eval_interval: int) -> None:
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
        loop = Loop(
            self, LIMITS.steps(max_iter), max(eval_interval, 0), [self], self._progress, evaluate_last=False
        )
        loop.run()
        if self._hit_target:
            return
        for callback in self._callbacks:
            callback.on_training_end(self._progress.step - 1)
        steps, seconds = self._progress.step, time.perf_counter() - self._started
        if solver.repeat_dataset:
            report(f"Finish {steps} iterations with batchsize: {solver.batchsize} in {seconds:.2f}s.")
        else:
            ending = f"with batchsize {solver.batchsize} in {seconds:.2f}s."
            report(f"Finish {num_epochs} epochs {steps} global iterations {ending}")

    def _start_epochs(self) -> int:
        """An epoch's iterations, of which the last is empty."""
        solver, source = self._solver, self._model._train_source
        if solver.training_callbacks:
            warn_once("with repeat_dataset=False, HugeCTR never calls training_callbacks.")
        source.rewind()
        batches = source.rows / solver.batchsize
        if batches < 1 and solver.drop_incomplete_batch:
            warn_once(f"the {source.rows:,} training rows don't fill one batch, so nothing is trained.")
        return 1 + (math.floor(batches) if solver.drop_incomplete_batch else math.ceil(batches))

    def train(self, steps: int) -> list[float]:
        self._model.set_learning_rate(self._model.get_learning_rate_scheduler().get_next())
        if not self._model._step():
            self._model._train_source.rewind()
        return [0.0]  # `after_steps` looks at the loss, at the iterations at which HugeCTR does

    def after_steps(self, progress: Progress) -> None:
        if self._display > 0 and progress.step % self._display == 0:
            loss, now = self._model.get_current_loss(), time.perf_counter()
            if math.isnan(loss):
                raise ScriptError(f"Loss cannot converge: it is NaN at iteration {progress.step}. Lower lr.")
            timing = f"Time({self._display} iters): {now - self._displayed_at:.6g}s"
            report(f"Iter: {progress.step} {timing} Loss: {loss:.6g} lr:{self._model._rate:.6g}")
            self._displayed_at = now
        if self._snapshot > 0 and progress.step > 1 and (progress.step - 1) % self._snapshot == 0:
            self._model.save_params_to_files(self._snapshot_prefix, progress.step - 1)

    def validate(self) -> Metrics:
        for callback in self._callbacks:
            callback.on_eval_start(self._progress.step - 1)
        self._evaluated_from = time.perf_counter()
        for _ in range(LIMITS.eval_batches(self._solver.max_eval_batches)):
            if not self._model.eval():
                self._model._eval_source.rewind()
                break
        return dict(self._model.get_eval_metrics())

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        for name, value in metrics.items():
            report(f"Evaluation, {name}: {value:.6g}")
        seconds = time.perf_counter() - self._evaluated_from
        report(f"Eval Time for {self._solver.max_eval_batches} iters: {seconds:.6g}s")
        target = {kind.name: value for kind, value in self._solver.metrics_spec.items()}.get("AUC", math.inf)
        answers = [callback.on_eval_end(progress.step - 1, dict(metrics)) for callback in self._callbacks]
        if any(answers):
            progress.stop_reason = "a callback asked"
        elif metrics.get("AUC", 0) > target:
            report(f"Hit target accuracy AUC {target:.5f} at {progress.step - 1} iterations.")
            progress.stop_reason, self._hit_target = "reached the target", True
