"""What every engine does with a saved model."""

import itertools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.schema import Schema
from ctrforge.data.writer import ROW_GROUP_ROWS, regrouped, write_dataset
from ctrforge.io.paths import writing
from ctrforge.io.staging import replacing
from ctrforge.metrics.stream import Metrics, Scored
from ctrforge.metrics.tasks import measure

# Some four million rows: enough to make up for loading the model again.
GROUPS_STAGED = 128


class Scorer(ABC):
    """A model that can score rows. Scoring never changes it."""

    schema: Schema
    scratch_dir: Path | None = None

    @abstractmethod
    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        """Labels and scores for each row once, in the order of the files."""

    def score_tables(self, tables: Iterable[pa.Table], source: str, batch_size: int) -> Iterator[Scored]:
        """The same for rows with a dataset's columns. An engine that reads only files gets them in turns."""
        slots = tuple({slot.name: slot for slot in self.schema.slots}.values())  # two tables may share one
        schema, groups = replace(self.schema, sparse=(slots,)), regrouped(tables, ROW_GROUP_ROWS)
        parent = self.scratch_dir or Path(tempfile.gettempdir())
        for first in groups:
            with writing(parent), tempfile.TemporaryDirectory(prefix="ctrforge-", dir=parent) as folder:
                turn = itertools.chain([first], itertools.islice(groups, GROUPS_STAGED - 1))
                with replacing(Path(folder, "rows"), DATASET_FORMAT) as staging:
                    staging.commit(write_dataset(staging, turn, schema, None))
                yield from self.score(replace(Dataset.open(staging.root), source=Path(source)), batch_size)

    def close(self) -> None:
        """Frees what other processes hold of the model."""
        return None

    def measure(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Metrics:
        return measure(self.score(data, batch_size, max_batches), self.schema, str(data.source), data.rows)
