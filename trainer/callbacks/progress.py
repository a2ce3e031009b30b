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
    """A line with the mean loss every `interval` steps, and one for each evaluation."""

    name = "the terminal"

    def __init__(self, metrics: Sequence[str], interval: int, step: int) -> None:
        self._metrics, self._interval, self._step = metrics, interval, step
        self._steps, self._loss_sum = 0, 0.0

    def take(self, event: Event) -> None:
        step = event["step"]
        place = f"step {step:>6}  epoch {event['epoch']:5.2f}"
        if event["event"] == "validation":
            shown = (f"{display_name(name)} {event[name]:.4f}" for name in self._metrics if name in event)
            log.info(f"{place}  validation {'  '.join(shown)}")
        if event["event"] != "train":
            return
        self._steps += step - self._step
        self._loss_sum += event["loss"] * (step - self._step)
        self._step = step
        if self._interval and step % self._interval == 0:
            speed = event["rows_per_second"]
            left = f"  {timedelta(seconds=round(event['eta_seconds']))} left" if event["eta_seconds"] else ""
            log.info(f"{place}  loss {self._loss_sum / self._steps:.4f}  {speed:,.0f} rows/s{left}")
            self._steps, self._loss_sum = 0, 0.0


@contextlib.contextmanager
def progress_bar(pace: RunSchedule) -> Iterator[Callback]:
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
