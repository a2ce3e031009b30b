"""Writes and reads a fitted workflow: `workflow.json`, and Parquet files of what it looks values up in."""

import functools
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
from ctrforge.io.folder import StoredFolder, edited_error
from ctrforge.io.staging import Staging
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary
from preprocess.workflow.columns import Columns, Feature
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.history_files import store_history, with_stored_history
from preprocess.workflow.operators import Statistic
from preprocess.workflow.registry import FIRST_OPERATORS, OPERATORS
from preprocess.workflow.statistics import Boundaries, Encoding, MeanStd, Median
from preprocess.workflow.table_files import (
    encoding_digest,
    read_encoding,
    read_side_table,
    write_encoding,
    write_side_table,
)

# These entries say how files are read, and not what a row becomes, so the fingerprint leaves them out.
_READ_OPTIONS = ("names", "keep", "separator", "decimal", "weight")


def _describe(
    fitted: FittedWorkflow,
    describe_vocabulary: Callable[[str, Vocabulary], str],
    describe_encoding: Callable[[str, Vocabulary, Encoding], str],
) -> dict[str, Any]:
    """The workflow's labels, operators and statistics as JSON data.

    Each vocabulary is represented by the text that `describe_vocabulary` returns for it, and each
    encoder's numbers by the text that `describe_encoding` returns.
    """
    features = []
    for name, chain in fitted.workflow.chains.items():
        steps = []
        for position, operator in enumerate(chain):
            step: dict[str, Any] = {"operator": type(operator).__name__, "arguments": asdict(operator)}
            # An option that is off must not change the fingerprint of workflows stored without it.
            for argument, default in (("num_buckets", 0), ("encode_type", "joint"), ("leave_one_out", False)):
                if step["arguments"].get(argument) == default:
                    del step["arguments"][argument]
            statistic = fitted.statistics.get((name, position))
            if isinstance(statistic, MeanStd):
                step["scale"] = asdict(statistic)
            elif isinstance(statistic, Median):
                step["median"] = statistic.value
            elif isinstance(statistic, Vocabulary):
                step["vocabulary"] = describe_vocabulary(name, statistic)
            elif isinstance(statistic, Boundaries):
                step["boundaries"] = list(statistic.values)
            elif isinstance(statistic, Encoding):
                step["encoding"] = describe_encoding(name, fitted.encoded_categories[name], statistic)
                step["unseen"] = float(statistic.values[-1])
            steps.append(step)
        feature: dict[str, Any] = {"name": name, "steps": steps}
        declared = fitted.workflow.features[name]
        if declared.inputs != (name,):
            feature["inputs"] = list(declared.inputs)
        if declared.group:
            feature["group"] = declared.group
        if name in fitted.lists:
            feature["is_list"] = True
        features.append(feature)
    description: dict[str, Any] = {"labels": list(fitted.workflow.labels)}
    if any(fitted.workflow.positives.values()):
        description["positive"] = list(fitted.workflow.positives.values())
    if fitted.workflow.task != "binary":
        description["task"] = fitted.workflow.task
    if fitted.workflow.regression_labels:
        description["regression_labels"] = list(fitted.workflow.regression_labels)
    return {**description, "features": features}


def fingerprint(fitted: FittedWorkflow) -> str:
    """A SHA-256 of a fitted workflow, which is equal for two workflows that transform every row alike."""
    description = _describe(
        fitted, lambda _, vocabulary: vocabulary.digest, lambda _, *learned: encoding_digest(*learned)
    )
    if tables := fitted.workflow.tables:
        description["tables"] = [[side.on, side.table.column_names, side.digest] for side in tables]
    # Round to twelve digits, because the last bits of a mean depend on where the blocks were cut.
    rounded = json.loads(json.dumps(description), parse_float=lambda number: f"{float(number):.12g}")
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()


