"""Collects the weights of the evaluated rows."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, decode_weights
from ctrforge.data.weights import zero_weights_error
from ctrforge.metrics.spool import Spool


class WeightColumn:
    """The input's column of row weights, which it takes in chunks, checks, and keeps on disk."""

    def __init__(self, column: str, source: str) -> None:
        self.column = column
        self.spool = Spool(np.float32)
        self._source = source

    def add(self, columns: Mapping[str, pa.ChunkedArray]) -> None:
        """Adds the next rows, given the extra columns of a scored chunk."""
        table = pa.table({self.column: columns[self.column]})
        self.spool.add(decode_weights(table, self.column, Origin(self._source, len(self.spool) + 1)))

    def checked(self) -> Spool:
        """The weights of all rows. Raises if none is above 0."""
        if not any(chunk.any() for chunk in self.spool):
            raise zero_weights_error(self._source, self.column)
        return self.spool
