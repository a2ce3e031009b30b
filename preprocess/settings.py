"""The settings of `ctrforge preprocess`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ctrforge.errors import SettingsError, listing
from ctrforge.settings import Settings, setting
from preprocess.memory import parse_limit
from preprocess.readers.values import Decimal
from preprocess.workflow.presets import PRESETS

_WITH_LABEL_ONLY = ("categorical", "continuous", "multi_hot", "drop", "list_separator")
_NVTABULAR_ONLY = ("nvtabular_python", "part_mem_fraction", "device_limit_frac", "device_pool_frac")
_NAME_LISTS = ("label", "names", "keep_columns", *_WITH_LABEL_ONLY[:4])


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(Settings):
    train: Sequence[Any] = setting((), help="the files, folders or patterns to fit on and transform")
    valid: Sequence[Any] = setting((), help="those to transform only")
    output: str = setting(help="the folder that gets train/, valid/ and workflow/")
    valid_fraction: float | None = setting(None, help="in place of --valid: the share of rows to hold out")
    split_by: str | None = setting(None, help="holds out the latest rows by this column, not random ones")

    valid_negatives: int | None = setting(
        None, help="--preset ncf: how many to draw for each held-out item (default: 99)", minimum=1
    )

    label: Sequence[Any] = setting((), help="the label columns; the others' roles are inferred")
    preset: Literal["criteo", "criteo-classic", "ncf"] | None = setting(
        None, help="in its place: a ready recipe"
    )
    workflow: Any = setting(
        None, help="in its place: a recipe in Python or YAML, or a fitted workflow's folder"
    )
    extend: bool = setting(False, help="keeps a fitted workflow's ids, and gives new values further ones")
    positive: Sequence[Any] = setting((), help="the label's value that counts as 1")
    regression: bool | None = setting(None, help="the labels are quantities, not 0 or 1")
    categorical: Sequence[Any] = setting((), help="columns of categories or ids")
    continuous: Sequence[Any] = setting((), help="columns of quantities")
    multi_hot: Sequence[Any] = setting((), help="columns of lists of categories")
    drop: Sequence[Any] = setting((), help="columns to leave out")
    keep_columns: Sequence[Any] = setting((), help="columns to pass on untouched")
    max_size: int | None = setting(None, help="the most ids that a column gets; 0 for no limit", minimum=0)
    freq_threshold: int | None = setting(None, help="rarer values share an id", minimum=0)
    vocabularies: str | None = setting(None, help="NVTabular's categories/ folder, whose ids to take over")

    names: Sequence[Any] = setting((), help="the columns of files without a header")
    separator: str | None = setting(None, help="between fields (default: detected)")
    list_separator: str | None = setting(None, help="between a list's items (default: detected)")
    decimal: Decimal | None = setting(None, help="the decimal mark, where numbers leave it open")
    on_bad_rows: Literal["error", "skip"] = setting("error", help="for ragged and unparsable rows")

    shuffle: bool = setting(True, help="mix the rows of each dataset")
    seed: int = setting(0, help="decides the split and the order of the shuffled rows", minimum=0)
    output_files: int | None = setting(None, help="in each dataset (default: one a million rows)", minimum=1)
    num_workers: int | None = setting(
        None, help="partitions at work at a time (default: the cores)", minimum=1
    )
    memory_limit: str | None = setting(None, help="such as 8GB (default: half of the machine's)")
    scheduler: str | None = setting(None, help="a Dask scheduler's address, whose workers do the work")

    engine: Literal["embedded", "nvtabular"] = setting("embedded", help="what learns the statistics")
    nvtabular_python: str | None = setting(
        None, help="the Python that has NVTabular (default: this one or python3)"
    )
    part_mem_fraction: float | None = setting(
        None, help="NVTabular: a partition's share of a GPU (default: 0.1)"
    )
    device_limit_frac: float | None = setting(
        None, help="NVTabular: the share at which a GPU spills (default: 0.6)"
    )
    device_pool_frac: float | None = setting(
        None, help="NVTabular: the share in the memory pool (default: 0.9)"
    )

    def __post_init__(self) -> None:
        for name in ("train", "valid", "positive", *_NAME_LISTS):
            given = getattr(self, name)
            given = given if isinstance(given, list | tuple) else [given]
            if name in _NAME_LISTS:  # a name may hold spaces, so only commas divide
                given = [part.strip() for item in given for part in str(item).split(",") if part.strip()]
            object.__setattr__(self, name, given)
        super().__post_init__()
        if sum(map(bool, (self.label, self.preset, self.workflow is not None))) != 1:
            raise SettingsError(
                f"give one recipe: --label, --preset ({listing([*PRESETS, 'ncf'])}) or --workflow."
            )
        if not (self.train or self.valid):
            raise SettingsError("--train must be given. See --help.")
        self._only_with(_WITH_LABEL_ONLY, bool(self.label), "--label")
        self._only_with(_NVTABULAR_ONLY, self.engine == "nvtabular", "--engine nvtabular")
        if self.valid_fraction is not None and self.valid:
            raise SettingsError("--valid_fraction takes the place of --valid. Give one of them.")
        for name in ("valid_fraction", *_NVTABULAR_ONLY[1:]):
            if (share := getattr(self, name)) is not None and not 0 < share < 1:
                raise SettingsError(f"--{name} must be a share between 0 and 1, not {share:g}.")
        if self.memory_limit:
            parse_limit(self.memory_limit)

    def _only_with(self, names: Sequence[str], is_met: bool, condition: str) -> None:
        for name in names:
            if not is_met and getattr(self, name) not in (None, ()):
                raise SettingsError(f"--{name} applies with {condition} only. Leave it out.")
