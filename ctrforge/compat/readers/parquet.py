"""Reads a Parquet file list as HugeCTR does: columns by position, and rows in file order."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace

import pyarrow as pa

from ctrforge.compat.limits import warn_once
from ctrforge.compat.readers.options import ReaderOptions
from ctrforge.data.batch import Batch
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.graph.graph import DataLayer
from ctrforge.io.paths import local_path


class ParquetFiles:
    """The files of a Parquet file list, whose ids get the offsets that follow from the slot sizes."""

    def __init__(self, file_list: str, data: DataLayer, options: ReaderOptions) -> None:
        dataset = Dataset.open(local_path(file_list))
        schema = dataset.schema([1] * len(dataset.categorical))
        # Only the total width counts: labels and continuous columns are one block.
        numbers = (*schema.labels, *schema.dense)
        split = data.label_width
        schema = data.bind_columns(replace(schema, labels=numbers[:split], dense=numbers[split:]), file_list)
        schema = replace(schema, fixed_offsets=options.offsets(data.slot_counts), any_labels=True)
        _warn_of_misread_data(dataset, numbers, options)

        self.rows = dataset.rows
        self._reader = Reader(dataset, schema)
        self._i64 = options.i64

    def batches(self, size: int, repeat: bool) -> Generator[Batch, None, None]:
        """Yields batches that run on from one file to the next, and with `repeat` round to the first."""
        batches = self._reader.forever(size, seed=None) if repeat else self._reader.once(size)
        with contextlib.closing(batches):
            for batch in batches:
                yield batch if self._i64 else _with_32_bit_keys(batch)


def _with_32_bit_keys(batch: Batch) -> Batch:
    return replace(
        batch, sparse=tuple(replace(keys, values=keys.values & 0xFFFFFFFF) for keys in batch.sparse)
    )


def _warn_of_misread_data(dataset: Dataset, numbers: Sequence[str], options: ReaderOptions) -> None:
    """Warns of weights, column types and ids that HugeCTR would ignore, misread or refuse."""
    if dataset.weight:
        warn_once(f"{dataset.source}: HugeCTR has no row weights, so column {dataset.weight!r} is ignored.")
    if dataset.negative_rate != 1:
        warn_once(
            f"{dataset.source} was made with --negative_rate, which a script's model doesn't correct for."
        )
    part = dataset.parts[0]
    key_bits = 64 if options.i64 else 32
    types = {field.name: getattr(field.type, "value_type", field.type) for field in part.fields}
    others = [name for name in numbers if types[name] != pa.float32()]
    if others:
        warn_once(f"{part.path}, column {others[0]!r}: HugeCTR would misread {types[others[0]]} as float32.")
    integers = [name for name in dataset.categorical if pa.types.is_integer(types[name])]
    others = [name for name in integers if types[name].bit_width != key_bits]
    if others:
        warn_once(
            f"{part.path}, column {others[0]!r}: HugeCTR would refuse {types[others[0]]} keys with "
            f"i64_input_key={options.i64}."
        )
    # A slot of size 0 shares the ids of the next slot that has a size.
    sizes = [next(filter(None, options.slot_sizes[slot:]), 0) for slot in range(len(options.slot_sizes))]
    sized_columns = zip(dataset.categorical, sizes, strict=False)
    for part, (name, size) in itertools.product(dataset.parts, sized_columns):
        low, high = part.integer_ranges.get(name, (0, 0))
        if low < 0 or high >= size:
            warn_once(
                f"{part.path}, column {name!r}: ids run from {low} to {high}, "
                f"but slot_size_array gives {size}, so they stray into other columns' rows."
            )
            return
