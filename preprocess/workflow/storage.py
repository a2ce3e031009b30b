"""Writes and reads a fitted workflow: `workflow.json`, and a Parquet file for each vocabulary."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data.schema import FIRST_ID
from ctrforge.io.folder import StoredFolder
from ctrforge.io.staging import Staging
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.history_files import store_history, with_stored_history
from preprocess.workflow.operators import OPERATORS, Columns, Statistic
from preprocess.workflow.statistics import MeanStd, Median

# These entries say how files are read, and not what a row becomes, so the fingerprint leaves them out.
_READ_OPTIONS = ("names", "keep", "separator", "decimal")


def _describe(
    fitted: FittedWorkflow, describe_vocabulary: Callable[[str, Vocabulary], str]
) -> dict[str, Any]:
    """The workflow's labels, operators and statistics as JSON data.

    Each vocabulary is represented by the text that `describe_vocabulary` returns for it.
    """
    features = []
    for name, chain in fitted.workflow.chains.items():
        steps = []
        for position, operator in enumerate(chain):
            step: dict[str, Any] = {"operator": type(operator).__name__, "arguments": asdict(operator)}
            # An option that is off must not change the fingerprint of workflows stored without it.
            if step["arguments"].get("num_buckets") == 0:
                del step["arguments"]["num_buckets"]
            statistic = fitted.statistics.get((name, position))
            if isinstance(statistic, MeanStd):
                step["scale"] = asdict(statistic)
            elif isinstance(statistic, Median):
                step["median"] = statistic.value
            elif isinstance(statistic, Vocabulary):
                step["vocabulary"] = describe_vocabulary(name, statistic)
            steps.append(step)
        feature: dict[str, Any] = {"name": name, "steps": steps}
        if name in fitted.lists:
            feature["is_list"] = True
        features.append(feature)
    description: dict[str, Any] = {"labels": list(fitted.workflow.labels)}
    if any(fitted.workflow.positives.values()):
        description["positive"] = list(fitted.workflow.positives.values())
    if fitted.workflow.task != "binary":
        description["task"] = fitted.workflow.task
    return {**description, "features": features}


def fingerprint(fitted: FittedWorkflow) -> str:
    """A SHA-256 of a fitted workflow, which is equal for two workflows that transform every row alike."""
    description = _describe(fitted, lambda _, vocabulary: vocabulary.digest)
    # Round to twelve digits, because the last bits of a mean depend on where the blocks were cut.
    rounded = json.loads(json.dumps(description), parse_float=lambda number: f"{float(number):.12g}")
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()


def write_workflow(staging: Staging, fitted: FittedWorkflow) -> dict[str, Any]:
    """Writes the vocabularies into the staging folder, and returns the entries for `workflow.json`."""
    numbers = {name: number for number, name in enumerate(fitted.workflow.chains)}

    def write_vocabulary(name: str, vocabulary: Vocabulary) -> str:
        # The number keeps files apart whose columns differ only in case, or after the 100th character.
        file = f"categories/{numbers[name]}.{quote(name, safe='')[:100]}.parquet"
        next_id = (fitted.cardinality(name) or 0) - len(vocabulary)
        (staging.path / file).parent.mkdir(exist_ok=True)
        fields = FIELDS.insert(0, pa.field("id", pa.int64()))
        with pq.ParquetWriter(staging.path / file, fields, use_dictionary=False) as writer:
            for chunk in vocabulary.chunks():
                writer.write_table(chunk.add_column(0, "id", [np.arange(next_id, next_id + len(chunk))]))
                next_id += len(chunk)
        return file

    return {
        "fingerprint": fingerprint(fitted),
        "ids": {"padding": 0, "missing": 1, "unknown": 2, "first": FIRST_ID},
        "ancestors": list(fitted.ancestors),
        "names": fitted.workflow.header_names,
        "keep": fitted.workflow.kept_columns,
        "separator": fitted.workflow.separator,
        "decimal": fitted.workflow.decimal,
        **_describe(fitted, write_vocabulary),
        **store_history(staging, fitted),
    }


def read_workflow(folder: StoredFolder) -> FittedWorkflow:
    """Reads a fitted workflow from its folder. The vocabularies are verified, and stay on disk."""
    chains = []
    statistics: dict[tuple[str, int], Statistic] = {}
    with folder.reading_manifest() as manifest:
        for feature in manifest["features"]:
            name = feature["name"]
            steps = feature["steps"]
            chains.append((name, tuple(OPERATORS[step["operator"]](**step["arguments"]) for step in steps)))
            for position, step in enumerate(steps):
                if "scale" in step:
                    statistics[name, position] = MeanStd(**step["scale"])
                elif "vocabulary" in step:
                    statistics[name, position] = Vocabulary((folder.verified(step["vocabulary"]),))
                elif "median" in step:
                    statistics[name, position] = Median(step["median"])
        options = {name: manifest[name] for name in (*_READ_OPTIONS, "positive") if name in manifest}
        task = manifest.get("task")
        if task == "ranking":
            del options["names"]
        workflow = Workflow(
            Columns(tuple(chains)), label=manifest["labels"], regression=task == "regression", **options
        )
        if task == "ranking":
            workflow = workflow.for_ranking()
        lists = frozenset(feature["name"] for feature in manifest["features"] if feature.get("is_list"))
        fitted = FittedWorkflow(workflow, statistics, lists, tuple(manifest.get("ancestors", ())))
        return with_stored_history(fitted, folder)
