"""Scores raw rows, transforming them with the model's workflow and the same code as preprocessing."""

import collections
import tempfile
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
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
from preprocess.execution.transformation import Transformation
from preprocess.execution.weighting import with_weight_if_present
from preprocess.execution.workers import Workers
from preprocess.memory import Budget
from preprocess.readers.block import EMPTY_ROWS, ReadOptions
from preprocess.readers.headers import parts_of_table, whole_names
from preprocess.readers.sources import Source, log_files_read
from preprocess.workflow.definition import Workflow, parse_separator
from preprocess.workflow.fitted import FittedWorkflow


class RawFeed(Feed):
    """A feed of raw files or DataFrames, which are transformed with the model's workflow as they are read.

    A caller that scores many inputs can pass a `transformation`, whose vocabulary indexes are then reused.
    With `features`, only those are made, and the rows need only their columns.
    """

    is_raw = True

    def __init__(
        self,
        model: Model,
        fitted: FittedWorkflow,
        sources: Sequence[Source],
        settings: ScoringSettings,
        labelled: bool,
        transformation: Transformation | None = None,
        features: Collection[str] | None = None,
    ) -> None:
        self._settings = settings
        self._labelled = labelled
        self._workflow = fitted.workflow.with_changes(decimal=settings.decimal or fitted.workflow.decimal)
        if features is not None:
            fitted = replace(fitted, workflow=self._workflow).with_only(features)
            self._workflow = fitted.workflow
        self._fitted = fitted
        self._transformation = transformation
        self._sources = parts_of_table(sources, self._read_options(self._workflow.for_scoring(labelled)))
        if labelled:
            layout = settings.names, parse_separator(settings.separator)
            self._workflow = with_weight_if_present(self._workflow, self._sources, *layout)
            self.weight = self._workflow.weight
        self._options = self._read_options(self._workflow.for_scoring(labelled))
        self._has_logged_files = False
        # After a pass: the workflow's optional columns for which no row had a value.
        self.absent: set[str] = set()
        names = list(dict.fromkeys(source.name for source in self._sources))
        super().__init__(model, fitted, names[0] + (f" and {len(names) - 1} more" if names[1:] else ""))

    def whole_names(self, names: Sequence[str]) -> list[str]:
        return whole_names(names, self._sources, self._options)

    def _score_pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        dataset, kept = self._raw_dataset(columns)
        made = {*self._workflow.features, *self.model.schema.labels}
        inputs = [name for name in self.model.schema.columns if name in made]
        waiting: collections.deque[pa.Table] = collections.deque()

        def tables() -> Generator[pa.Table, None, None]:
            stream = self._transformed(dataset)
            if self._labelled and self.model.schema.task == "ranking":
                stream = self._check_candidate_order(stream)
            for table in stream:
                self.unseen.add(table)
                if self.observer:
                    self.observer(table)
                if kept:
                    waiting.append(table.select(kept))
                if not self._labelled:
                    table = with_zero_labels(table, self.model.schema.labels)
                yield table.select(inputs)
            self.skipped = dataset.stats.skipped
            blank = (
                name for name in self._workflow.date_parts if not dataset.stats.counters[name, "present"]
            )
            times = {self._workflow.features[name].inputs[0] for name in blank}
            self.absent = times.intersection(self._workflow.optional_columns)
            if not self._has_logged_files:
                self._has_logged_files = True
                log_files_read(self._sources, dataset.stats.rows)
            if empty := dataset.stats.counters[EMPTY_ROWS]:
                log.warning(f"{self.name}: lines with only separators were scored as rows: {empty:,}.")

        def scored() -> Iterator[Scored]:
            with closing(tables()) as stream:
                yield from scorer.score_tables(stream, self.name, batch_size)

        return scored(), iter(lambda: waiting.popleft() if waiting else None, None)

    def _raw_dataset(self, columns: Sequence[str]) -> tuple[RawDataset, list[str]]:
        """The raw dataset to score, and the names under which its tables hold the extra `columns`.

        An extra column that is also a feature or label is read twice, so that one copy stays untransformed.
        """
        scoring = self._workflow.for_scoring(self._labelled)
        joined = [name for side in scoring.tables for name in side.table.column_names]
        used = {name.strip().casefold(): name for name in (*scoring.outputs, *scoring.columns, *joined)}
        kept = []
        copies = {}
        for name in columns:
            source_column = name if name in used.values() else used.get(name.strip().casefold())
            if source_column and name != self.weight:
                kept.append(f"{name} (as written)")
                copies[kept[-1]] = source_column
            else:
                kept.append(name)
        workflow = self._workflow.for_scoring(self._labelled, [name for name in kept if name != self.weight])
        workflow.kept_from_tables = {name: column for name, column in copies.items() if column in joined}
        options = replace(self._read_options(workflow), copies=copies)
        workers = Workers(Budget.of(None, usable_cores()).workers)
        return RawDataset(self._sources, BlockParser(options, workflow), workers), kept

    def _read_options(self, workflow: Workflow) -> ReadOptions:
        settings = self._settings
        not_for_scoring = (*self._workflow.labels, *self._workflow.weight_columns)
        return replace(
            read_options_for(workflow, settings.on_bad_rows == "skip"),
            # `evaluate` groups rows by these columns, so "NA" must count as missing. `predict` copies it.
            untouched=() if self._labelled else workflow.kept_columns,
            names=settings.names or workflow.header_names,
            renames=bool(settings.names),
            separator=parse_separator(settings.separator) or workflow.separator,
            is_unlabelled=not self._labelled,
            optional=() if self._labelled or settings.names else not_for_scoring,
        )

    def _transformed(self, dataset: RawDataset) -> Iterator[pa.Table]:
        """Yields the dataset's rows after the model's workflow has transformed them."""
        fitted = replace(self._fitted, workflow=dataset.parser.workflow or self._workflow)
        if self._transformation:
            transformation = replace(self._transformation, workflow=fitted.workflow)
            yield from dataset.map(Transformation.transform, transformation)
            return
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ctrforge-") as scratch:
            yield from transformed(fitted, dataset, Budget.of(None, usable_cores()), Path(scratch))

    def _check_candidate_order(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Passes ranking data through, checking that each user's rows begin with the held-out item.

        In any other order, the rows would give a meaningless hit rate.
        """
        user = self._fitted.schema.slots[0].name
        label = self._workflow.labels[0]
        last_user = -1
        first_row = 1
        for table in tables:
            users = np.r_[last_user, table[user].to_numpy()]
            starts_user = np.diff(users) != 0
            row = first_true(starts_user & (table[label].to_numpy() == 0))
            if row is not None:
                problem = (
                    "a user's rows must begin with label 1. Follow each held-out item with its negatives."
                )
                raise Origin(self.name, first_row).error(label, problem, row)
            last_user = users[-1]
            first_row += len(table)
            yield table


def with_zero_labels(table: pa.Table, labels: Sequence[str]) -> pa.Table:
    """Sets the label columns to zeros, because the scorers need labels even when there are none."""
    for label in labels:
        if label in table.column_names:  # a kept column with the label's name
            table = table.drop_columns([label])
        table = table.append_column(label, pa.array(np.zeros(len(table), np.float32)))
    return table
