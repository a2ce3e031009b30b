"""The interface for scoring rows with a saved model, which both engines implement."""

import itertools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import ROW_GROUP_ROWS, regrouped, write_dataset
from ctrforge.engines.validation import measure_dataset
from ctrforge.io.paths import writing
from ctrforge.io.staging import replacing
from ctrforge.metrics.stream import Metrics, Scored

# Row groups in one temporary dataset. About four million rows make up for loading the model again.
GROUPS_STAGED = 128


class Scorer(ABC):
    """A loaded model that scores rows. Scoring never changes the model."""

    schema: Schema
    scratch_dir: Path | None = None

    @abstractmethod
    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        """Yields labels and scores, batch by batch, for every row of the dataset in file order."""

    def score_tables(self, tables: Iterable[pa.Table], source: str, batch_size: int) -> Iterator[Scored]:
        """Yields labels and scores for Arrow tables that have a dataset's columns.

        This default is for an engine that reads only files: it writes the rows to temporary datasets.
        `source` names the rows in error messages.
        """
        # Each column is written once and whole, however many tables and positions read it.
        slots = {slot.name: Slot(slot.name, slot.size, slot.is_list) for slot in self.schema.slots}
        schema = replace(self.schema, sparse=(tuple(slots.values()),), lengths=())
        only_counted = [name for name in self.schema.lengths if name not in slots]
        groups = regrouped(tables, ROW_GROUP_ROWS)
        parent = self.scratch_dir or Path(tempfile.gettempdir())
        for first in groups:
            with writing(parent), tempfile.TemporaryDirectory(prefix="ctrforge-", dir=parent) as folder:
                staged = itertools.chain([first], itertools.islice(groups, GROUPS_STAGED - 1))
                with replacing(Path(folder, "rows"), DATASET_FORMAT) as staging:
                    staging.commit(write_dataset(staging, staged, schema, None, kept=only_counted))
                yield from self.score(replace(Dataset.open(staging.root), source=Path(source)), batch_size)

    def close(self) -> None:
        """Frees the parts of the model that other processes hold."""
        return None

    def measure(
        self, data: Dataset, batch_size: int, max_batches: int | None = None, groups: np.ndarray | None = None
    ) -> Metrics:
        """Scores the dataset, and returns its task's metrics. With each row's group, it adds group AUC."""
        return measure_dataset(self.score(data, batch_size, max_batches), self.schema, data, groups)
