"""The settings of `ctrforge preprocess`, and those of any command that reads raw files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

from ctrforge.errors import SettingsError, listing
from ctrforge.settings import Settings, setting
from preprocess.memory import parse_limit
from preprocess.readers.calendar import find_zone
from preprocess.readers.layout import split_fields
from preprocess.readers.values import MAX_LIST_LENGTH, Decimal
from preprocess.vocabulary.growth import DEFAULT_MAX_PENDING
from preprocess.workflow.joins import split_join_flag
from preprocess.workflow.presets import PRESETS
from preprocess.workflow.sequences import DEFAULT_MAX_LENGTH

_ROLE_FLAGS = ("categorical", "continuous", "multi_hot", "time", "drop")
FEATURE_FLAGS = ("cross", "quantile_buckets", "count_encoding", "target_encoding", "sequence")
_MEMORY_FRACTIONS = ("part_mem_fraction", "device_limit_frac", "device_pool_frac")

_raw_files = partial(setting, group="Reading raw files")
_data = partial(setting, group="Input and output")
_validation = partial(setting, group="Validation split")
_weighting = partial(setting, group="Weights and downsampling")
_recipe = partial(setting, group="Workflow (give one of --label, --preset and --workflow)")
_roles = partial(setting, group="Column roles (with --label)")
_features = partial(setting, group="Derived features")
_vocabulary = partial(setting, group="Vocabularies")
_resources = partial(setting, group="Resources")
_nvtabular = partial(setting, group="NVTabular")


@dataclass(frozen=True, kw_only=True)
class RawFileSettings(Settings):
    """How to read raw files. `preprocess`, `evaluate` and `predict` share these settings."""

    # The settings that list column names. Only commas divide them, because a name may hold spaces.
    _NAME_LISTS: ClassVar[tuple[str, ...]] = ("names",)
    # The settings that list files, DataFrames or values. Their items are never divided.
    _VALUE_LISTS: ClassVar[tuple[str, ...]] = ()

    names: Sequence[Any] = _raw_files(
        (),
        metavar="COLUMN",
        help="all column names, in order, for text files without a header or in place of their header "
        "(default: the workflow's)",
    )
    separator: str | None = _raw_files(
        None,
        metavar="TEXT",
        help="characters between the fields of text files, or tab or space "
        "(default: the workflow's, or detected)",
    )
    encoding: str | None = _raw_files(
        None,
        metavar="CODEC",
        help="encoding of text files, such as cp1251 or shift_jis "
        "(default: UTF-8, UTF-16, UTF-32 or Windows-1252, whichever fits)",
    )
    decimal: Decimal | None = _raw_files(
        None,
        help="decimal mark of numbers in text files, needed for ones like 1,234 "
        "(default: the workflow's, or auto)",
    )
    on_bad_rows: Literal["error", "skip"] = _raw_files(
        "error",
        help="whether a raw row with missing fields or an unreadable value stops the run, or is skipped",
    )

    def __post_init__(self) -> None:
        for name in (*self._VALUE_LISTS, *self._NAME_LISTS):
            given = getattr(self, name)
            items = given if isinstance(given, list | tuple) else [given]
            if name in self._NAME_LISTS:
                items = [part.strip() for item in items for part in _at_commas(str(item)) if part.strip()]
            object.__setattr__(self, name, items)
        super().__post_init__()
        if self.encoding is not None:
            try:
                b"\0\0\0\0".decode(self.encoding, "replace")
            except (LookupError, ValueError):
                raise SettingsError(
                    f"--encoding: there is no text encoding {self.encoding!r}.",
                    "Give one of Python's names for it, such as utf-8, cp1252, cp1251, gbk or shift_jis.",
                ) from None


def _at_commas(names: str) -> list[str]:
    """Divides a list of column names at its commas. As in CSV, a name in double quotes stays whole."""
    return split_fields(names, ",")


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(RawFileSettings):
    """The flags of `ctrforge preprocess`, which are also the arguments of `preprocess()`."""

    _NAME_LISTS = ("label", "regression_labels", "names", "keep_columns", *_ROLE_FLAGS, *FEATURE_FLAGS)
    _VALUE_LISTS = ("train", "valid", "positive", "join", "known_values")

    train: Sequence[Any] = _data(
        (),
        metavar="PATH",
        help="raw training files, folders or patterns, which the workflow is fitted on and transforms",
    )
    valid: Sequence[Any] = _data(
        (),
        metavar="PATH",
        help="raw validation files, folders or patterns, which are transformed but not fitted on",
    )
    output: str = _data(metavar="DIR", help="folder in which to write train/, valid/ and workflow/")
    keep_columns: Sequence[Any] = _data(
        (), metavar="COLUMN", help="columns to copy to the datasets unchanged, without using them as features"
    )
    shuffle: bool = _data(True, help="shuffle the rows of each dataset across all of its files")
    seed: int = _data(
        0, help="random seed of the validation split, the downsampling and the shuffle", minimum=0
    )
    output_files: int | None = _data(
        None, help="number of Parquet files in each dataset (default: one for each million rows)", minimum=1
    )

    label: Sequence[Any] = _recipe(
        (),
        metavar="COLUMN",
        help="label columns, of which a row may leave some blank if there are several; the role of every "
        "other column is inferred from the training data",
    )
    preset: Literal["criteo", "criteo-classic", "ncf"] | None = _recipe(
        None, help="ready-made workflow for Criteo's click logs, or for user-item pairs (ncf)"
    )
    workflow: Any = _recipe(
        None,
        metavar="PATH",
        help="Python or YAML file that defines a workflow, or the folder of a fitted workflow",
    )
    positive: Sequence[Any] = _recipe(
        (), help="value of the label that counts as 1; give one for each binary label"
    )
    regression: bool | None = _recipe(None, help="treat the labels as quantities, and not as 0 or 1")
    regression_labels: Sequence[Any] = _recipe(
        (), metavar="COLUMN", help="those of several labels that are quantities, if the others are 0 or 1"
    )

    weight: str | None = _weighting(
        None,
        metavar="COLUMN",
        help="column that says how much each row counts in the loss and in the metrics, or '' for none "
        "(default: the workflow's)",
    )
    negative_rate: float | None = _weighting(
        None,
        help="share of the training rows without a label of 1 to keep, chosen at random; a model trained "
        "on them corrects its scores for this (default: 1)",
    )

    valid_fraction: float | None = _validation(
        None, help="fraction of the training rows to hold out for validation, in place of --valid"
    )
    split_by: str | None = _validation(
        None,
        metavar="COLUMN",
        help="time column by which to hold out the latest rows, in place of random ones",
    )
    valid_negatives: int | None = _validation(
        None,
        help="with --preset ncf, number of negative items to sample for each held-out item (default: 99)",
        minimum=1,
    )

    categorical: Sequence[Any] = _roles((), metavar="COLUMN", help="columns to treat as categories or ids")
    continuous: Sequence[Any] = _roles((), metavar="COLUMN", help="columns to treat as numeric quantities")
    multi_hot: Sequence[Any] = _roles((), metavar="COLUMN", help="columns to treat as lists of categories")
    time: Sequence[Any] = _roles(
        (), metavar="COLUMN", help="columns to treat as times, each of which gives an hour and a weekday"
    )
    drop: Sequence[Any] = _roles((), metavar="COLUMN", help="columns to leave out of the datasets")
    list_separator: str | None = _roles(
        None, metavar="TEXT", help="text between the items of a multi-hot column's lists (default: detected)"
    )
    time_zone: str | None = _roles(
        None,
        metavar="ZONE",
        help="time zone of the hours and weekdays that times give, such as Asia/Shanghai (default: UTC)",
    )

    join: Sequence[Any] = _features(
        (),
        metavar="FILE:KEY",
        help="side tables whose columns are added to each row by a key, and stored with the workflow",
    )
    cross: Sequence[Any] = _features(
        (), metavar="A:B", help="groups of columns whose combined values become one categorical feature"
    )
    quantile_buckets: Sequence[Any] = _features(
        (),
        metavar="COLUMN",
        help="numeric columns that also become a category of up to 16 equally full ranges",
    )
    count_encoding: Sequence[Any] = _features(
        (), metavar="COLUMN", help="columns, or groups such as A:B, whose values' counts become a feature"
    )
    target_encoding: Sequence[Any] = _features(
        (),
        metavar="COLUMN",
        help="columns, or groups such as A:B, whose values' mean labels in other rows become a feature",
    )
    sequence: Sequence[Any] = _features(
        (),
        metavar="HISTORY:ITEM",
        help="columns of lists, oldest item first, that keep their order and get the ids of an item column",
    )
    sequence_length: int | None = _features(
        None,
        help="number of latest items that each --sequence keeps "
        f"(default: as many as its longest training list has, up to {DEFAULT_MAX_LENGTH})",
        minimum=1,
    )

    max_size: int | None = _vocabulary(
        None,
        help="most ids that a categorical column gets, including three reserved ones, or 0 for no limit "
        "(default: that of the preset or workflow)",
        minimum=0,
    )
    freq_threshold: int | None = _vocabulary(
        None,
        help="categorical values seen fewer times than this all share one id "
        "(default: 2 with --label, but 1 for the items of a --sequence; or that of the preset or workflow)",
        minimum=0,
    )
    known_values: Sequence[Any] = _vocabulary(
        (),
        metavar="FILE:COLUMN",
        help="tables, such as a catalogue, whose values of a column get ids even if no training row has them",
    )
    extend: bool = _vocabulary(
        False, help="add new values to the vocabularies of the fitted --workflow, keeping the existing ids"
    )
    max_pending: int | None = _vocabulary(
        None,
        help="most values without an id, in each column, whose counts are kept for the next --extend "
        f"(default: the fitted workflow's, or {DEFAULT_MAX_PENDING})",
        minimum=0,
    )
    evict_after: int | None = _vocabulary(
        None,
        help="let new values reuse the id of a value that this many runs of --extend in a row have not seen, "
        "or 0 for never (default: the fitted workflow's, or 0)",
        minimum=0,
    )
    vocabularies: str | None = _vocabulary(
        None,
        metavar="DIR",
        help="NVTabular's categories/ folder, from which to import the ids of categorical values",
    )

    num_workers: int | None = _resources(
        None,
        help="number of partitions of the data to process in parallel (default: the number of cores)",
        minimum=1,
    )
    memory_limit: str | None = _resources(
        None,
        metavar="SIZE",
        help="memory that preprocessing may use, such as 8GB (default: half of the machine's)",
    )
    scheduler: str | None = _resources(
        None, metavar="ADDRESS", help="address of a Dask scheduler whose workers process the partitions"
    )

    engine: Literal["embedded", "nvtabular"] = _nvtabular(
        "embedded", help="whether ctrforge itself (embedded) or NVTabular learns the workflow's statistics"
    )
    nvtabular_python: str | None = _nvtabular(
        None,
        metavar="FILE",
        help="Python interpreter that has NVTabular (default: the running one if it has, or python3)",
    )
    part_mem_fraction: float | None = _nvtabular(
        None, help="size of an NVTabular partition, as a fraction of a GPU's memory (default: 0.1)"
    )
    device_limit_frac: float | None = _nvtabular(
        None, help="fraction of a GPU's memory above which NVTabular spills to the host (default: 0.6)"
    )
    device_pool_frac: float | None = _nvtabular(
        None, help="fraction of a GPU's memory that NVTabular reserves as its memory pool (default: 0.9)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.label, self.preset, self.workflow is not None))) != 1:
            raise SettingsError(
                f"give one recipe: --label, --preset ({listing([*PRESETS, 'ncf'])}) or --workflow."
            )
        if self.regression and self.regression_labels:
            raise SettingsError(
                "--regression makes all labels quantities, and --regression_labels only some.",
                "Give one of them.",
            )
        if not (self.train or self.valid):
            raise SettingsError("--train must be given. See --help.")
        self._only_with((*_ROLE_FLAGS, "time_zone"), bool(self.label), "--label")
        self._only_with(("list_separator",), bool(self.label or self.sequence), "--label or --sequence")
        if self.extend and self.sequence_length:
            raise SettingsError(
                "--extend keeps each sequence's length, because a model's layers depend on it.",
                "Leave --sequence_length out, or fit a new workflow and train a new model.",
            )
        self._only_with(("sequence_length",), bool(self.sequence), "--sequence")
        if (self.sequence_length or 0) > MAX_LIST_LENGTH:
            raise SettingsError(f"--sequence_length can be at most {MAX_LIST_LENGTH:,}. Lower it.")
        if self.time_zone:
            find_zone(self.time_zone, "--time_zone")
        for text in self.join:
            split_join_flag(str(text))
        for text in self.known_values:
            split_join_flag(str(text), "--known_values")
        if self.known_values and (self.engine == "nvtabular" or self.vocabularies):
            raise SettingsError("--known_values can't add to NVTabular's vocabularies. Leave it out.")
        self._only_with(
            ("nvtabular_python", *_MEMORY_FRACTIONS), self.engine == "nvtabular", "--engine nvtabular"
        )
        if self.valid_fraction is not None and self.valid:
            raise SettingsError("--valid_fraction takes the place of --valid. Give one of them.")
        for name in ("valid_fraction", *_MEMORY_FRACTIONS):
            fraction = getattr(self, name)
            if fraction is not None and not 0 < fraction < 1:
                raise SettingsError(f"--{name} must be a share between 0 and 1, not {fraction:g}.")
        self._only_with(("negative_rate",), bool(self.train), "--train")
        if self.negative_rate is not None and not 0 < self.negative_rate <= 1:
            raise SettingsError(
                f"--negative_rate must be a share above 0 and up to 1, not {self.negative_rate:g}."
            )
        if self.memory_limit:
            parse_limit(self.memory_limit)

    def _only_with(self, names: Sequence[str], is_met: bool, condition: str) -> None:
        """Refuses the settings in `names` if any is given although `condition` is not met."""
        for name in names:
            if not is_met and getattr(self, name) not in (None, ()):
                raise SettingsError(f"--{name} applies with {condition} only. Leave it out.")
