"""The doctor's settings."""

import json
from dataclasses import dataclass
from typing import Literal

from ctrforge.engines import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    engine: Literal["auto", "hugectr", "embedded"] = setting(
        "auto", help="the engine to check; auto takes the one that training would take"
    )
    device: Literal["auto", "cpu", "cuda"] = setting("auto", help="auto takes a GPU if there is one")
    gpus: tuple[tuple[int, ...], ...] | None = setting(
        None, help="the GPUs to check, such as '[[0,1,2,3]]'; with --device cpu, processes (default: all)"
    )
    output: str | None = setting(None, help="a folder or gs:// path in which to write doctor.json")
    time_limit: int = setting(
        300, help="seconds after which one of the doctor's commands counts as hung", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        EngineSettings(engine=self.engine, device=self.device, gpus=self.gpus)  # checks the GPU numbers
        if self.gpus and len(self.gpus) > 1:
            raise SettingsError(
                "the doctor checks one machine. Give --gpus one inner list, such as '[[0,1]]'."
            )

    @property
    def engine_flags(self) -> list[str]:
        gpus = [f"--gpus={json.dumps(self.gpus)}"] if self.gpus else []
        return [f"--engine={self.engine}", f"--device={self.device}", *gpus]
