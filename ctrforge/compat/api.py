"""The module that `import hugectr` gives a script under `ctrforge run`."""

from types import SimpleNamespace
from typing import Any

from ctrforge.compat import inference
from ctrforge.compat.enums import ENUMS
from ctrforge.compat.errors import unsupported
from ctrforge.compat.fit import TrainingCallback
from ctrforge.compat.model import Model
from ctrforge.compat.parameters import (
    CreateOptimizer,
    CreateSolver,
    DataReaderParams,
    DataReaderSparseParam,
    DataSourceParams,
    DenseLayer,
    DenseLayerComputeConfig,
    Input,
    SparseEmbedding,
)

__version__ = "23.8.0"
data = SimpleNamespace(DataSourceParams=DataSourceParams)
__all__ = [
    "CreateOptimizer",
    "CreateSolver",
    "DataReaderParams",
    "DataReaderSparseParam",
    "DenseLayer",
    "DenseLayerComputeConfig",
    "Input",
    "Model",
    "SparseEmbedding",
    "TrainingCallback",
    "data",
    "inference",
]
globals().update(ENUMS)
__all__ += list(ENUMS)


def __getattr__(name: str) -> Any:
    # HugeCTR also exports each enum's members; of two with one name, the later enum's wins.
    for enum in reversed(ENUMS.values()):
        if name in enum.__members__:
            return enum[name]
    raise AttributeError(name) if name.startswith("_") else unsupported(f"hugectr.{name}")
