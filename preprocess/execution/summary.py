"""Summarises what preprocessing found in each column, as data and as a text table."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.errors import DataError
from ctrforge.log import log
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


def report_missing_labels(manifest: Mapping[str, Any], dataset: str, source: str) -> None:
    """Logs how many of a dataset's rows lack each label, as a warning unless another label explains it.

    Raises DataError for a label that no training row has.
    """
    for label, missing in manifest.get("missing_labels", {}).items():
        if missing["rows"] == manifest["rows"] and dataset == "train":
            raise DataError(
                f"{source}, column {label!r}: the label is missing in every training row.",
                "Fill it in, or leave it out of the labels.",
            )
        found = (
            f"the label {label!r} is missing in {missing['rows']:,} of {manifest['rows']:,} {dataset} rows"
        )
        after = missing.get("known_after")
        if after and not missing["unexplained"]:
            log.info(f"{found}, and is known wherever {after!r} is 1")
        else:
            among = f", among them {missing['unexplained']:,} in which {after!r} is 1" if after else ""
            log.warning(
                f"{found}{among}. Those rows are left out of its loss and its metrics. "
                "If a blank stands for 0, write 0."
            )
