"""Shows a run's progress: a bar on a terminal, plain lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta

from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from ctrforge.metrics.monitor import display_name
from trainer.planning.run_schedule import RunSchedule
from trainer.trackers.events import Event, Sink


class ProgressLines(Sink):
    """Logs a line with the mean loss every `interval` steps, and a line for each evaluation."""

    name = "the terminal"

    def __init__(self, metrics: Sequence[str], interval: int, step: int) -> None:
        self._metrics = metrics
        self._interval = interval
        self._step = step
        # Both are summed since the last line.
        self._steps = 0
        self._loss_sum = 0.0

    def handle(self, event: Event) -> None:
        step = event["step"]
        prefix = f"step {step:>6}  epoch {event['epoch']:5.2f}"
        if event["event"] == "validation":
            shown = (f"{display_name(name)} {event[name]:.4f}" for name in self._metrics if name in event)
            log.info(f"{prefix}  validation {'  '.join(shown)}")
        if event["event"] != "train":
            return
        self._steps += step - self._step
        self._loss_sum += event["loss"] * (step - self._step)
        self._step = step
        if self._interval and step % self._interval == 0:
            speed = event["rows_per_second"]
            left = f"  {timedelta(seconds=round(event['eta_seconds']))} left" if event["eta_seconds"] else ""
            log.info(f"{prefix}  loss {self._loss_sum / self._steps:.4f}  {speed:,.0f} rows/s{left}")
            self._steps = 0
            self._loss_sum = 0.0


@contextlib.contextmanager
def progress_bar(run_schedule: RunSchedule) -> Iterator[Callback]:
    """Shows a progress bar on a terminal, and yields the callback that advances it.

    The bar covers the whole run or, if the run has no fixed length, the current epoch.
    """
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
        *([bars.TimeRemainingColumn()] if run_schedule.max_steps else []),
    )
    console = Console(stderr=True, markup=False, highlight=False)
    with bars.Progress(*columns, console=console, transient=True, refresh_per_second=4) as display:
        length = run_schedule.max_steps or run_schedule.steps_per_epoch
        task = display.add_task("starting", total=length)

        class Bar(Callback):
            """Moves the progress bar, and shows the step, epoch and loss beside it."""

            def after_steps(self, progress: Progress) -> None:
                epoch = progress.step / run_schedule.steps_per_epoch
                text = f"step {progress.step}  epoch {epoch:.2f}  loss {progress.losses[-1]:.4f}"
                done = progress.step if run_schedule.max_steps else progress.step % length
                display.update(task, completed=done, description=text)

        yield Bar()
