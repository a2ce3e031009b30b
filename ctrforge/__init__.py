"""Declare a click-through-rate model once; train it fast and get HugeCTR's model files.

The public names are listed in docs/python.md. Everything else may change.
"""

from ctrforge.errors import (
    AfterTrainingError,
    CtrforgeError,
    DataError,
    DivergedError,
    EngineError,
    GraphError,
    JobError,
    ModelError,
    OutputError,
    SettingsError,
)

__version__ = "0.1.0"
__all__ = [
    "AfterTrainingError",
    "CtrforgeError",
    "DataError",
    "DivergedError",
    "EngineError",
    "GraphError",
    "JobError",
    "ModelError",
    "OutputError",
    "SettingsError",
]
