"""Records which earlier workflows an extended one descends from, and which of their ids it has reused."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.data.reused_ids import write_reused_ids
from preprocess.vocabulary.history import reuse_generations
from preprocess.workflow.fitted import FittedWorkflow


def as_extension(old: FittedWorkflow, fingerprint: str) -> FittedWorkflow:
    """A workflow that descends from `old`, whose fingerprint is given, and that has no vocabularies yet."""
    return replace(
        old,
        statistics=old.numeric_statistics,
        ancestors=(*old.ancestors, fingerprint),
        lineage=(*old.lineage, fingerprint) if old.lineage else (),
    )


def count_evicted(fitted: FittedWorkflow) -> int:
    """The number of values that lost their ids in the extension that made this workflow."""
    return sum(
        int((generations == fitted.generation).sum())
        for name, _, generations in _reused_ids(fitted)
        if fitted.workflow.vocabulary_owner(name) == name
    )


def with_evictions_recorded(fitted: FittedWorkflow) -> FittedWorkflow:
    """Empties the `ancestors` of a workflow that has just reused ids, and keeps them in its `lineage`.

    The first release takes an ancestor's ids as they are. It must see this workflow as an unrelated one.
    """
    if not count_evicted(fitted):
        return fitted
    return replace(fitted, ancestors=(), lineage=fitted.lineage or fitted.ancestors)


def describe_lineage(fitted: FittedWorkflow, folder: Path) -> dict[str, Any]:
    """Writes any reused ids into a dataset's `folder`, and returns the entries for the dataset's manifest."""
    entries = {"workflow_ancestors": list(fitted.ancestors)}
    if fitted.lineage:
        write_reused_ids(folder, _reused_ids(fitted))
        entries["workflow_lineage"] = list(fitted.lineage)
    return entries


def _reused_ids(fitted: FittedWorkflow) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each column that has reused ids, with those ids and the generation of each one's last reuse."""
    for name, vocabulary in fitted.vocabularies.items():
        generations = reuse_generations(vocabulary.history)
        positions = np.flatnonzero(generations)
        if len(positions):
            yield name, positions + fitted.first_ids[name], generations[positions]
