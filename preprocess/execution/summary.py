"""Summarises what preprocessing found in each column, as data and as a text table."""

from collections.abc import Mapping, Sequence
from typing import Any

from preprocess.readers.block import ReadStats
from preprocess.workflow.fitted import FittedWorkflow


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Formats rows of strings as a text table with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_columns(fitted: FittedWorkflow, stats: Mapping[str, ReadStats]) -> dict[str, dict[str, Any]]:
    """Each feature's role, cardinality, and fractions of missing and unseen values.

    `stats` has the counters of each dataset by name. `missing` is measured on the first dataset, and `unseen`
    on the validation data, if there is any. A sequence is missing in a row whose list is empty.
    """
    counters = next(iter(stats.values())).counters
    columns = {}
    for name in fitted.workflow.chains:
        cardinality = fitted.cardinality(name)
        unseen = None
        if "valid" in stats and name in fitted.vocabularies:
            valid = stats["valid"].counters
            unseen = valid[name, "unseen"] / max(valid[name, "present"], 1)
        missing = counters[name, "missing"]
        total = missing + counters[name, "present"]
        role = "multi_hot" if name in fitted.lists else "categorical" if cardinality else "continuous"
        if name in fitted.workflow.sequences:
            role, missing, total = "sequence", counters[name, "empty lists"], counters[name, "lists"]
        columns[name] = {
            "role": role,
            "cardinality": cardinality,
            "missing": missing / max(total, 1),
            "unseen": unseen,
        }
    return columns


def format_columns(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """Formats the result of `describe_columns` as a text table."""
    formats = {"role": "", "cardinality": ",", "missing": ".1%", "unseen": ".1%"}
    rows = [
        [name, *("" if column[key] is None else format(column[key], spec) for key, spec in formats.items())]
        for name, column in columns.items()
    ]
    return aligned([["column", "role", "cardinality", "missing", "unseen in validation"], *rows])
