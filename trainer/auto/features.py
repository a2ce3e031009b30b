"""Chooses the validation split and the features, as settings of `preprocess`, and makes their datasets."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.decode import one_array
from ctrforge.data.parquet import open_parquet
from ctrforge.data.writer import write_dataset
from ctrforge.errors import DataError
from ctrforge.io.paths import local_path
from ctrforge.io.staging import replacing
from ctrforge.log import log, quiet
from preprocess import preprocess
from preprocess.job import planned_workflow
from preprocess.recipes import open_workflow
from preprocess.workflow.definition import Workflow
from preprocess.workflow.storage import read_workflow
from trainer.auto.crosses import Residuals, best_crosses
from trainer.auto.journal import Journal

# The search trains on at most this many rows. Only its winners train on all rows.
SEARCH_ROWS = 400_000
_VALID_FRACTION = 0.15
_FREQ_THRESHOLD = 3
# With its own embedding, a rarer value would let a model find the label that target encoding leaves out.
_FREQ_THRESHOLD_WITH_ENCODING = 50
_MAX_BUCKETED = 100
# A column with fewer values is learned as well from its embeddings alone.
_MIN_IDS_TO_ENCODE = 100
_MAX_ENCODED = 12
_MAX_CROSSES = 8
_ROWS_FOR_CROSSES = 200_000
_ROWS_TO_CHECK = 5_000_000


@dataclass(frozen=True)
class FeatureSet:
    """One choice of features: the settings of `preprocess`, and the folder of the datasets that they make."""

    name: str
    recipe: dict[str, Any]
    folder: str
    # The training rows that the search uses, which are all or a sample of them.
    search_data: str
    rows: int
    search_rows: int

    @property
    def train_data(self) -> str:
        return os.path.join(self.folder, "train")

    @property
    def valid_data(self) -> str:
        return os.path.join(self.folder, "valid")


def plain_features(given: dict[str, Any], journal: Journal) -> FeatureSet:
    """The user's features with quantile buckets, split by time if the log has one and no split is given."""
    plan = journal.once("plan", lambda: _plan(given))
    recipe = {**given, **plan["settings"]}
    if plan["time"] and "plain" not in journal.steps:
        try:
            features = _prepared("plain", {**recipe, "split_by": plan["time"]}, journal)
            log.info(f"validating on the latest rows by {plan['time']}")
            return features
        except DataError as error:
            log.info(f"validating on random rows, because a split by {plan['time']} failed: {error.cause}")
            journal.record("plan", {**plan, "time": None})
            return _prepared("plain", recipe, journal)
    return _prepared("plain", {**recipe, **({"split_by": plan["time"]} if plan["time"] else {})}, journal)


def _plan(given: dict[str, Any]) -> dict[str, Any]:
    """Infers the columns' roles. Returns further settings for `preprocess`, and any column to split by."""
    is_split = "valid" in given or "valid_fraction" in given
    settings: dict[str, Any] = {} if is_split else {"valid_fraction": _VALID_FRACTION}
    workflow, is_fitted = planned_workflow({**given, **settings})
    if workflow.task == "ranking" or len(workflow.labels) > 1:
        raise DataError("auto predicts one label, and does not rank.", "Use `ctrforge train`.")
    if not is_fitted:
        quantities = [name for name in workflow.chains if _is_quantity(workflow, name)][:_MAX_BUCKETED]
        settings["quantile_buckets"] = _added(given, "quantile_buckets", quantities)
        # A threshold would leave only the items without a click out of a sequence's vocabulary.
        if "workflow" not in given and not workflow.sequences:
            settings["freq_threshold"] = given.get("freq_threshold", _FREQ_THRESHOLD)
    times = [
        workflow.features[name].inputs[0]
        for name in sorted(
            workflow.date_parts,
            key=lambda name: (not name.endswith("_hour"), list(workflow.chains).index(name)),
        )
    ]
    time = next((name for name in times if name in workflow.input_columns), None)
    return {
        "settings": settings,
        "time": None if "valid" in given or "split_by" in given else time,
        "is_fitted": is_fitted,
    }


def _is_quantity(workflow: Workflow, name: str) -> bool:
    """Whether a feature is one continuous column. The items of a vector are left as they are."""
    is_own_column = workflow.features[name].inputs == (name,) and not name.endswith("]")
    return is_own_column and not workflow.is_categorical(name) and f"{name}_bucket" not in workflow.chains


def _added(recipe: dict[str, Any], flag: str, names: list[str]) -> list[str]:
    """A flag's given values followed by `names`, each once. Quotes keep a name with a comma whole."""
    listed = dict.fromkeys([*recipe.get(flag, ()), *names])
    return [f'"{name}"' if "," in name and not name.startswith('"') else name for name in listed]


