"""Shows a run's progress: a bar on a terminal, plain lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterator

from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from trainer.pace import Pace


class ProgressLines(Callback):
    """A line with the mean loss every `interval` steps, and one for each evaluation."""

    def __init__(self, pace: Pace, batch_size: int, interval: int) -> None:
        self.interval = interval
        self._pace, self._batch_size = pace, batch_size
        self._loss_sum, self._loss_count = 0.0, 0

    def _place(self, progress: Progress) -> str:
        return f"step {progress.step:>6}  epoch {progress.step / self._pace.steps_per_epoch:5.2f}"

    def after_steps(self, progress: Progress) -> None:
        self._loss_sum += sum(progress.losses)
        self._loss_count += len(progress.losses)
        if self.interval and progress.step % self.interval == 0:
            speed = progress.step * self._batch_size / progress.training_seconds
            log.info(
                f"{self._place(progress)}  loss {self._loss_sum / self._loss_count:.4f}  {speed:,.0f} rows/s"
            )
            self._loss_sum, self._loss_count = 0.0, 0

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        loss = f"  log loss {metrics['logloss']:.4f}" if "logloss" in metrics else ""
        log.info(f"{self._place(progress)}  validation AUC {metrics['auc']:.4f}{loss}")


@contextlib.contextmanager
def progress_bar(pace: Pace) -> Iterator[Callback]:
    """A bar over the whole run or, where its length is open, over the current epoch."""
    if not sys.stderr.isatty():
        yield Callback()
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        *([bars.TimeRemainingColumn()] if pace.max_steps else []),
    )
    console = Console(stderr=True, markup=False, highlight=False)
    with bars.Progress(*columns, console=console, transient=True, refresh_per_second=4) as display:
        length = pace.max_steps or pace.steps_per_epoch
        task = display.add_task("starting", total=length)

        class Bar(Callback):
            def after_steps(self, progress: Progress) -> None:
                epoch = progress.step / pace.steps_per_epoch
                text = f"step {progress.step}  epoch {epoch:.2f}  loss {progress.losses[-1]:.4f}"
                done = progress.step if pace.max_steps else progress.step % length
                display.update(task, completed=done, description=text)

        yield Bar()
