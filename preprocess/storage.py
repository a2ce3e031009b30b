"""A fitted workflow on disk: `workflow.json`, and a Parquet file for each vocabulary."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data.parquet import open_parquet
from ctrforge.errors import DataError
from ctrforge.store.folder import Format, StoredFolder
from ctrforge.store.staging import Staging
from preprocess.fitted import FittedWorkflow
from preprocess.operators import OPERATORS, Columns, Statistic
from preprocess.statistics import FIRST_ID, Scale, Vocabulary
from preprocess.workflow import Workflow

WORKFLOW_FORMAT = Format("workflow", 1, "workflow.json", DataError)


def _describe(
    fitted: FittedWorkflow, describe_vocabulary: Callable[[str, Vocabulary], str]
) -> dict[str, Any]:
    features = []
    for name, chain in fitted.workflow._chains.items():
        steps = []
        for position, operator in enumerate(chain):
            step: dict[str, Any] = {"operator": type(operator).__name__, "arguments": asdict(operator)}
            statistic = fitted.statistics.get((name, position))
            if isinstance(statistic, Scale):
                step["scale"] = asdict(statistic)
            elif isinstance(statistic, Vocabulary):
                step["vocabulary"] = describe_vocabulary(name, statistic)
            steps.append(step)
        features.append({"name": name, "steps": steps})
    return {"labels": list(fitted.workflow._labels), "features": features}


def fingerprint(fitted: FittedWorkflow) -> str:
    """Equal for two workflows that do the same to every row."""
    description = _describe(fitted, lambda _, vocabulary: vocabulary.digest)
    # Twelve digits, because the last bits of a mean depend on where the blocks were cut.
    rounded = json.loads(json.dumps(description), parse_float=lambda number: f"{float(number):.12g}")
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()


def write_workflow(staging: Staging, fitted: FittedWorkflow) -> dict[str, Any]:
    """Stages the vocabularies. Returns the entries to commit in `workflow.json`."""
    numbers = {name: number for number, name in enumerate(fitted.workflow._chains)}

    def write_vocabulary(name: str, vocabulary: Vocabulary) -> str:
        # Numbered, because names may differ only in case, or be too long for a file.
        file = f"categories/{numbers[name]}.{quote(name, safe='')[:100]}.parquet"
        ids = np.arange(FIRST_ID, vocabulary.cardinality)
        (staging.path / file).parent.mkdir(exist_ok=True)
        table = pa.table({"id": ids, "value": vocabulary.values, "count": vocabulary.counts})
        pq.write_table(table, staging.path / file, use_dictionary=False)
        return file

    return {
        "fingerprint": fingerprint(fitted),
        "ids": {"padding": 0, "missing": 1, "unknown": 2, "first": FIRST_ID},
        "names": list(fitted.workflow._names),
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
                    statistics[name, position] = _read_vocabulary(folder.verified(step["vocabulary"]))
        workflow = Workflow(Columns(tuple(chains)), label=manifest["labels"], names=manifest["names"])
    return FittedWorkflow(workflow, statistics)


def _read_vocabulary(path: Path) -> Vocabulary:
    with open_parquet(path) as file:
        table = file.read()
    return Vocabulary(table["value"].combine_chunks().cast(pa.large_string()), table["count"].to_numpy())
