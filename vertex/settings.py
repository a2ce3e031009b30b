"""The settings that Vertex AI jobs and local studies share."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ForwardingSettings(Settings):
    """Base of the settings of a command that passes further flags on to another command."""

    flags: Sequence[Any] = setting(
        (),
        help="flags for the command that the job or trial runs, as a list of words or one string; on the "
        "command line they follow `--`",
        python_only=True,
    )

    def __post_init__(self) -> None:
        if isinstance(self.flags, str):
            object.__setattr__(self, "flags", shlex.split(self.flags))
        super().__post_init__()

    @property
    def words(self) -> list[str]:
        """The forwarded flags as strings."""
        return [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in self.flags]
