"""Reads a Parquet file list as HugeCTR does: columns by position, and rows in file order."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.compat.errors import unsupported
from ctrforge.compat.limits import warn_once
from ctrforge.data.batch import Batch, Keys
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.graph.graph import DataLayer
from ctrforge.io.paths import local_path
from ctrforge.store.key_layout import space_offsets


def check_reader(data_reader_type: Any, data_source_params: Any) -> None:
    """Refuses any reader other than Parquet on the local file system."""
    if data_reader_type.name != "Parquet":
        raise unsupported(f"DataReaderType_t.{data_reader_type.name}")
    if data_source_params is not None and data_source_params.source.name != "Local":
        raise unsupported(f"FileSystemType_t.{data_source_params.source.name}")


@dataclass(frozen=True)
class KeyRules:
    """How HugeCTR turns the ids in a dataset into the keys of its embedding tables."""

    slot_sizes: Sequence[int]
    # Whether keys have 64 bits. Otherwise they are read as unsigned 32-bit integers.
    i64: bool
    # For each table, the number of GPUs that each hold their own row for an equal key.
    key_spaces: Sequence[int]

    def offsets(self, slot_counts: Sequence[int]) -> list[list[int]]:
        """For each sparse input, the offset added to the ids of each slot. A slot without a size gets 0."""
        starts = itertools.accumulate([0, *map(int, self.slot_sizes)])
        padded = itertools.chain(itertools.islice(starts, len(self.slot_sizes)), itertools.repeat(0))
        return [list(itertools.islice(padded, count)) for count in slot_counts]

    def apply(self, keys: Keys, spaces: int) -> Keys:
        """Cuts keys to the key width, and moves each slot's keys into one of `spaces` key spaces."""
        values = keys.values if self.i64 else keys.values & 0xFFFFFFFF
        if spaces > 1:
            lengths = np.diff(keys.cell_offsets())
            values = values + np.repeat(
                space_offsets(np.arange(len(lengths)) % keys.slot_count, spaces), lengths
            )
        return replace(keys, values=values)


class FileListReader:
    """Reads batches from a file list. With `repeat`, it starts again after the last row."""

    def __init__(
        self, file_list: str, data: DataLayer, rules: KeyRules, batch_size: int, repeat: bool
    ) -> None:
        dataset = Dataset.open(local_path(file_list))
        schema = dataset.schema([1] * len(dataset.categorical))
        # Only the total width counts: labels and continuous columns are one block.
        numbers = (*schema.labels, *schema.dense)
        split = data.label_width
        schema = data.bind_columns(replace(schema, labels=numbers[:split], dense=numbers[split:]), file_list)
        schema = replace(schema, fixed_offsets=rules.offsets(data.slot_counts), any_labels=True)
        _warn_of_misread_data(dataset, numbers, rules)

        self.rows = dataset.rows
        self.batch_size = batch_size
        self._reader = Reader(dataset, schema)
        self._rules = rules
        self._repeat = repeat
        self._batches = self._start()

    def _start(self) -> Generator[Batch, None, None]:
        if self._repeat:
            return self._reader.forever(self.batch_size, seed=None)
        return self._reader.once(self.batch_size)

    def rewind(self) -> None:
        self.close()
        self._batches = self._start()

    def close(self) -> None:
        self._batches.close()

    def read(self) -> Batch | None:
        """Returns the next batch, or None at the end of data that doesn't repeat."""
        batch = next(self._batches, None)
        if batch is None:
            return None
        return replace(batch, sparse=tuple(map(self._rules.apply, batch.sparse, self._rules.key_spaces)))


def _warn_of_misread_data(dataset: Dataset, numbers: Sequence[str], rules: KeyRules) -> None:
    """Warns of weights, column types and ids that HugeCTR would ignore, misread or refuse."""
    if dataset.weight:
        warn_once(f"{dataset.source}: HugeCTR has no row weights, so column {dataset.weight!r} is ignored.")
    if dataset.negative_rate != 1:
        warn_once(
            f"{dataset.source} was made with --negative_rate, which a script's model doesn't correct for."
        )
    part = dataset.parts[0]
    key_bits = 64 if rules.i64 else 32
    types = {field.name: getattr(field.type, "value_type", field.type) for field in part.fields}
    others = [name for name in numbers if types[name] != pa.float32()]
    if others:
        warn_once(f"{part.path}, column {others[0]!r}: HugeCTR would misread {types[others[0]]} as float32.")
    integers = [name for name in dataset.categorical if pa.types.is_integer(types[name])]
    others = [name for name in integers if types[name].bit_width != key_bits]
    if others:
        warn_once(
            f"{part.path}, column {others[0]!r}: HugeCTR would refuse {types[others[0]]} keys with "
            f"i64_input_key={rules.i64}."
        )
    sized_columns = zip(dataset.categorical, rules.slot_sizes, strict=False)
    for part, (name, size) in itertools.product(dataset.parts, sized_columns):
        low, high = part.integer_ranges.get(name, (0, 0))
        if low < 0 or high >= size:
            warn_once(
                f"{part.path}, column {name!r}: ids run from {low} to {high}, "
                f"but slot_size_array gives {size}, so they stray into other columns' rows."
            )
            return
