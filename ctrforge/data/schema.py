"""Describes the columns that a dataset has or a model reads, and the workflow that made their ids."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ctrforge.errors import WorkflowMismatchError
from ctrforge.log import log

# In data for ranking, the first categorical column is the user and the second the item. Training rows are
# all positives. In validation, each held-out item's row is followed by those of its negatives.
# The task is "mixed" if some labels are binary and the others are quantities.
Task = Literal["binary", "regression", "ranking", "mixed"]

# NVTabular 23.08's ids. 0 is kept for padding and never given out.
NULL_ID = 1
UNKNOWN_ID = 2
FIRST_ID = 3

_STORED_SLOT_FIELDS = ("name", "size", "is_list", "max_keys")
# These are stored only where they are set, so that a schema without sequences reads as it always did.
_OPTIONAL_SLOT_FIELDS = ("ids_of", "position")


@dataclass(frozen=True)
class Slot:
    """A categorical column with ids from 0 to `size` - 1, and up to `max_keys` of them in a row."""

    name: str
    size: int
    is_list: bool = False
    max_keys: int = 1
    # Another column whose ids this one has, as a history has the ids of the item column.
    ids_of: str | None = None
    # In a model's schema, the one item of the list that the slot reads. Position 0 is the latest item.
    position: int | None = None

    @property
    def vocabulary(self) -> str:
        """The name of the column whose ids the slot holds. Slots with equal names can share table rows."""
        return self.ids_of or self.name

    def to_json(self) -> dict[str, Any]:
        optional = [name for name in _OPTIONAL_SLOT_FIELDS if getattr(self, name) is not None]
        return {name: getattr(self, name) for name in (*_STORED_SLOT_FIELDS, *optional)}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Slot":
        optional: dict[str, Any] = {name: content.get(name) for name in _OPTIONAL_SLOT_FIELDS}
        return cls(**{name: content[name] for name in _STORED_SLOT_FIELDS}, **optional)


@dataclass(frozen=True)
class Schema:
    """The label, dense and categorical columns of a dataset or of a model's input.

    `sparse` has one group of slots for each embedding table. A dataset's own schema has a single group.
    """

    labels: tuple[str, ...]
    dense: tuple[str, ...]
    sparse: tuple[tuple[Slot, ...], ...]
    # The most keys that the user allows a slot to hold in one row.
    key_limit: int | None = None
    # The next two copy HugeCTR's reader, for its own scripts and models, and are never stored.
    # Offsets to add in place of those that follow from the slot sizes. Ids are then not checked.
    fixed_offsets: Sequence[Sequence[int]] | None = None
    # Whether a label may be any number.
    any_labels: bool = False
    task: Task = "binary"
    # For ranking, the k of the top-k metrics: a held-out item among the first k counts as a hit.
    topk: int = 10
    # The column of row weights to read or write as well. It is never stored, because no score depends on it.
    weight: str | None = None
    # The categorical columns whose counts of ids a model reads. In a batch, the counts follow `dense`.
    lengths: tuple[str, ...] = ()
    # In a mixed task, the labels that are quantities.
    regression_labels: tuple[str, ...] = ()
    # The next three describe the data and not a model, so they are never stored.
    # Whether a row may lack a label. A batch then has NaN in its place.
    allows_missing_labels: bool = field(default=False, compare=False)
    # For each label that is seen only where another is 1, that other label: {"conversion": "click"}.
    known_after: Mapping[str, str] = field(default_factory=dict, compare=False)
    # For each of several binary labels, the share of 1 among the rows that have the label.
    positive_rates: Mapping[str, float] = field(default_factory=dict, compare=False)

    def task_of(self, label: str) -> Task:
        """The task of one label, which is never "mixed"."""
        if self.task != "mixed":
            return self.task
        return "regression" if label in self.regression_labels else "binary"

    def labels_of(self, task: Task) -> tuple[str, ...]:
        return tuple(label for label in self.labels if self.task_of(label) == task)

    def with_labels(self, labels: Sequence[str], quantities: Collection[str] | None = None) -> "Schema":
        """A copy with these labels. They keep their tasks, unless `quantities` names those of regression."""
        if self.task == "ranking":
            return replace(self, labels=tuple(labels))
        task, named = task_with(labels, self.labels_of("regression") if quantities is None else quantities)
        return replace(self, labels=tuple(labels), task=task, regression_labels=named)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for group in self.sparse for slot in group)

    @property
    def columns(self) -> list[str]:
        weight = [self.weight] if self.weight else []
        return list(dict.fromkeys([*self.categorical, *self.dense, *self.labels, *weight]))

    @property
    def categorical(self) -> list[str]:
        """The names of the categorical columns, each once."""
        return list(dict.fromkeys([*(slot.name for slot in self.slots), *self.lengths]))

    @property
    def slot_sizes(self) -> list[list[int]]:
        """For each table, the number of keys that each slot adds: HugeCTR's `slot_size_array`.

        Neighbouring slots with one vocabulary share their keys. The last of them has the size, the others 0.
        """
        return [_shared_sizes(group) for group in self.sparse]

    @property
    def offsets(self) -> list[list[int]]:
        """For each table, the number added to each slot's ids to make its keys.

        A slot's offset is the total of all earlier `slot_sizes`, in any table.
        """
        if self.fixed_offsets is not None:
            return [list(group) for group in self.fixed_offsets]
        starts = itertools.accumulate(itertools.chain(*self.slot_sizes), initial=0)
        return [[next(starts) for _ in group] for group in self.sparse]

    def to_json(self) -> dict[str, Any]:
        return {
            "labels": list(self.labels),
            "dense": list(self.dense),
            "sparse": [[slot.to_json() for slot in group] for group in self.sparse],
            "key_limit": self.key_limit,
            **({} if self.task == "binary" else {"task": self.task}),
            **({"topk": self.topk} if self.task == "ranking" else {}),
            **({"lengths": list(self.lengths)} if self.lengths else {}),
            **({"regression_labels": list(self.regression_labels)} if self.regression_labels else {}),
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Schema":
        sparse = tuple(tuple(map(Slot.from_json, group)) for group in content["sparse"])
        others: dict[str, Any] = {name: content[name] for name in ("task", "topk") if name in content}
        others |= {name: tuple(content.get(name, ())) for name in ("lengths", "regression_labels")}
        return cls(tuple(content["labels"]), tuple(content["dense"]), sparse, content["key_limit"], **others)


def task_with(labels: Sequence[str], quantities: Collection[str]) -> tuple[Task, tuple[str, ...]]:
    """The `task` and the `regression_labels` of labels that are binary, except for `quantities`."""
    named = tuple(label for label in labels if label in quantities)
    if 0 < len(named) < len(labels):
        return "mixed", named
    return "regression" if named else "binary", ()


def _shared_sizes(slots: Sequence[Slot]) -> list[int]:
    sizes: list[int] = []
    for _, neighbours in itertools.groupby(slots, lambda slot: slot.vocabulary):
        own = [slot.size for slot in neighbours]
        sizes += [*[0] * (len(own) - 1), max(own)]
    return sizes


@dataclass(frozen=True)
class Provenance:
    """Identifies the workflow that gave a dataset its ids. NVTabular records only the cardinalities."""

    fingerprint: str | None = None
    cardinalities: dict[str, int] = field(default_factory=dict)
    # The fingerprints of the earlier workflows whose ids all mean the same in this one.
    ancestors: Sequence[str] = ()
    # The fingerprints of all earlier workflows that this one extends, oldest first. Models don't record it.
    lineage: Sequence[str] = ()
    # Whether any id has been evicted and given to another value, by this workflow or an earlier one.
    reuses_ids: bool = False

    @classmethod
    def of_dataset(cls, manifest: Mapping[str, Any]) -> "Provenance":
        """The provenance that a dataset's manifest records, which lacks the cardinalities."""
        ancestors = tuple(manifest.get("workflow_ancestors", ()))
        lineage = tuple(manifest.get("workflow_lineage", ()))
        return cls(manifest.get("workflow_fingerprint"), {}, ancestors, lineage or ancestors, bool(lineage))

    def check_same(self, other: "Provenance", name: str, other_name: str) -> None:
        """Raises WorkflowMismatchError if `other` comes from a different workflow.

        Ids from two workflows look alike but mean different things. The names are for the message.
        """
        differences = [
            f"column {column!r} has {other.cardinalities[column]:,} ids against {size:,}"
            for column, size in self.cardinalities.items()
            if other.cardinalities.get(column, size) != size
        ]
        if self.fingerprint and other.fingerprint and self.fingerprint != other.fingerprint:
            differences.append(f"fingerprint {other.fingerprint[:12]} against {self.fingerprint[:12]}")
        # Reusing an id leaves the cardinalities as they were, so only a fingerprint could show a match.
        for reusing, unknown, unknown_name in [(self, other, other_name), (other, self, name)]:
            if reusing.reuses_ids and not unknown.fingerprint:
                if unknown.cardinalities:
                    differences.append("only one of the two has given evicted ids to other values")
                else:
                    log.warning(
                        f"{unknown_name} does not record its workflow, and --evict_after has given some ids "
                        "to other values. Scores are wrong unless both model and data have the same workflow."
                    )
        if differences:
            remedy = "Use datasets from one `ctrforge preprocess` run"
            if self.fingerprint in other.lineage:
                remedy += ", or carry the model over with `train --init_from`"
            raise WorkflowMismatchError(
                f"{other_name} was made with another workflow than {name} ({differences[0]}), so its values "
                "mean other things.",
                f"{remedy}.",
            )

    def to_json(self) -> dict[str, Any]:
        reuse = {"reuses_ids": True} if self.reuses_ids else {}
        return {"fingerprint": self.fingerprint, "cardinalities": self.cardinalities, **reuse}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Provenance":
        reuses_ids = content.get("reuses_ids", False)
        return cls(content["fingerprint"], dict(content["cardinalities"]), reuses_ids=reuses_ids)
