"""A script's choices that decide how its data files are read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.compat.errors import ScriptError, unsupported


@dataclass(frozen=True)
class ReaderOptions:
    """The format of one source of data, and how HugeCTR would read it."""

    # A member's name in `hugectr.DataReaderType_t`.
    format: str
    # Whether keys have 64 bits. Otherwise they are read as unsigned 32-bit integers.
    i64: bool
    # The sizes from which the Parquet reader makes slot offsets. The other readers add no offsets.
    slot_sizes: Sequence[int] = ()
    # Whether a Norm file's header and rows have checksums.
    has_checksums: bool = False
    # The number of rows to read from a Raw file, or 0 for all.
    rows: int = 0
    # Whether a Raw or RawAsync file holds its labels and its dense values as floats, and not as integers.
    float_labels: bool = False
    float_dense: bool = False
    # Whether each slot of a RawAsync file has `nnz_per_slot` keys, and not just one.
    multi_hot: bool = False
    # The seed with which RawAsync reorders whole batches, or None to keep their order.
    shuffle_seed: int | None = None
    # Whether repeated Raw and RawAsync files are read without their incomplete last batch.
    drops_incomplete_batch: bool = False

    @classmethod
    def for_model(cls, solver: Any, params: Any, training: bool) -> "ReaderOptions":
        """The options of the training or evaluation data, from a solver and its `DataReaderParams`."""
        check_file_system(params.data_source_params)
        name = params.data_reader_type.name
        choices: dict[str, Any] = {}
        if name == "Raw":
            choices = {
                "rows": params.num_samples if training else params.eval_num_samples,
                "float_labels": params.float_label_dense,
                "float_dense": params.float_label_dense,
            }
        elif name == "RawAsync":
            if params.async_param is None:
                raise ScriptError("the RawAsync reader needs async_param. Give it a hugectr.AsyncParam.")
            is_multi_hot = params.async_param.multi_hot_reader
            choices = {
                "multi_hot": is_multi_hot,
                "float_dense": is_multi_hot and params.async_param.is_dense_float,
                "shuffle_seed": solver.seed if training and params.async_param.shuffle else None,
            }
        return cls(
            name,
            solver.i64_input_key,
            list(params.slot_size_array) if name == "Parquet" else (),
            params.check_type.name == "Sum",
            drops_incomplete_batch=training and solver.drop_incomplete_batch,
            **choices,
        )

    def offsets(self, slot_counts: Sequence[int]) -> list[list[int]]:
        """For each sparse input, the offset added to the ids of each slot. A slot without a size gets 0."""
        starts = itertools.accumulate([0, *map(int, self.slot_sizes)])
        padded = itertools.chain(itertools.islice(starts, len(self.slot_sizes)), itertools.repeat(0))
        return [list(itertools.islice(padded, count)) for count in slot_counts]


def check_file_system(data_source_params: Any) -> None:
    """Refuses any file system but the local one."""
    if data_source_params is not None and data_source_params.source.name != "Local":
        raise unsupported(f"FileSystemType_t.{data_source_params.source.name}")
