"""What a run found in each column."""

from collections.abc import Mapping, Sequence
from typing import Any

from preprocess.readers.block import ReadStats
from preprocess.workflow.fitted import FittedWorkflow


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_columns(fitted: FittedWorkflow, stats: Mapping[str, ReadStats]) -> dict[str, dict[str, Any]]:
    """`missing` is a share of the first dataset's values, and `unseen` of those in validation."""
    counters, columns = next(iter(stats.values())).counters, {}
    for name in fitted.workflow.chains:
        size, unseen = fitted.cardinality(name), None
        if "valid" in stats and name in fitted.vocabularies:
            unseen = stats["valid"].counters[name, "unseen"] / max(
                stats["valid"].counters[name, "present"], 1
            )
        columns[name] = {
            "role": "multi_hot" if name in fitted.lists else "categorical" if size else "continuous",
            "cardinality": size,
            "missing": counters[name, "missing"]
            / max(counters[name, "missing"] + counters[name, "present"], 1),
            "unseen": unseen,
        }
    return columns


def table(columns: Mapping[str, Mapping[str, Any]]) -> str:
    formats = {"role": "", "cardinality": ",", "missing": ".1%", "unseen": ".1%"}
    rows = [
        [name, *("" if found[key] is None else format(found[key], form) for key, form in formats.items())]
        for name, found in columns.items()
    ]
    return aligned([["column", "role", "cardinality", "missing", "unseen in validation"], *rows])
