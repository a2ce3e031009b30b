# Generated from the settings classes by `python -m tools.write_stubs`. Don't edit this file.

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias

from preprocess.recipes import get_embedding_sizes
from preprocess.workflow.columns import Columns
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import DatePart, HashedCross, Rename
from preprocess.workflow.encoders import JoinGroupby, TargetEncoding
from preprocess.workflow.joins import JoinExternal
from preprocess.workflow.operators import (
    Bucketize,
    Categorify,
    Clip,
    FillMedian,
    FillMissing,
    HashBucket,
    LogOp,
    Normalize,
    QuantileBuckets,
    Split,
)
from preprocess.workflow.sequences import SequenceOf

__all__ = [
    "Bucketize",
    "Categorify",
    "Clip",
    "Columns",
    "DatePart",
    "FillMedian",
    "FillMissing",
    "HashBucket",
    "HashedCross",
    "JoinExternal",
    "JoinGroupby",
    "LogOp",
    "Normalize",
    "QuantileBuckets",
    "Rename",
    "SequenceOf",
    "Split",
    "TargetEncoding",
    "Workflow",
    "get_embedding_sizes",
    "preprocess",
]

_Path: TypeAlias = str | PathLike[str]

class _DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...

class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = ...) -> Any: ...

_Table: TypeAlias = _Path | _DataFrame | _ArrowStream

def preprocess(
    *,
    train: _Table | Sequence[_Table] = (),
    valid: _Table | Sequence[_Table] = (),
    output: _Path,
    keep_columns: str | Sequence[str] = (),
    shuffle: bool = True,
    seed: int = 0,
    output_files: int | None = None,
    label: str | Sequence[str] = (),
    preset: Literal["criteo", "criteo-classic", "ncf"] | None = None,
    workflow: _Path | Workflow | None = None,
    positive: str | float | Sequence[str | float] = (),
    regression: bool | None = None,
    regression_labels: str | Sequence[str] = (),
    weight: str | None = None,
    negative_rate: float | None = None,
    valid_fraction: float | None = None,
    split_by: str | None = None,
    valid_negatives: int | None = None,
    categorical: str | Sequence[str] = (),
    continuous: str | Sequence[str] = (),
    multi_hot: str | Sequence[str] = (),
    time: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    list_separator: str | None = None,
    time_zone: str | None = None,
    join: str | Sequence[str] = (),
    cross: str | Sequence[str] = (),
    quantile_buckets: str | Sequence[str] = (),
    count_encoding: str | Sequence[str] = (),
    target_encoding: str | Sequence[str] = (),
    sequence: str | Sequence[str] = (),
    sequence_length: int | None = None,
    max_size: int | None = None,
    freq_threshold: int | None = None,
    known_values: str | Sequence[str] = (),
    extend: bool = False,
    max_pending: int | None = None,
    evict_after: int | None = None,
    vocabularies: _Path | None = None,
    num_workers: int | None = None,
    memory_limit: str | None = None,
    scheduler: str | None = None,
    engine: Literal["embedded", "nvtabular"] = "embedded",
    nvtabular_python: _Path | None = None,
    part_mem_fraction: float | None = None,
    device_limit_frac: float | None = None,
    device_pool_frac: float | None = None,
    names: str | Sequence[str] = (),
    separator: str | None = None,
    encoding: str | None = None,
    decimal: Literal["auto", "point", "comma"] | None = None,
    on_bad_rows: Literal["error", "skip"] = "error",
) -> dict[str, Any]: ...
