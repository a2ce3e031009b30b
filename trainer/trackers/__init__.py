"""Sends a run's events to the event log, TensorBoard, MLflow, Weights & Biases and Vertex AI.

A missing library stops a run before it starts. A tracker that fails later gives only a warning.
"""

import importlib.util
from collections.abc import Iterator

from ctrforge.errors import missing_extra
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.runtime.environment import vertex_folder
from trainer.settings import TrainSettings
from trainer.trackers.background import InBackground
from trainer.trackers.events import Sink
from trainer.trackers.experiments import MLflow, WeightsAndBiases
from trainer.trackers.tensorboard_log import TensorBoard


def check_trackers(settings: TrainSettings) -> None:
    """Refuses a tracker's flag if the tracker's library is not installed."""
    libraries = {
        "tensorboard_dir": "tensorboard",
        "mlflow_experiment": "mlflow",
        "mlflow_uri": "mlflow",
        "wandb_project": "wandb",
    }
    for flag, library in libraries.items():
        if getattr(settings, flag) and importlib.util.find_spec(library) is None:
            raise missing_extra(f"--{flag}", library)


def trackers(settings: TrainSettings, step: int) -> Iterator[Sink]:
    """Yields a sink for each experiment tracker that the settings ask for, in a run that is at `step`."""
    if location := settings.tensorboard_dir or vertex_folder("tensorboard_dir"):
        if importlib.util.find_spec("tensorboard"):
            yield TensorBoard(local_path(location) / _folder_name(settings.run_name), step)
        else:
            log.info(f"tensorboard is not installed, so nothing goes to {location}")
    if settings.mlflow_experiment or settings.mlflow_uri:
        yield InBackground(MLflow(settings.mlflow_uri, settings.mlflow_experiment or "ctrforge"))
    if settings.wandb_project:
        yield InBackground(WeightsAndBiases(settings.wandb_project))


def _folder_name(run_name: str | None) -> str:
    """A run's name as a safe folder name, because TensorBoard names a run after its folder."""
    return (run_name or "").replace("/", "_").strip(".").encode()[:200].decode(errors="ignore")