def write_workflow(staging: Staging, fitted: FittedWorkflow) -> dict[str, Any]:
    """Writes the vocabularies into the staging folder, and returns the entries for `workflow.json`."""
    numbers = {name: number for number, name in enumerate(fitted.workflow.chains)}

    def file_of(folder: str, name: str) -> str:
        # The number keeps files apart whose columns differ only in case, or after the 100th character.
        return f"{folder}/{numbers[name]}.{quote(name, safe='')[:100]}.parquet"

    def store_encoding(name: str, categories: Vocabulary, encoding: Encoding) -> str:
        write_encoding(staging.path / file_of("encodings", name), categories, encoding)
        return file_of("encodings", name)

    def write_vocabulary(name: str, vocabulary: Vocabulary) -> str:
        file = file_of("categories", fitted.workflow.vocabulary_owner(name))
        if (staging.path / file).exists():  # an earlier feature shares it
            return file
        next_id = (fitted.cardinality(name) or 0) - len(vocabulary)
        (staging.path / file).parent.mkdir(exist_ok=True)
        fields = FIELDS.insert(0, pa.field("id", pa.int64()))
        with pq.ParquetWriter(staging.path / file, fields, use_dictionary=False) as writer:
            for chunk in vocabulary.chunks():
                writer.write_table(chunk.add_column(0, "id", [np.arange(next_id, next_id + len(chunk))]))
                next_id += len(chunk)
        return file

    in_version_2 = {
        "weight": fitted.workflow.weight,
        "tables": [
            write_side_table(staging.path, *numbered) for numbered in enumerate(fitted.workflow.tables)
        ],
        "optional": fitted.workflow.optional_columns,
        "fitted_rows": fitted.fitted_rows,
    }
    return {
        "format_version": _version_needed(fitted.workflow),
        "fingerprint": fingerprint(fitted),
        "ids": {"padding": 0, "missing": 1, "unknown": 2, "first": FIRST_ID},
        "ancestors": list(fitted.ancestors),
        "names": fitted.workflow.header_names,
        "keep": fitted.workflow.kept_columns,
        "separator": fitted.workflow.separator,
        "decimal": fitted.workflow.decimal,
        "trims_decimals": fitted.workflow.trims_decimals,
        **{key: value for key, value in in_version_2.items() if value},
        **_describe(fitted, write_vocabulary, store_encoding),
        **store_history(staging, fitted),
    }


def _version_needed(workflow: Workflow) -> int:
    """The first format version that can hold the workflow, so that older releases open what they can."""
    if workflow.sequences or workflow.regression_labels:
        return 3
    is_plain = all(
        feature == Feature.of(name, feature.chain)
        and all(isinstance(operator, FIRST_OPERATORS) for operator in feature.chain)
        and not any(getattr(operator, "encode_type", None) == "combo" for operator in feature.chain)
        for name, feature in workflow.features.items()
    )
    return 1 if is_plain and not (workflow.tables or workflow.weight) else 2


def read_workflow(folder: StoredFolder) -> FittedWorkflow:
    """Reads a fitted workflow from its folder. The vocabularies are verified, and stay on disk."""
    features = []
    categories = {}
    statistics: dict[tuple[str, int], Statistic] = {}
    vocabulary_in = functools.cache(lambda file: Vocabulary((folder.verified(file),)))
    with folder.reading_manifest() as manifest:
        for feature in manifest["features"]:
            name = feature["name"]
            steps = feature["steps"]
            chain = tuple(OPERATORS[step["operator"]](**step["arguments"]) for step in steps)
            features.append(Feature(name, tuple(feature.get("inputs", [name])), chain, feature.get("group")))
            for position, step in enumerate(steps):
                if "scale" in step:
                    statistics[name, position] = MeanStd(**step["scale"])
                elif "vocabulary" in step:
                    statistics[name, position] = vocabulary_in(step["vocabulary"])
                elif "boundaries" in step:
                    statistics[name, position] = Boundaries(tuple(step["boundaries"]))
                elif "encoding" in step:
                    file = folder.verified(step["encoding"])
                    categories[name], statistics[name, position] = read_encoding(file, step["unseen"])
                elif "median" in step:
                    statistics[name, position] = Median(step["median"])
        options = {
            name: manifest[name]
            for name in (*_READ_OPTIONS, "positive", "regression_labels")
            if name in manifest
        }
        task = manifest.get("task")
        if task == "ranking":
            del options["names"]
        tables = tuple(read_side_table(folder, entry) for entry in manifest.get("tables", ()))
        workflow = Workflow(
            Columns(tuple(features), tables),
            label=manifest["labels"],
            regression=task == "regression",
            **options,
        )
        workflow.trims_decimals = manifest.get("trims_decimals", False)
        workflow.optional_columns = tuple(manifest.get("optional", ()))
        if task == "ranking":
            workflow = workflow.for_ranking()
        lists = frozenset(feature["name"] for feature in manifest["features"] if feature.get("is_list"))
        ancestors = tuple(manifest.get("ancestors", ()))
        fitted = FittedWorkflow(
            workflow, statistics, lists, ancestors, categories, manifest.get("fitted_rows", 0)
        )
        if folder.lacks_checksum and fingerprint(fitted) != manifest["fingerprint"]:
            raise edited_error(folder.path(folder.format.manifest_name), folder.format, "its fingerprint")
        return with_stored_history(fitted, folder)
