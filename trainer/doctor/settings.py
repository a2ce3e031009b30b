"""The doctor's settings."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting

_engine = partial(setting, group="Engine")
_checks = partial(setting, group="Checks")


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """The settings of `ctrforge doctor`: which engine and devices to check, and where to report."""

    engine: Literal["auto", "hugectr", "embedded"] = _engine(
        "auto", help="engine to check; auto checks the one that training would choose"
    )
    device: Literal["auto", "cpu", "cuda"] = _engine(
        "auto", help="device on which to run the checks; auto takes a GPU if there is one"
    )
    gpus: tuple[tuple[int, ...], ...] | None = _engine(
        None,
        help="GPUs to check, such as '[[0,1,2,3]]'; with --device cpu, each number stands for a process "
        "(default: all GPUs)",
        metavar="LIST",
    )
    output: str | None = _checks(
        None, help="folder or gs:// path in which to write the report, as doctor.json", metavar="DIR"
    )
    time_limit: int = _checks(
        300,
        help="seconds after which one of the doctor's commands is stopped and reported as hung",
        metavar="SECONDS",
        minimum=1,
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
        """The flags that pass the chosen engine, device and GPUs on to another command."""
        gpus = [f"--gpus={json.dumps(self.gpus)}"] if self.gpus else []
        return [f"--engine={self.engine}", f"--device={self.device}", *gpus]
