"""Reports a run to MLflow or Weights & Biases. A resumed run continues its earlier record there."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from trainer.trackers.events import Event, Sink, curves, numbers

_RUN_TAG = "ctrforge.run_id"
# MLflow's limits.
_PARAMS_AT_ONCE = 100
_PARAM_LENGTH = 6000


def _mlflow_name(name: str) -> str:
    """Replaces the characters that MLflow doesn't allow in a metric's or parameter's name."""
    return re.sub(r"[^\w/ -]", "_", name.replace("@", "_at_"))


class MLflow(Sink):
    """A sink that records a run's settings and metrics in an MLflow experiment."""

    name = "MLflow"

    def __init__(self, uri: str | None, experiment: str) -> None:
        self._uri = uri
        self._experiment = experiment
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # MLflow's default is to refuse a plain folder, and to print links on stdout, where the result goes.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

    def handle(self, event: Event) -> None:
        self.handle_all([event])

    def handle_all(self, events: Sequence[Event]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for event in events:
            if event["event"] == "start":
                self._start(event)
            points = numbers(event) if event["event"] == "result" else curves(event)
            timestamp_ms = int(1000 * event["time"])
            metrics += [
                Metric(_mlflow_name(name), x, timestamp_ms, event["step"]) for name, x in points.items()
            ]
        if metrics:  # the client splits them into requests of the size that the server takes
            self._client.log_batch(self._run, metrics=metrics)

    def _start(self, event: Event) -> None:
        """Creates the MLflow run and logs its settings, or reopens the record of a resumed run."""
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(self._uri)
        experiment = self._experiment_id()
        if earlier := client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{event['run_id']}'"):
            self._run = earlier[0].info.run_id
            client.update_run(self._run, "RUNNING")
            return
        tags = {
            _RUN_TAG: event["run_id"],
            **{f"hardware.{name}": str(x) for name, x in event["hardware"].items()},
        }
        self._run = client.create_run(experiment, tags=tags, run_name=event["run_name"]).info.run_id
        settings = {**event["settings"]["model_args"], **event["settings"]}
        params = [
            Param(_mlflow_name(name), (x if isinstance(x, str) else json.dumps(x))[:_PARAM_LENGTH])
            for name, x in settings.items()
            if x is not None and name != "model_args"
        ]
        for start in range(0, len(params), _PARAMS_AT_ONCE):
            client.log_batch(self._run, params=params[start : start + _PARAMS_AT_ONCE])

    def _experiment_id(self) -> str:
        """The id of the MLflow experiment, which is created if it doesn't exist."""
        from mlflow.exceptions import MlflowException

        if found := self._client.get_experiment_by_name(self._experiment):
            return found.experiment_id
        try:
            return self._client.create_experiment(self._experiment)
        except MlflowException:
            if found := self._client.get_experiment_by_name(self._experiment):  # another trial was faster
                return found.experiment_id
            raise

    def close(self, succeeded: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if succeeded else "FAILED")


class WeightsAndBiases(Sink):
    """A sink that records a run's settings and metrics in a Weights & Biases project."""

    name = "Weights & Biases"

    def __init__(self, project: str) -> None:
        self._project = project
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    def handle(self, event: Event) -> None:
        if event["event"] == "start":
            self._run = self._start(event)
            # The step is logged as a metric, because W&B's own step can't go back to a checkpoint's.
            self._run.define_metric("*", step_metric="step")
        elif event["event"] == "result":
            self._run.summary.update(numbers(event))
        elif points := curves(event):
            self._run.log({**points, "step": event["step"], "epoch": event["epoch"]})

    def _start(self, event: Event) -> Any:
        import wandb

        return wandb.init(
            project=self._project,
            name=event["run_name"],
            id=event["run_id"],
            resume="allow" if event["step"] else None,
            config={**event["settings"], "hardware": event["hardware"]},
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=int(not succeeded))
