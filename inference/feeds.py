"""A model with the rows to score: a dataset's, or raw ones put through the model's own workflow."""

import collections
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import Dataset
from ctrforge.data.file_list import is_dataset
from ctrforge.data.parquet import open_parquet
from ctrforge.engines.scorer import Scorer
from ctrforge.environment import usable_cores
from ctrforge.errors import DataError, SettingsError
from ctrforge.metrics.stream import Scored, finite
from ctrforge.store.bare_model import BareModel
from ctrforge.store.model import MODEL_FORMAT, Model, SavedModel
from ctrforge.store.paths import local_path, writing
from inference.settings import ScoringSettings
from inference.unseen import Unseen
from preprocess.block import find_columns, matches
from preprocess.fitted import FittedWorkflow
from preprocess.memory import Budget
from preprocess.ncf import candidate_sources
from preprocess.rows import Preparation, Rows, reading_for
from preprocess.sources import Source, as_sources, column_names
from preprocess.storage import WORKFLOW_FORMAT, read_workflow
from preprocess.transforming import transformed
from preprocess.workers import Workers
from preprocess.workflow import one_character

_PIECE_ROWS = 16_384


@dataclass(frozen=True)
class Piece:
    """Consecutive rows. `columns` are the further ones that were asked for."""

    labels: np.ndarray
    scores: np.ndarray
    columns: dict[str, pa.ChunkedArray]


def workflow_of(model: Model) -> FittedWorkflow | None:
    if isinstance(model, SavedModel) and model.has_workflow:
        return read_workflow(model.workflow_folder(WORKFLOW_FORMAT))
    return None


def without_workflow(root: Path, model: Model | None) -> str:
    return f"{root} has no {'workflow' if model else MODEL_FORMAT.manifest_name} for raw rows."


class Feed(ABC):
    """`unseen` and `skipped` describe the latest pass."""

    is_raw: bool
    files: Sequence[Path] = ()
    skipped = 0

    def __init__(self, model: Model, fitted: FittedWorkflow | None, name: str) -> None:
        self.model, self.fitted, self.name = model, fitted, name
        self.unseen = Unseen(model, fitted)

    def scored(self, scorer: Scorer, batch_size: int, columns: Sequence[str] = ()) -> Iterator[Piece]:
        """Every row once, in order."""
        self.unseen = Unseen(self.model, self.fitted)
        stream, tables = self._pass(scorer, batch_size, columns)
        ahead: list[pa.Table] = []
        for labels, scores in _gathered(finite(stream, self.name)):
            while columns and sum(map(len, ahead)) < len(scores):
                ahead.append(next(tables).rename_columns(columns))
            table = pa.concat_tables(ahead) if columns else pa.table({})
            ahead = [table.slice(len(scores))]
            yield Piece(labels, scores, {name: table[name][: len(scores)] for name in columns})
        collections.deque(tables, maxlen=0)

    @abstractmethod
    def _pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        """The scores, and the further columns of at least the rows that have been scored."""


def _gathered(stream: Iterable[Scored]) -> Iterator[Scored]:
    """So that a small batch size doesn't slow all that follows."""
    held: list[Scored] = []
    rows = 0
    for scored in stream:
        held.append(scored)
        if (rows := rows + len(scored[0])) >= _PIECE_ROWS:
            yield _joined(held)
            held, rows = [], 0
    if held:
        yield _joined(held)


def _joined(parts: Sequence[Scored]) -> Scored:
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


class DatasetFeed(Feed):
    is_raw = False

    def __init__(self, model: Model, data: Dataset) -> None:
        model.provenance.check_same(data.provenance, f"the model in {model.root}", str(data.source))
        super().__init__(model, workflow_of(model), str(data.source))
        self.data, self.files = data, [part.path for part in data.parts]

    def _pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        chosen = [self._own_names(part.columns, columns) for part in self.data.parts]

        def tables() -> Iterator[pa.Table]:
            fields = None
            for part, names in zip(self.data.parts, chosen, strict=True):
                if not (read := list(dict.fromkeys([*names, *self.unseen.columns]))):
                    return
                with open_parquet(part.path, buffer_size=1 << 16) as file:
                    for rows in file.iter_batches(_PIECE_ROWS, columns=read, use_threads=False):
                        self.unseen.add(table := pa.Table.from_batches([rows]))
                        table = table.select(names).rename_columns(columns)
                        fields = fields or table.schema
                        yield table.cast(fields)

        return scorer.score(self.data, batch_size), tables()

    def _own_names(self, found: Sequence[str], columns: Sequence[str]) -> list[str]:
        try:
            return [found[find_columns(found, [name], self.name)[0]] for name in columns]
        except DataError as error:
            cause = str(error).rpartition(" Rename")[0]
            raise DataError(f"{cause} Give the raw files, or preprocess with --keep_columns.") from None


