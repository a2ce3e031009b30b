"""Declare a click-through-rate model once; train it fast and get HugeCTR's model files.

The public names are listed in docs/python.md. Everything else may change.
"""

import os
import sys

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
from ctrforge.runtime import interrupts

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


def _require_supported_system() -> None:
    """Refuses any system but Linux and macOS. Every package imports this one before it needs `fcntl`."""
    if sys.platform in ("linux", "darwin"):
        return
    message = (
        f"ctrforge runs on Linux and macOS, but this system is {sys.platform}. "
        "On Windows, install and run it inside WSL (`wsl --install`)."
    )
    # While `python -m` imports a module's parent packages, the program's name is "-m".
    if os.path.basename(sys.argv[0]) in ("-m", "ctrforge", "ctrforge.exe"):
        sys.exit(f"error: {message}")
    raise ImportError(message)


_require_supported_system()
# Here, because `python -m trainer.task` imports its libraries before any of its own code runs.
interrupts.begin_startup()
