"""A workflow with its statistics: fitting it, and applying it to blocks of raw rows."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, check_labels, first_true
from ctrforge.data.schema import Schema, Slot
from ctrforge.errors import listing
from ctrforge.log import log
from preprocess.doubts import Doubts
from preprocess.operators import LearningOperator, Statistic
from preprocess.sources import Block, Source, read_blocks
from preprocess.statistics import Vocabulary
from preprocess.values import BadValueError, as_labels, as_numbers
from preprocess.workflow import Workflow


@contextlib.contextmanager
def _blaming(origin: Origin, column: str) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise origin.fault(column, error.problem, error.row) from None


@dataclass(frozen=True)
class FittedWorkflow:
    workflow: Workflow
    # By column and position in its chain.
    statistics: dict[tuple[str, int], Statistic]

    @classmethod
    def fit(cls, workflow: Workflow, sources: Sequence[Source], pool: Executor) -> "FittedWorkflow":
        """One pass over the data, and one more for each further learning operator in a chain."""
        fitted = cls(workflow, {})
        while pending := fitted._unfitted():
            accumulators = {name: operator._start() for name, (_, operator) in pending.items()}
            for block in fitted._blocks(sources):
                fitted._labels(block)  # a bad label should not wait for the second pass
                list(
                    pool.map(
                        partial(fitted._observe, block), pending, pending.values(), accumulators.values()
                    )
                )
            origin = Origin(listing(source.name for source in sources))
            for name, (position, operator) in pending.items():
                with _blaming(origin, name):
                    fitted.statistics[name, position] = operator._finish(accumulators.pop(name))
        return fitted

    @property
    def schema(self) -> Schema:
        slots, dense = [], []
        for name in self.workflow._chains:
            if vocabulary := self.vocabulary(name):
                slots.append(Slot(name, vocabulary.cardinality))
            else:
                dense.append(name)
        return Schema(self.workflow._labels, tuple(dense), (tuple(slots),))

    def vocabulary(self, name: str) -> Vocabulary | None:
        statistic = self.statistics.get((name, len(self.workflow._chains[name]) - 1))
        return statistic if isinstance(statistic, Vocabulary) else None

    def transform(self, sources: Sequence[Source], pool: Executor) -> Iterator[pa.Table]:
        names = self.workflow._chains
        doubts = Doubts(self.schema)
        for block in self._blocks(sources):
            features = dict(zip(names, pool.map(partial(self._feature, block), names), strict=True))
            doubts.observe(block.table, features)
            yield pa.table({**features, **self._labels(block)})
        for doubt in doubts:
            log.warning("%s: %s", listing(source.name for source in sources), doubt)

    def _blocks(self, sources: Sequence[Source]) -> Iterator[Block]:
        return read_blocks(sources, self.workflow._columns, self.workflow._names)

    def _unfitted(self) -> dict[str, tuple[int, LearningOperator]]:
        """Each chain's first operator that has yet to learn."""
        pending: dict[str, tuple[int, LearningOperator]] = {}
        for name, chain in self.workflow._chains.items():
            for position, operator in enumerate(chain):
                if isinstance(operator, LearningOperator) and (name, position) not in self.statistics:
                    pending.setdefault(name, (position, operator))
        return pending

    def _observe(
        self, block: Block, name: str, learner: tuple[int, LearningOperator], accumulator: Any
    ) -> None:
        position, operator = learner
        with _blaming(block.origin, name):
            operator._observe(accumulator, self._through(block, name, position))

    def _through(self, block: Block, name: str, stop: int | None = None) -> pa.Array:
        column = block.table[name].combine_chunks()
        for position, operator in enumerate(self.workflow._chains[name][:stop]):
            column = pa.array(operator._apply(column, self.statistics.get((name, position))))
        return column

    def _feature(self, block: Block, name: str) -> pa.Array:
        with _blaming(block.origin, name):
            column = self._through(block, name)
            if self.vocabulary(name):
                return column
            values = as_numbers(column)
            if (row := first_true(np.isnan(values))) is not None:
                raise BadValueError("the value is missing. Add FillMissing() to the column's operators.", row)
            if (row := first_true(np.abs(values) > np.finfo(np.float32).max)) is not None:
                raise BadValueError(f"{values[row]:g} is too large for float32. Add Clip or LogOp.", row)
            return pa.array(values.astype(np.float32))

    def _labels(self, block: Block) -> dict[str, np.ndarray]:
        labels = {}
        for name in self.workflow._labels:
            with _blaming(block.origin, name):
                values = as_labels(block.table[name].combine_chunks())
            check_labels(values, name, block.origin)
            labels[name] = values.astype(np.float32)
        return labels