class RawFeed(Feed):
    is_raw = True

    def __init__(
        self,
        model: Model,
        fitted: FittedWorkflow,
        sources: Sequence[Source],
        settings: ScoringSettings,
        labelled: bool,
    ) -> None:
        self._sources, self._settings, self._labelled = sources, settings, labelled
        self._workflow = fitted.workflow._changed(decimal=settings.decimal or fitted.workflow._decimal)
        self._fitted = fitted
        names = list(dict.fromkeys(source.name for source in sources))
        super().__init__(model, fitted, names[0] + (f" and {len(names) - 1} more" if names[1:] else ""))

    def _pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        rows, kept = self._rows(columns)
        waiting: collections.deque[pa.Table] = collections.deque()

        def tables() -> Generator[pa.Table, None, None]:
            for table in self._transformed(rows):
                self.unseen.add(table)
                if kept:
                    waiting.append(table.select(kept))
                for label in () if self._labelled else self.model.schema.labels:
                    if label in table.column_names:  # kept
                        table = table.drop_columns([label])
                    table = table.append_column(label, pa.array(np.zeros(len(table), np.float32)))
                yield table.select(self.model.schema.columns)
            self.skipped = rows.notes.skipped

        def scored() -> Iterator[Scored]:
            with closing(tables()) as stream:
                yield from scorer.score_tables(stream, self.name, batch_size)

        return scored(), iter(lambda: waiting.popleft() if waiting else None, None)

    def _rows(self, columns: Sequence[str]) -> tuple[Rows, list[str]]:
        """And what their tables call `columns`. One that has a role is read again, to keep it untouched."""
        roles = {
            name.strip().casefold(): name for name in self._workflow._for_scoring(self._labelled)._columns
        }
        kept, copies = [], {}
        for name in columns:
            role = name if name in roles.values() else roles.get(name.strip().casefold())
            kept.append(f"{name} (as written)" if role else name)
            copies.update({kept[-1]: role} if role else {})
        settings, workflow = self._settings, self._workflow._for_scoring(self._labelled, kept)
        reading = replace(
            reading_for(workflow, settings.on_bad_rows == "skip"),
            # Rows are grouped by what a value means, and passed on as it is written.
            untouched=() if self._labelled else kept,
            names=settings.names or workflow._names,
            separator=one_character(settings.separator) or workflow._separator,
            copies=copies,
            unneeded_labels=() if self._labelled else self._workflow._labels,
        )
        workers = Workers(Budget.of(None, usable_cores()).workers)
        return Rows(self._sources, Preparation(reading, workflow), workers), kept

    def _transformed(self, rows: Rows) -> Iterator[pa.Table]:
        fitted = replace(self._fitted, workflow=rows.preparation.workflow or self._workflow)
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ctrforge-") as scratch:
            yield from transformed(fitted, rows, Budget.of(None, usable_cores()), Path(scratch))


def open_feed(model_dir: str, settings: ScoringSettings, labelled: bool) -> Feed:
    root = local_path(model_dir)
    saved = SavedModel.find(root)
    if (path := _dataset_path(settings.data)) is not None:
        if flags := settings.raw_only_flags:
            raise SettingsError(f"{flags[0]} applies to raw files, and {path} is a dataset. Leave it out.")
        data = Dataset.open(path)
        return DatasetFeed(saved or BareModel(root, data, settings.slot_size_array), data)
    if saved is None or (fitted := workflow_of(saved)) is None:
        raise DataError(f"{without_workflow(root, saved)} Give a dataset's folder or file list.")
    sources = as_sources(list(settings.data), "data")
    files = [source.content for source in sources if isinstance(source.content, Path)]
    if labelled and saved.schema.task == "ranking" and not _has_labels(sources, fitted, settings):
        if flags := settings.raw_only_flags:
            raise SettingsError(f"{flags[0]} does not apply to lists of held-out items. Leave it out.")
        sources = candidate_sources(list(settings.data), fitted.workflow)
    feed = RawFeed(saved, fitted, sources, settings, labelled)
    feed.files = files
    return feed


def _has_labels(sources: Sequence[Source], fitted: FittedWorkflow, settings: ScoringSettings) -> bool:
    reading = replace(reading_for(fitted.workflow), separator=one_character(settings.separator))
    try:
        found = settings.names or column_names(sources, reading)
    except DataError:  # not a table
        return False
    return bool(matches(found, fitted.workflow._labels[0]))


def check_slot_sizes(settings: ScoringSettings, models: Iterable[Model]) -> None:
    """They are for a bare model. Without one, they may only repeat what is recorded."""
    first, *_ = models = list(models)
    sizes = list(settings.slot_size_array)
    is_needed = any(isinstance(model, BareModel) for model in models)
    if sizes and not is_needed and sizes != [slot.size for slot in first.schema.slots]:
        raise SettingsError(
            f"--slot_size_array differs from the sizes recorded in {first.root}. Leave it out."
        )


def _dataset_path(data: Sequence[Any]) -> Path | None:
    paths = [local_path(item) for item in data if isinstance(item, str | os.PathLike)]
    datasets = [path for path in paths if os.path.exists(path) and is_dataset(path)]
    if datasets and len(data) > 1:
        raise SettingsError(f"--data takes one dataset or several raw files, and {datasets[0]} is a dataset.")
    for path in paths:
        if not os.path.exists(path) and is_dataset(path):
            raise DataError(f"{path} does not exist. Give raw files, or a dataset's folder or file list.")
    return next(iter(datasets), None)
