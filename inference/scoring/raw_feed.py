"""Raw rows, put through the workflow that a model was trained with, by the code that made its data."""

import collections
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, first_true
from ctrforge.engines.scorer import Scorer
from ctrforge.io.paths import writing
from ctrforge.log import log
from ctrforge.metrics.stream import Scored
from ctrforge.runtime.environment import usable_cores
from ctrforge.store.model import Model
from inference.scoring.feeds import Feed
from inference.settings import ScoringSettings
from preprocess.execution.raw_dataset import BlockParser, RawDataset, read_options_for
from preprocess.execution.transform import transformed
from preprocess.execution.workers import Workers
from preprocess.memory import Budget
from preprocess.readers.block import EMPTY_ROWS
from preprocess.readers.sources import Source
from preprocess.workflow.definition import one_character
from preprocess.workflow.fitted import FittedWorkflow, Transformation


class RawFeed(Feed):
    """`work` has the vocabularies' indexes, if they are kept from one feed to the next."""

    is_raw = True

    def __init__(
        self,
        model: Model,
        fitted: FittedWorkflow,
        sources: Sequence[Source],
        settings: ScoringSettings,
        labelled: bool,
        work: Transformation | None = None,
    ) -> None:
        self._sources, self._settings, self._labelled = sources, settings, labelled
        self._workflow = fitted.workflow.with_changes(decimal=settings.decimal or fitted.workflow.decimal)
        self._fitted, self._work = fitted, work
        names = list(dict.fromkeys(source.name for source in sources))
        super().__init__(model, fitted, names[0] + (f" and {len(names) - 1} more" if names[1:] else ""))

    def _pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        rows, kept = self._rows(columns)
        waiting: collections.deque[pa.Table] = collections.deque()

        def tables() -> Generator[pa.Table, None, None]:
            stream = self._transformed(rows)
            is_ranked = self._labelled and self.model.schema.task == "ranking"
            for table in self._in_lists(stream) if is_ranked else stream:
                self.unseen.add(table)
                if kept:
                    waiting.append(table.select(kept))
                for label in () if self._labelled else self.model.schema.labels:
                    if label in table.column_names:  # kept
                        table = table.drop_columns([label])
                    table = table.append_column(label, pa.array(np.zeros(len(table), np.float32)))
                yield table.select(self.model.schema.columns)
            self.skipped = rows.stats.skipped
            if empty := rows.stats.counters[EMPTY_ROWS]:
                log.warning(f"{self.name}: lines with only separators were scored as rows: {empty:,}.")

        def scored() -> Iterator[Scored]:
            with closing(tables()) as stream:
                yield from scorer.score_tables(stream, self.name, batch_size)

        return scored(), iter(lambda: waiting.popleft() if waiting else None, None)

    def _rows(self, columns: Sequence[str]) -> tuple[RawDataset, list[str]]:
        """And what their tables call `columns`. One that has a role is read again, to keep it untouched."""
        roles = {name.strip().casefold(): name for name in self._workflow.for_scoring(self._labelled).columns}
        kept, copies = [], {}
        for name in columns:
            role = name if name in roles.values() else roles.get(name.strip().casefold())
            kept.append(f"{name} (as written)" if role else name)
            copies.update({kept[-1]: role} if role else {})
        settings, workflow = self._settings, self._workflow.for_scoring(self._labelled, kept)
        reading = replace(
            read_options_for(workflow, settings.on_bad_rows == "skip"),
            # Rows are grouped by what a value means, and passed on as it is written.
            untouched=() if self._labelled else kept,
            names=settings.names or workflow.header_names,
            separator=one_character(settings.separator) or workflow.separator,
            copies=copies,
            is_unlabelled=not self._labelled,
            optional=() if self._labelled or settings.names else self._workflow.labels,
        )
        workers = Workers(Budget.of(None, usable_cores()).workers)
        return RawDataset(self._sources, BlockParser(reading, workflow), workers), kept

    def _transformed(self, rows: RawDataset) -> Iterator[pa.Table]:
        fitted = replace(self._fitted, workflow=rows.parser.workflow or self._workflow)
        if self._work:
            yield from rows.map(Transformation.transform, replace(self._work, workflow=fitted.workflow))
            return
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ctrforge-") as scratch:
            yield from transformed(fitted, rows, Budget.of(None, usable_cores()), Path(scratch))

    def _in_lists(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """In any other order, the rows would give a hit rate that means nothing."""
        user, label = self._fitted.schema.slots[0].name, self._workflow.labels[0]
        last_user, first = -1, 1
        for table in tables:
            users = np.r_[last_user, table[user].to_numpy()]
            if (row := first_true((np.diff(users) != 0) & (table[label].to_numpy() == 0))) is not None:
                problem = (
                    "a user's rows must begin with label 1. Follow each held-out item with its negatives."
                )
                raise Origin(self.name, first).error(label, problem, row)
            last_user, first = users[-1], first + len(table)
            yield table
