# Generated from the settings classes by `python -m tools.write_stubs`. Don't edit this file.

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias

__all__ = ["doctor"]

_Path: TypeAlias = str | PathLike[str]

def doctor(
    *,
    engine: Literal["auto", "hugectr", "embedded"] = "auto",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    gpus: Sequence[Sequence[int]] | None = None,
    output: _Path | None = None,
    time_limit: int = 300,
) -> dict[str, Any]: ...
