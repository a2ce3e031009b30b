"""Reads several datasets of one lineage as one, such as the last days of a log.

A lineage is a workflow together with those that `ctrforge preprocess --extend` made from it, one by one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import first_true, is_list
from ctrforge.data.parquet import open_parquet
from ctrforge.data.reused_ids import ids_reused_since
from ctrforge.data.schema import Provenance
from ctrforge.errors import DataError, WorkflowMismatchError, listing


@dataclass(frozen=True)
class JoinedDataset(Dataset):
    """The rows of all `members`, in that order. Its source, folder and provenance are the newest member's."""

    members: tuple[Dataset, ...]

    @property
    def missing_labels(self) -> Mapping[str, Mapping[str, Any]]:
        """Each label's record is that of the last member that lacks the label in some rows."""
        return {name: each for member in self.members for name, each in member.missing_labels.items()}

    def max_keys(self, column: str) -> int:
        return max(member.max_keys(column) for member in self.members)


def join_datasets(members: Sequence[Dataset]) -> Dataset:
    """Joins datasets of one lineage, so that all their ids mean what they mean in the newest workflow."""
    if len(members) == 1:
        return members[0]
    _check_distinct(members)
    by_name = {str(member.source): member for member in members}
    newest = by_name[newest_of_lineage({name: member.provenance for name, member in by_name.items()})]
    for member in members:
        _check_same_columns(member, newest)
        _check_no_reused_ids(member, newest)
    parts = tuple(part for member in members for part in member.parts)
    values = {field.name: getattr(newest, field.name) for field in fields(Dataset)}
    return JoinedDataset(**{**values, "parts": parts}, members=tuple(members))


def newest_of_lineage(provenances: Mapping[str, Provenance]) -> str:
    """The name of the dataset whose workflow extends all the others'. Raises if there is no such dataset."""
    name = max(reversed(list(provenances)), key=lambda name: len(provenances[name].lineage))
    newest = provenances[name]
    for other_name, other in provenances.items():
        if other.fingerprint in newest.lineage:
            continue
        try:
            newest.check_same(other, name, other_name)
        except WorkflowMismatchError:
            raise WorkflowMismatchError(
                f"{other_name} and {name} are not of one lineage: neither one's workflow extends the "
                "other's, so their ids mean other things.",
                "Preprocess each dataset with --extend, and with the workflow of the one before it.",
            ) from None
    return name


def _check_distinct(members: Sequence[Dataset]) -> None:
    owners: dict[object, Dataset] = {}
    for member in members:
        for part in member.parts:
            if owners.setdefault(part.path.resolve(), member) is not member:
                raise DataError(
                    f"{part.path} is in two of the datasets, so its rows would count twice.",
                    "Name each dataset once.",
                )


def _check_no_reused_ids(member: Dataset, newest: Dataset) -> None:
    """Refuses a dataset that holds an id which the newest workflow has given to another value.

    Only the rows can tell, so the columns that have such ids are read once.
    """
    for name, ids in ids_reused_since(member.provenance.fingerprint, newest).items():
        # The last entry stands for all higher ids.
        is_reused = np.zeros(ids.max() + 2, bool)
        is_reused[ids] = True
        for found in _ids_in(member, name):
            if (row := first_true(is_reused.take(found, mode="clip"))) is not None:
                raise WorkflowMismatchError(
                    f"{member.source}, column {name!r}: its id {found[row]} has since been evicted, and "
                    f"stands for another value in {newest.source}.",
                    "Leave the older dataset out, or preprocess its raw rows again with the newest workflow. "
                    "Set --evict_after to at least the number of datasets in a window.",
                )


def _ids_in(data: Dataset, name: str) -> Iterator[np.ndarray]:
    for part in data.parts:
        with open_parquet(part.path) as file:
            for rows in file.iter_batches(columns=[name], use_threads=False):
                column = rows[name]
                yield (column.flatten() if is_list(column.type) else column).drop_null().to_numpy()


def _check_same_columns(member: Dataset, newest: Dataset) -> None:
    def described(data: Dataset) -> dict[str, Sequence[str]]:
        return {
            "the task": [data.task],
            "the labels": data.labels,
            "the regression_labels": data.regression_labels,
            "the weight": [data.weight or "none"],
            "the negative_rate": [f"{data.negative_rate:g}"],
            "the continuous columns": data.dense,
            "the categorical columns": data.categorical,
            "the multi-hot columns": [
                name for name in data.categorical if name in data.parts[0].list_columns
            ],
        }

    for (what, found), expected in zip(described(member).items(), described(newest).values(), strict=True):
        if found != expected:
            raise DataError(
                f"{member.source} and {newest.source} differ in {what}: "
                f"{listing(found)} against {listing(expected)}.",
                "Give datasets that were preprocessed alike.",
            )
