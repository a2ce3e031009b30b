"""The settings that several of this package's commands share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.settings import setting
from preprocess.settings import RawFileSettings

_input = partial(setting, group="Model and data")


def check_model_name(name: str) -> None:
    """Refuses a --model_name that could not be a part of a URL's path, or the name of a folder."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise SettingsError(
            f"--model_name can't be {name!r}. Begin with a letter, and use letters, digits, _, . and -."
        )


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(RawFileSettings, EngineSettings):
    """Which model scores which rows, on which engine, and how raw files are read."""

    _VALUE_LISTS = ("data",)

    model_dir: str = _input(
        metavar="DIR", help="folder of a model that ctrforge saved, or of HugeCTR's model files"
    )
    data: Sequence[Any] = _input(
        metavar="PATH",
        help="rows to score: a dataset's folder or file list, or raw files, folders and patterns",
    )
    batch_size: int = _input(2048, help="number of rows to score at a time", minimum=1)
    slot_size_array: tuple[int, ...] = _input(
        (),
        help="for HugeCTR's model files, the slot sizes that they were trained with (default: the dataset's)",
        minimum=1,
    )

    @property
    def raw_only_flags(self) -> list[str]:
        """The given flags that apply to raw files only, and not to a preprocessed dataset."""
        flags = [f"--{name}" for name in ("names", "separator", "encoding", "decimal") if getattr(self, name)]
        if self.on_bad_rows == "skip":
            flags.append("--on_bad_rows")
        return flags
