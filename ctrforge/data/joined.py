"""Reads several datasets of one lineage as one, such as the last days of a log.

A lineage is a workflow together with those that `ctrforge preprocess --extend` made from it, one by one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Provenance
from ctrforge.errors import DataError, WorkflowMismatchError, listing


@dataclass(frozen=True)
class JoinedDataset(Dataset):
    """The rows of all `members`, in that order. Its source, folder and provenance are the newest member's."""

    members: tuple[Dataset, ...]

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
    parts = tuple(part for member in members for part in member.parts)
    return JoinedDataset(**{**vars(newest), "parts": parts}, members=tuple(members))


def newest_of_lineage(provenances: Mapping[str, Provenance]) -> str:
    """The name of the dataset whose workflow extends all the others'. Raises if there is no such dataset."""
    name = max(reversed(list(provenances)), key=lambda name: len(provenances[name].ancestors))
    newest = provenances[name]
    for other_name, other in provenances.items():
        if other.fingerprint in newest.ancestors:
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


def _check_same_columns(member: Dataset, newest: Dataset) -> None:
    def described(data: Dataset) -> dict[str, Sequence[str]]:
        return {
            "the task": [data.task],
            "the labels": data.labels,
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
