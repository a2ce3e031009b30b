"""The settings that `evaluate` and `predict` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ctrforge.engines import EngineSettings
from ctrforge.settings import setting
from preprocess.readers.values import Decimal


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(EngineSettings):
    _NAME_LISTS: ClassVar[tuple[str, ...]] = ("names",)

    model_dir: str = setting(help="the folder of a saved model, or of HugeCTR's own files")
    data: Sequence[Any] = setting(help="a dataset's folder or file list, or raw files, folders and patterns")
    batch_size: int = setting(2048, help="rows scored at a time", minimum=1)
    slot_size_array: tuple[int, ...] = setting(
        (),
        help="for HugeCTR's own files: the sizes that they were trained with (default: the dataset's)",
        minimum=1,
    )
    names: Sequence[Any] = setting(
        (), help="the columns of raw files without a header (default: as in training)"
    )
    separator: str | None = setting(None, help="between fields (default: as in training, or detected)")
    decimal: Decimal | None = setting(None, help="the decimal mark (default: as in training)")
    on_bad_rows: Literal["error", "skip"] = setting("error", help="for ragged and unparsable raw rows")

    def __post_init__(self) -> None:
        for name in ("data", *self._NAME_LISTS):
            given = getattr(self, name)
            given = given if isinstance(given, list | tuple) else [given]
            if name != "data":  # a name may hold spaces, so only commas divide
                given = [part.strip() for item in given for part in str(item).split(",") if part.strip()]
            object.__setattr__(self, name, given)
        super().__post_init__()

    @property
    def raw_only_flags(self) -> list[str]:
        given = [name for name in ("names", "separator", "decimal") if getattr(self, name)]
        return [f"--{name}" for name in [*given, *(["on_bad_rows"] if self.on_bad_rows == "skip" else [])]]
