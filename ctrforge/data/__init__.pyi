# Generated from the settings classes by `python -m tools.write_stubs`. Don't edit this file.

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

__all__ = ["generate"]

_Path: TypeAlias = str | PathLike[str]

def generate(
    *,
    rows: int,
    output: _Path,
    seed: int = 0,
    cardinalities: Sequence[int] = (
        1400,
        550,
        200000,
        130000,
        300,
        20,
        12000,
        600,
        3,
        50000,
        5000,
        200000,
        3000,
        25,
        12000,
        170000,
        10,
        5000,
        2000,
        4,
        200000,
        15,
        15,
        150000,
        100,
        60000,
    ),
    skew: float = 1.1,
    multi_hot: Sequence[str] = (),
    max_list_length: int = 5,
) -> dict[str, Any]: ...
