"""Reports a run's monitored metric to Vertex AI's hyperparameter tuning service."""

import math

from ctrforge.errors import OutputError
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.stream import Metrics
from ctrforge.runtime.environment import is_trial, job_id, vertex_folder
from trainer.trackers.events import Event, Sink


class Hypertune(Sink):
    """A sink that reports each validation result through cloudml-hypertune.

    It does nothing outside a Vertex AI job or a study's trial.
    """

    name = "the tuning service"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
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

    def handle(self, event: Event) -> None:
        if event["event"] == "validation":
            self._report(event, event["step"])

    def report_result(self, metrics: Metrics) -> None:
        """Reports the saved model's metric. A trial has no value without it, so a failure is raised."""
        # The saved model has a step of its own, so that it can't be taken for a repeat of the last one.
        self._report(metrics, int(metrics["steps"]) + 1)

    def _report(self, metrics: Metrics, step: int) -> None:
        value = metrics.get(self._monitor.metric, math.nan)
        if self._reporter and math.isfinite(value):
            self._reporter.report_hyperparameter_tuning_metric(self._monitor.tag, value, step)
