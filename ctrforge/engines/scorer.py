"""What every engine does with a saved model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.metrics.stream import Metrics, Scored
from ctrforge.metrics.tasks import measure


class Scorer(ABC):
    """A model that can score rows. Scoring never changes it."""

    schema: Schema

    @abstractmethod
    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        """Labels and scores for each row once, in the order of the files."""

    def measure(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Metrics:
        return measure(self.score(data, batch_size, max_batches), self.schema, str(data.source), data.rows)
