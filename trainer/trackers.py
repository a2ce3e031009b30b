"""Tells a tuning service and TensorBoard how a run is going. Once it has begun, neither can end it."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrforge.environment import is_trial, job_id, vertex_folder
from ctrforge.errors import CtrforgeError, OutputError, missing_extra
from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from ctrforge.optimizer import Schedule
from ctrforge.store import mirror
from ctrforge.store.paths import local_path, writing
from trainer.settings import TrainSettings

METRIC_TAG = "AUC"
_POINTS_APART = 100


@contextlib.contextmanager
def _only_warning(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, CtrforgeError) as error:
        log.warning(f"{name} missed a report: {error}")


class Hypertune(Callback):
    """Does nothing outside Vertex AI."""

    def __init__(self) -> None:
        self._reporter = None
        if not (is_trial() or job_id() or vertex_folder("model_dir")):
            return
        from hypertune import HyperTune

        try:
            reporter = HyperTune()
            open(reporter.metric_path, "a").close()
            self._reporter = reporter
        except OSError as error:
            if is_trial():
                raise OutputError(
                    f"the tuning service's metric file can't be written: {error}. Run the image as root, or "
                    "make $CLOUD_ML_HP_METRIC_FILE writable."
                ) from None

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._report(metrics["auc"], progress.step)

    def report_saved_model(self, metrics: Metrics) -> None:
        # A step of its own, so that it can't be taken for a repeat of the last evaluation.
        self._report(metrics["auc"], int(metrics["steps"]) + 1)

    def _report(self, auc: float, step: int) -> None:
        if self._reporter and math.isfinite(auc):
            with _only_warning("the tuning service"):
                self._reporter.report_hyperparameter_tuning_metric(METRIC_TAG, auc, step)


class TensorBoard(Callback):
    """Opens its file for each write, because a bucket only takes a file when it is closed."""

    def __init__(self, folder: Path, schedule: Schedule, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type, self._writer_type, self._schedule = event_pb2.Event, RecordWriter, schedule
        self._file = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._events: list[Any] = []
        self._losses: list[float] = []
        self._plotted_step = step
        self._add(0, file_version="brain.Event:2")
        # Hides what an interrupted run wrote after its last checkpoint.
        self._add(step, session_log={"status": "START"})
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._flush()

    def after_steps(self, progress: Progress) -> None:
        self._losses += progress.losses
        if progress.step - self._plotted_step >= _POINTS_APART:
            self._plot_training(progress.step)

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._plot_training(progress.step)
        self._plot(progress.step, {f"validation/{name}": metrics[name] for name in metrics if name != "rows"})
        with _only_warning("TensorBoard"):
            self._flush()

    def _plot_training(self, step: int) -> None:
        if self._losses:
            loss = sum(self._losses) / len(self._losses)
            self._plot(step, {"train/loss": loss, "train/lr": self._schedule.rate(step)})
        self._losses, self._plotted_step = [], step

    def _plot(self, step: int, values: dict[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def _add(self, step: int, **content: Any) -> None:
        self._events.append(self._event_type(wall_time=time.time(), step=step, **content))

    def _flush(self) -> None:
        events, self._events = self._events, []
        with open(self._file, "ab") as stream:
            for event in events:
                self._writer_type(stream).write(event.SerializeToString())
        mirror.publish(self._file)


def tensorboard(settings: TrainSettings, schedule: Schedule, step: int) -> Callback:
    location = settings.tensorboard_dir or vertex_folder("tensorboard_dir")
    if location is None:
        return Callback()
    try:
        return TensorBoard(local_path(location), schedule, step)
    except ImportError:
        if settings.tensorboard_dir:
            raise missing_extra("--tensorboard_dir", "tensorboard") from None
        log.info(f"tensorboard is not installed, so nothing goes to {location}")
        return Callback()
