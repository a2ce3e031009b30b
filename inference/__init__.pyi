# Generated from the settings classes by `python -m tools.write_stubs`. Don't edit this file.

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias

from inference.scoring.predictor import Predictor

__all__ = ["Predictor", "evaluate", "export", "predict", "serve"]

_Path: TypeAlias = str | PathLike[str]

class _DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...

class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = ...) -> Any: ...

_Table: TypeAlias = _Path | _DataFrame | _ArrowStream

def evaluate(
    *,
    group_by: str | None = None,
    slice_by: str | Sequence[str] = (),
    baseline: _Path | None = None,
    baseline_column: str | Sequence[str] = (),
    min_auc: float | None = None,
    max_auc_drop: float | None = None,
    max_logloss_rise: float | None = None,
    max_calibration_error: float | None = None,
    max_rmse: float | None = None,
    max_rmse_rise: float | None = None,
    report: _Path | None = None,
    result_file: _Path | None = None,
    compare_engines: bool = False,
    importance: bool = False,
    importance_rows: int | None = None,
    seed: int | None = None,
    model_dir: _Path,
    data: _Table | Sequence[_Table],
    batch_size: int = 2048,
    slot_size_array: Sequence[int] = (),
    names: str | Sequence[str] = (),
    separator: str | None = None,
    encoding: str | None = None,
    decimal: Literal["auto", "point", "comma"] | None = None,
    on_bad_rows: Literal["error", "skip"] = "error",
    engine: Literal["auto", "hugectr", "embedded"] = "auto",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    gpus: Sequence[Sequence[int]] | None = None,
    kernels: Literal["auto", "reference", "triton"] = "auto",
    threads: int | None = None,
    inference_gpu: int | None = None,
    cache_size_percentage: float | None = None,
    hit_rate_threshold: float | None = None,
    scratch_dir: _Path | None = None,
) -> dict[str, Any]: ...
def export(
    *,
    model_dir: _Path,
    output: _Path,
    format: Literal["onnx", "triton"] = "onnx",
    model_name: str | None = None,
    outputs: Sequence[str] = (),
) -> dict[str, Any]: ...
def predict(
    *,
    output: _Path,
    keep_columns: str | Sequence[str] = (),
    outputs: Sequence[str] = ("score",),
    model_dir: _Path,
    data: _Table | Sequence[_Table],
    batch_size: int = 2048,
    slot_size_array: Sequence[int] = (),
    names: str | Sequence[str] = (),
    separator: str | None = None,
    encoding: str | None = None,
    decimal: Literal["auto", "point", "comma"] | None = None,
    on_bad_rows: Literal["error", "skip"] = "error",
    engine: Literal["auto", "hugectr", "embedded"] = "auto",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    gpus: Sequence[Sequence[int]] | None = None,
    kernels: Literal["auto", "reference", "triton"] = "auto",
    threads: int | None = None,
    inference_gpu: int | None = None,
    cache_size_percentage: float | None = None,
    hit_rate_threshold: float | None = None,
    scratch_dir: _Path | None = None,
) -> dict[str, Any]: ...
def serve(
    *,
    model_dir: _Path | None = None,
    watch: bool = False,
    watch_interval: float | None = None,
    model_name: str = "model",
    names: Sequence[str] = (),
    host: str | None = None,
    port: int | None = None,
    workers: int | None = None,
    max_request_bytes: int = 10000000,
    max_rows: int = 10000,
    max_nesting: int = 32,
    max_queue: int = 512,
) -> dict[str, Any]: ...
