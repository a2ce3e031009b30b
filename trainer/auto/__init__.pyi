# Generated from the settings classes by `python -m tools.write_stubs`. Don't edit this file.

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias

from preprocess import Workflow

__all__ = ["auto"]

_Path: TypeAlias = str | PathLike[str]

class _DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...

class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = ...) -> Any: ...

_Table: TypeAlias = _Path | _DataFrame | _ArrowStream

def auto(
    *,
    model_dir: _Path | None = None,
    time_limit: float | None = None,
    restart: bool = False,
    seed: int = 0,
    engine: Literal["auto", "hugectr", "embedded"] = "auto",
    train: _Table | Sequence[_Table] = (),
    valid: _Table | Sequence[_Table] = (),
    keep_columns: str | Sequence[str] = (),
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
    max_pending: int | None = None,
    evict_after: int | None = None,
    vocabularies: _Path | None = None,
    num_workers: int | None = None,
    memory_limit: str | None = None,
    scheduler: str | None = None,
    names: str | Sequence[str] = (),
    separator: str | None = None,
    encoding: str | None = None,
    decimal: Literal["auto", "point", "comma"] | None = None,
    on_bad_rows: Literal["error", "skip"] = "error",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    gpus: Sequence[Sequence[int]] | None = None,
    kernels: Literal["auto", "reference", "triton"] = "auto",
    threads: int | None = None,
    inference_gpu: int | None = None,
    cache_size_percentage: float | None = None,
    hit_rate_threshold: float | None = None,
    scratch_dir: _Path | None = None,
) -> dict[str, Any]: ...