def encoded_features(
    plain: FeatureSet, scores: Callable[[str, int], np.ndarray], journal: Journal
) -> FeatureSet | None:
    """The plain features with count and target encodings of large columns and of the best crosses.

    `scores(data, n)` gives a linear model's scores for a dataset's first n rows. Returns None if there is
    nothing to add.
    """
    if journal.steps["plan"]["is_fitted"]:
        return None
    encoded = journal.once("encodings", lambda: _choose_encodings(plain, scores))
    if not encoded:
        return None
    flags = {flag: _added(plain.recipe, flag, encoded) for flag in ("target_encoding", "count_encoding")}
    if Dataset.open(local_path(plain.train_data)).sequences:  # as in `_plan`, no threshold is added
        return _prepared("encoded", {**plain.recipe, **flags}, journal)
    threshold = max(plain.recipe.get("freq_threshold", 0), _FREQ_THRESHOLD_WITH_ENCODING)
    return _prepared("encoded", {**plain.recipe, **flags, "freq_threshold": threshold}, journal)


def _choose_encodings(plain: FeatureSet, scores: Callable[[str, int], np.ndarray]) -> list[str]:
    """The columns, and the crosses as `A:B`, whose counts and mean labels are worth trying as features."""
    fitted = read_workflow(open_workflow(local_path(plain.folder)))
    workflow = fitted.workflow
    # Each feature that is one column's category, with the name by which a flag means that category.
    columns = {
        name: name if name in workflow.date_parts else workflow.features[name].inputs[0]
        for name in fitted.vocabularies
        if name not in fitted.lists and len(workflow.features[name].inputs) == 1
    }
    sizes = {name: fitted.cardinality(name) or 0 for name in columns}
    large = [
        name for name in sorted(sizes, key=lambda name: -sizes[name]) if sizes[name] >= _MIN_IDS_TO_ENCODE
    ]

    (label,) = workflow.labels

    def residuals(data: str) -> Residuals:
        rows = pa.concat_tables(
            _first_rows(Dataset.open(local_path(data)), _ROWS_FOR_CROSSES, [*columns, label])
        )
        labels = rows[label].to_numpy()
        predicted = scores(data, len(rows)).astype(np.float64)
        ids = {columns[name]: one_array(rows, name).to_numpy() for name in columns}
        if workflow.task == "regression":
            return Residuals(ids, (labels - predicted) / (labels.std() or 1), np.ones(len(rows)))
        return Residuals(ids, labels - predicted, predicted * (1 - predicted))

    train, valid = residuals(plain.search_data), residuals(plain.valid_data)
    crosses = best_crosses(train, valid, [columns[name] for name in large], _MAX_CROSSES)
    return [*(columns[name] for name in large[:_MAX_ENCODED]), *map(":".join, crosses)]


def _prepared(name: str, recipe: dict[str, Any], journal: Journal) -> FeatureSet:
    """Runs `preprocess` with these settings unless the journal says that it has run."""
    folder = journal.work(name)
    sample = os.path.join(folder, "sample")

    def run() -> dict[str, int]:
        with quiet(keeps_warnings=name == "plain"):
            rows = preprocess(**recipe, output=folder)["train_rows"]
        _check_has_both_classes(folder)
        if rows > SEARCH_ROWS:
            _write_sample(Dataset.open(local_path(os.path.join(folder, "train"))), sample)
        return {"rows": rows, "search_rows": min(rows, SEARCH_ROWS)}

    sizes = journal.once(name, run)
    search_data = sample if sizes["rows"] > sizes["search_rows"] else os.path.join(folder, "train")
    return FeatureSet(name, recipe, folder, search_data, **sizes)


def _check_has_both_classes(folder: str) -> None:
    """Refuses a split that leaves the training or the validation rows of a binary label with one class."""
    counts = []
    for name in ("train", "valid"):
        data = Dataset.open(local_path(os.path.join(folder, name)))
        if data.schema().task != "binary":
            return
        labels = [
            rows.column(0).to_numpy() for rows in _first_rows(data, _ROWS_TO_CHECK, [*data.schema().labels])
        ]
        counts.append((int(sum(each.sum() for each in labels)), sum(map(len, labels))))
    if any(positives in (0, rows) for positives, rows in counts):
        found = "{:,} of {:,} training rows, and in {:,} of {:,} validation rows".format(
            *counts[0], *counts[1]
        )
        raise DataError(
            f"the label is 1 in {found}, but each side needs both 0 and 1.",
            "Check --label and --positive, give more rows, or split with --valid or --valid_fraction.",
        )


def _write_sample(data: Dataset, location: str) -> None:
    """Writes a shuffled dataset's first rows as a dataset of the same workflow."""
    schema = replace(data.schema(), weight=data.weight)
    with replacing(local_path(location), DATASET_FORMAT) as staging:
        rows = _first_rows(data, SEARCH_ROWS, schema.columns)
        rate = data.negative_rate if data.negative_rate != 1 else None
        staging.commit(write_dataset(staging, rows, schema, data.provenance.fingerprint, None, (), rate))


def _first_rows(data: Dataset, count: int, columns: list[str]) -> Iterator[pa.Table]:
    for part in data.parts:
        with open_parquet(part.path) as file:
            for number in range(file.num_row_groups):
                rows = file.read_row_group(number, columns).slice(0, count)
                yield rows
                count -= len(rows)
                if not count:
                    return
