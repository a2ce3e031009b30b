"""`ctrforge evaluate`: exact metrics of a saved model, from its folder alone."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ctrforge.cli import Command
from ctrforge.data.dataset import Dataset
from ctrforge.data.file_list import is_file_list
from ctrforge.engines import EngineSettings, choose_engine
from ctrforge.metrics.binary import Metrics
from ctrforge.settings import setting
from ctrforge.store.model import SavedModel
from ctrforge.store.paths import local_path


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(EngineSettings):
    model_dir: str = setting(help="the folder of a saved model")
    data: Any = setting(help="a dataset's folder or file list, or a raw file")
    batch_size: int = setting(2048, help="rows scored at a time", minimum=1)


def evaluate(**settings: Any) -> Metrics:
    """Takes the settings of `ctrforge evaluate`; `data` may also be a DataFrame of raw rows.

    Scores every row once, and returns `rows`, `auc` and `logloss`.
    """
    chosen = EvaluateSettings.from_values(settings)
    model = SavedModel.open(local_path(chosen.model_dir))
    engine = choose_engine(chosen)
    with _as_dataset(chosen.data, model) as data:
        model.provenance.check_same(data.provenance, f"the model in {model.folder.root}", str(data.source))
        return engine.load(model).measure(data, chosen.batch_size)


@contextlib.contextmanager
def _as_dataset(data: Any, model: SavedModel) -> Iterator[Dataset]:
    path = local_path(data) if isinstance(data, str | os.PathLike) else None
    if path and (not os.path.isfile(path) or is_file_list(path)):
        yield Dataset.open(path)
    else:
        from inference.raw import transformed_dataset  # loads preprocessing only for raw rows

        with transformed_dataset(data, model) as dataset:
            yield dataset


command = Command("evaluate", "Measure a saved model's AUC and log loss.", EvaluateSettings, evaluate)
