"""Chooses an engine, and imports only that one."""

import importlib.util
from dataclasses import dataclass
from typing import Literal

from ctrforge.engines.interface import Engine
from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    engine: Literal["auto", "hugectr", "embedded"] = setting("auto", help="what runs the model")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", help="auto takes a GPU if there is one")
    gpus: tuple[tuple[int, ...], ...] | None = setting(
        None, help="GPU numbers, one inner list per machine, such as '[[0]]'"
    )
    kernels: Literal["auto", "reference"] = setting(
        "auto", help="reference uses plain PyTorch operations: slower, and easy to check"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for node in [] if self.gpus is None else self.gpus or [()]:
            if not node or min(node) < 0 or len(set(node)) < len(node):
                raise SettingsError(
                    "--gpus must list different GPU numbers for each machine, such as '[[0]]', "
                    f"not {list(node)}."
                )


def choose_engine(settings: EngineSettings) -> Engine:
    if settings.engine == "hugectr":
        raise SettingsError(
            "--engine hugectr is not supported yet. Use --engine embedded, "
            "which writes HugeCTR's model files."
        )
    if importlib.util.find_spec("torch") is None:
        raise SettingsError("the embedded engine needs PyTorch. Install it with `pip install torch`.")
    from ctrforge.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(settings)
