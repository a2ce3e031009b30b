"""A workflow together with the statistics that it learned."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ctrforge.data.schema import Schema, Slot
from preprocess.vocabulary.growth import Retention
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Bucketize, Categorify, HashBucket, QuantileBuckets, Statistic
from preprocess.workflow.statistics import Boundaries


@dataclass(frozen=True)
class FittedWorkflow:
    """A workflow together with the statistics and vocabularies that its operators learned."""

    workflow: Workflow
    # Keyed by a column's name and the position of the operator in that column's chain.
    statistics: dict[tuple[str, int], Statistic]
    # The columns that hold lists.
    lists: frozenset[str] = frozenset()
    # The fingerprints of the workflows that this one extends without having reused an id, oldest first.
    ancestors: tuple[str, ...] = ()
    # For each feature with an encoder, the categories that its statistic has numbers for.
    encoded_categories: dict[str, Vocabulary] = field(default_factory=dict)
    # The number of rows that the encoders learned from.
    fitted_rows: int = 0
    # The fingerprints of all workflows that this one extends, oldest first. Empty until an id is reused.
    lineage: tuple[str, ...] = ()
    retention: Retention = field(default_factory=Retention)

    @property
    def generation(self) -> int:
        """The number of extensions since the first fit."""
        return len(self.lineage or self.ancestors)

    @property
    def schema(self) -> Schema:
        """The schema of the datasets that this workflow produces."""
        sizes = {name: self.cardinality(name) for name in self.workflow.chains}
        slots = tuple(self._slot(name, size) for name, size in sizes.items() if size)
        dense = tuple(name for name, size in sizes.items() if not size)
        workflow = self.workflow
        return Schema(
            workflow.labels, dense, (slots,), task=workflow.task, regression_labels=workflow.regression_labels
        )

    def with_only(self, names: Collection[str]) -> "FittedWorkflow":
        """A copy for scoring that makes only these features, and so reads only their columns."""
        workflow = self.workflow.with_only(names)
        kept = workflow.features
        return replace(
            self,
            workflow=workflow,
            statistics={key: value for key, value in self.statistics.items() if key[0] in kept},
            lists=self.lists.intersection(kept),
            encoded_categories={name: each for name, each in self.encoded_categories.items() if name in kept},
        )

    def _slot(self, name: str, size: int) -> Slot:
        if sequence := self.workflow.sequences.get(name):
            return Slot(name, size, True, sequence.limit, ids_of=sequence.item)
        return Slot(name, size, name in self.lists)

    def cardinality(self, name: str) -> int | None:
        """The number of ids of a categorical column, or None for a continuous column."""
        match self.workflow.chains[name]:
            case (*_, Categorify() as last):
                return last.first_id + len(self.vocabularies[name])
            case (*_, HashBucket() as hashing):
                return hashing.num_buckets
            case (*_, Bucketize() as bounds):
                return len(bounds.boundaries) + 1
            case (*earlier, QuantileBuckets()):
                learned = self.statistics[name, len(earlier)]
                assert isinstance(learned, Boundaries)
                return len(learned.values) + 2
        return None

    @property
    def numeric_statistics(self) -> dict[tuple[str, int], Statistic]:
        """All statistics but the vocabularies, which may be too large to send to a worker."""
        return {key: value for key, value in self.statistics.items() if not isinstance(value, Vocabulary)}

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """The vocabulary of each column that has one."""
        return {name: value for (name, _), value in self.statistics.items() if isinstance(value, Vocabulary)}

    @property
    def lookups(self) -> dict[str, Vocabulary]:
        """For each feature whose values are looked up, its vocabulary or its encoder's categories."""
        return {**self.vocabularies, **self.encoded_categories}

    @property
    def first_ids(self) -> dict[str, int]:
        """For each column that ends in Categorify, the id of its vocabulary's first value."""
        return {
            name: chain[-1].first_id
            for name, chain in self.workflow.chains.items()
            if chain and isinstance(chain[-1], Categorify)
        }
