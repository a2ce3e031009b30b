"""Reads batches from a source in any of HugeCTR's formats."""

from ctrforge.compat.readers.norm import NormFiles
from ctrforge.compat.readers.options import ReaderOptions
from ctrforge.compat.readers.parquet import ParquetFiles
from ctrforge.compat.readers.raw import RawFile
from ctrforge.data.batch import Batch
from ctrforge.graph.graph import DataLayer

_SOURCES: dict[str, type[ParquetFiles | NormFiles | RawFile]] = {
    "Parquet": ParquetFiles,
    "Norm": NormFiles,
    "Raw": RawFile,
    "RawAsync": RawFile,
}


class BatchReader:
    """Reads batches with the keys of each of `data`'s sparse inputs. With `repeat`, the data never ends."""

    def __init__(
        self, location: str, data: DataLayer, options: ReaderOptions, batch_size: int, repeat: bool
    ) -> None:
        self._source = _SOURCES[options.format](location, data, options)
        self.rows = self._source.rows
        self._batch_size = batch_size
        self._repeat = repeat
        self._batches = self._source.batches(batch_size, repeat)

    def rewind(self) -> None:
        self.close()
        self._batches = self._source.batches(self._batch_size, self._repeat)

    def close(self) -> None:
        self._batches.close()

    def read(self) -> Batch | None:
        """Returns the next batch, or None at the end of data that doesn't repeat."""
        return next(self._batches, None)
