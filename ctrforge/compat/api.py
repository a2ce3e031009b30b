"""The module that `import hugectr` gives a script under `ctrforge run`."""

from types import SimpleNamespace
from typing import Any

from ctrforge.compat import inference, tools
from ctrforge.compat.embedding_collection import EmbeddingCollectionConfig
from ctrforge.compat.enums import ENUMS
from ctrforge.compat.errors import unsupported
from ctrforge.compat.fit import TrainingCallback
from ctrforge.compat.model import Model
from ctrforge.compat.parameters import (
    AsyncParam,
    CreateOptimizer,
    CreateSolver,
    DataReaderParams,
    DataReaderSparseParam,
    DataSourceParams,
    DenseLayer,
    DenseLayerComputeConfig,
    EmbeddingTableConfig,
    GroupDenseLayer,
    HybridEmbeddingParam,
    Input,
    SparseEmbedding,
)
from ctrforge.compat.step_runner import LearningRateScheduler

__version__ = "23.8.0"
data = SimpleNamespace(DataSourceParams=DataSourceParams)
# The types that HugeCTR's two factory functions return. Scripts name them in annotations.
Solver = CreateSolver
OptParamsPy = CreateOptimizer
__all__ = [
    "AsyncParam",
    "CreateOptimizer",
    "CreateSolver",
    "DataReaderParams",
    "DataReaderSparseParam",
    "DenseLayer",
    "DenseLayerComputeConfig",
    "EmbeddingCollectionConfig",
    "EmbeddingTableConfig",
    "GroupDenseLayer",
    "HybridEmbeddingParam",
    "Input",
    "LearningRateScheduler",
    "Model",
    "OptParamsPy",
    "Solver",
    "SparseEmbedding",
    "TrainingCallback",
    "data",
    "inference",
    "tools",
]
globals().update(ENUMS)
__all__ += list(ENUMS)


def __getattr__(name: str) -> Any:
    # HugeCTR also exports each enum's members; of two with one name, the later enum's wins.
    for enum in reversed(ENUMS.values()):
        if name in enum.__members__:
            return enum[name]
    raise AttributeError(name) if name.startswith("_") else unsupported(f"hugectr.{name}")
