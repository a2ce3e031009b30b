"""A fitted workflow on disk: `workflow.json`, and a Parquet file for each vocabulary."""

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
from preprocess.workflow.operators import OPERATORS, Columns, Statistic
from preprocess.workflow.statistics import Median, Scale

# They say how files are read, and not what a row becomes.
_READING = ("names", "keep", "separator", "decimal")


def _describe(
    fitted: FittedWorkflow, describe_vocabulary: Callable[[str, Vocabulary], str]
) -> dict[str, Any]:
    features = []
    for name, chain in fitted.workflow.chains.items():
        steps = []
        for position, operator in enumerate(chain):
            step: dict[str, Any] = {"operator": type(operator).__name__, "arguments": asdict(operator)}
            if (
                step["arguments"].get("num_buckets") == 0
            ):  # an option that is off leaves the fingerprint alone
                del step["arguments"]["num_buckets"]
            statistic = fitted.statistics.get((name, position))
            if isinstance(statistic, Scale):
                step["scale"] = asdict(statistic)
            elif isinstance(statistic, Median):
                step["median"] = statistic.value
            elif isinstance(statistic, Vocabulary):
                step["vocabulary"] = describe_vocabulary(name, statistic)
            steps.append(step)
        features.append({"name": name, "steps": steps, **({"is_list": True} if name in fitted.lists else {})})
    positives = list(fitted.workflow.positives.values())
    labels = {"labels": list(fitted.workflow.labels), **({"positive": positives} if any(positives) else {})}
    task = {} if fitted.workflow.task == "binary" else {"task": fitted.workflow.task}
    return {**labels, **task, "features": features}


def fingerprint(fitted: FittedWorkflow) -> str:
    """Equal for two workflows that do the same to every row."""
    description = _describe(fitted, lambda _, vocabulary: vocabulary.digest)
    # Twelve digits, because the last bits of a mean depend on where the blocks were cut.
    rounded = json.loads(json.dumps(description), parse_float=lambda number: f"{float(number):.12g}")
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()


def write_workflow(staging: Staging, fitted: FittedWorkflow) -> dict[str, Any]:
    """Stages the vocabularies. Returns the entries to commit in `workflow.json`."""
    numbers = {name: number for number, name in enumerate(fitted.workflow.chains)}

    def write_vocabulary(name: str, vocabulary: Vocabulary) -> str:
        # Numbered, because names may differ only in case, or be too long for a file.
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
    }


def read_workflow(folder: StoredFolder) -> FittedWorkflow:
    chains = []
    statistics: dict[tuple[str, int], Statistic] = {}
    with folder.reading_manifest() as manifest:
        for feature in manifest["features"]:
            name, steps = feature["name"], feature["steps"]
            chains.append((name, tuple(OPERATORS[step["operator"]](**step["arguments"]) for step in steps)))
            for position, step in enumerate(steps):
                if "scale" in step:
                    statistics[name, position] = Scale(**step["scale"])
                elif "vocabulary" in step:
                    statistics[name, position] = Vocabulary((folder.verified(step["vocabulary"]),))
                elif "median" in step:
                    statistics[name, position] = Median(step["median"])
        options = {name: manifest[name] for name in (*_READING, "positive") if name in manifest}
        if (task := manifest.get("task")) == "ranking":
            del options["names"]
        workflow = Workflow(
            Columns(tuple(chains)), label=manifest["labels"], regression=task == "regression", **options
        )
        if task == "ranking":
            workflow = workflow.for_ranking()
        lists = frozenset(feature["name"] for feature in manifest["features"] if feature.get("is_list"))
        return FittedWorkflow(workflow, statistics, lists, tuple(manifest.get("ancestors", ())))
