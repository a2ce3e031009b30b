"""`ctrforge evaluate`: exact metrics of a saved model, from its folder alone."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.cli import Command
from ctrforge.data.dataset import Dataset
from ctrforge.data.file_list import is_dataset
from ctrforge.engines import EngineSettings, choose_engine
from ctrforge.errors import DataError, SettingsError
from ctrforge.metrics.stream import Metrics, Scored
from ctrforge.metrics.tasks import measure
from ctrforge.settings import setting, takes
from ctrforge.store.bare_model import BareModel
from ctrforge.store.key_layout import share_of_keys_found
from ctrforge.store.model import MODEL_FORMAT, Model, SavedModel
from ctrforge.store.paths import local_path


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(EngineSettings):
    model_dir: str = setting(help="the folder of a saved model, or of HugeCTR's own files")
    data: Any = setting(help="a dataset's folder or file list, or raw files")
    batch_size: int = setting(2048, help="rows scored at a time", minimum=1)
    slot_size_array: tuple[int, ...] = setting(
        (),
        help="for HugeCTR's own files: the sizes that they were trained with (default: the dataset's)",
        minimum=1,
    )
    compare_engines: bool = setting(False, help="score on both engines, and report the largest difference")


@takes(EvaluateSettings)
def evaluate(**settings: Any) -> Metrics:
    """Takes the settings of `ctrforge evaluate`; `data` may also be a DataFrame of raw rows.

    Scores every row once, and returns `rows`, `auc` and `logloss`.
    """
    chosen = EvaluateSettings.from_values(settings)
    root = local_path(chosen.model_dir)
    saved = SavedModel.find(root)
    if (
        saved
        and chosen.slot_size_array
        and list(chosen.slot_size_array) != [s.size for s in saved.schema.slots]
    ):
        raise SettingsError(f"--slot_size_array differs from the sizes recorded in {root}. Leave it out.")
    with _as_dataset(chosen.data, root, saved) as data:
        model = saved or BareModel(root, data, chosen.slot_size_array)
        model.provenance.check_same(data.provenance, f"the model in {root}", str(data.source))
        if chosen.compare_engines:
            metrics = _compare(chosen, model, data)
        else:
            with choose_engine(chosen, "score") as engine:
                metrics = engine.load(model).measure(data, chosen.batch_size)
        if isinstance(model, BareModel):
            metrics["keys_found"] = share_of_keys_found(model.weights(), data, model.schema)
            metrics["slot_offsets"] = model.gpu_counts is None
        return metrics


@contextlib.contextmanager
def _as_dataset(data: Any, root: Path, model: SavedModel | None) -> Iterator[Dataset]:
    if isinstance(data, str | os.PathLike) and is_dataset(local_path(data)):
        yield Dataset.open(local_path(data))
    elif model is None or not model.has_workflow:
        lacking = "workflow" if model else MODEL_FORMAT.manifest_name
        raise DataError(f"{root} has no {lacking} for raw rows. Give a dataset's folder or file list.")
    else:
        from inference.raw import transformed_dataset  # loads preprocessing only for raw rows

        with transformed_dataset(data, model) as dataset:
            yield dataset


def _compare(settings: EvaluateSettings, model: Model, data: Dataset) -> Metrics:
    """HugeCTR's metrics, and how far the embedded engine's scores are from its."""
    if settings.engine != "auto":
        raise SettingsError("--compare_engines uses both engines. Leave --engine out.")
    theirs = choose_engine(replace(settings, engine="hugectr", device="auto", kernels="auto"), "score")
    ours = choose_engine(
        EngineSettings(engine="embedded", device=settings.device, kernels=settings.kernels), "score"
    )
    differences = []

    def compared() -> Iterator[Scored]:
        streams = (engine.load(model).score(data, settings.batch_size) for engine in (theirs, ours))
        for (labels, scores), (_, others) in zip(*streams, strict=True):
            differences.append(float(np.abs(scores - others).max()))
            yield labels, scores

    metrics = measure(compared(), model.schema, str(data.source))
    return {**metrics, "max_score_difference": max(differences)}


command = Command("evaluate", "Measure a saved model's AUC and log loss.", EvaluateSettings, evaluate)
