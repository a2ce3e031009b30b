"""MLflow and Weights & Biases. A resumed run goes on in the same record."""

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
    return re.sub(r"[^\w/ -]", "_", name.replace("@", "_at_"))


class MLflow(Sink):
    name = "MLflow"

    def __init__(self, uri: str | None, experiment: str) -> None:
        self._uri, self._experiment = uri, experiment
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # Its default is to refuse a plain folder, and to print links on stdout, where the result goes.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

    def take(self, event: Event) -> None:
        self.take_all([event])

    def take_all(self, events: Sequence[Event]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for event in events:
            if event["event"] == "start":
                self._start(event)
            points = numbers(event) if event["event"] == "result" else curves(event)
            moment = int(1000 * event["time"])
            metrics += [Metric(_mlflow_name(name), x, moment, event["step"]) for name, x in points.items()]
        if metrics:  # the client splits them into requests of the size that the server takes
            self._client.log_batch(self._run, metrics=metrics)

    def _start(self, event: Event) -> None:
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
    name = "Weights & Biases"

    def __init__(self, project: str) -> None:
        self._project = project
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    def take(self, event: Event) -> None:
        if event["event"] == "start":
            self._run = self._start(event)
            # Not as W&B's own step, which can't go back to a checkpoint's.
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
