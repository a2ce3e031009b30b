"""Scores raw rows with an exported model, as `ctrforge predict` does, without importing ctrforge.

    python examples/score_onnx.py model.onnx rows.csv > scores.csv

It needs numpy, pyarrow and onnxruntime, and scikit-learn for a hashed column. It reads Parquet and plain
comma- or tab-separated UTF-8, and goes value by value, to be easy to port.
docs/prediction.md has the formats.
"""

import bisect
import contextlib
import csv
import datetime
import hashlib
import itertools
import json
import math
import os
import re
import sys
import zoneinfo
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # turns off onnxruntime's usage reports
import onnxruntime

BATCH_SIZE = 2048
MISSING_WORDS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N", "?"}


def as_text(value):
    """Spells a categorical value as vocabularies do, so that 7, 7.0 and "7" are one category."""
    if value is None or value != value:
        return None
    text = re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", str(value))
    text = re.sub(r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1", text)
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def without_padding(value):
    """Removes the zeros with which decimal types pad a category, as in 1.500000000 and 0E-9."""
    if re.fullmatch(r"0E-\d+", str(value)):
        return "0"
    return str(value).rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d{5,}0", str(value)) else value


def as_number(value):
    """Reads a value as a float. A missing value is NaN, and booleans are 1 and 0."""
    return math.nan if value is None else float({"true": 1, "false": 0}.get(str(value).lower(), value))


def as_list(value, separator):
    """Reads the items of a multi-hot value: a list, a JSON array, or text with separators."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [] if as_text(value) is None else [value]
    items = json.loads(value) if value.startswith("[") and value.endswith("]") else value.split(separator)
    return [item if item is None else str(item).strip() for item in items if str(item).strip()]


def as_sequence(value, separator, max_length):
    """Reads the latest items of a sequence. A word for a missing value, such as `nan`, is a missing item."""
    return [as_field(item) for item in as_list(value, separator) if str(item).strip()][-max_length:]


def hashed(text):
    """The 32-bit MurmurHash3 of a text, which HashBucket and Categorify's buckets use."""
    from sklearn.utils import murmurhash3_32

    return murmurhash3_32(text, seed=0, positive=True)


def as_key(values):
    """The text of one category or of a combination, as crosses, encoders and side tables have it."""
    texts = [as_text(without_padding(value)) for value in values]
    return None if texts.count(None) == len(texts) else "\x1f".join(text or "" for text in texts)


def date_part(value, part, time_zone, format):
    """One part of a time, which is a datetime, ISO text, a date such as 20240531, or a Unix time."""
    if as_text(value) is None:
        return None
    text = re.sub(r"^(\d+)\.0+$", r"\1", str(value))
    if format:
        moment, has_time = datetime.datetime.strptime(text, format), bool(re.search("%[HIXc]", format))
    elif re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", text):
        moment, has_time = datetime.datetime.strptime(text, "%Y%m%d"), False
    elif re.fullmatch(r"-?[\d.]+(e\+?\d+)?", text):
        seconds = float(text) / 1000 ** bisect.bisect_right([1e11, 1e14, 1e17], abs(float(text)))
        moment, has_time = datetime.datetime.fromtimestamp(seconds // 1, datetime.timezone.utc), True
    else:
        iso = re.sub(r" ?(Z|UTC)$", "+00:00", re.sub(r"[.,]\d+", "", text).replace("/", "-"))
        moment, has_time = datetime.datetime.fromisoformat(iso), len(iso) > 10
    if has_time:
        moment = moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc)
        moment = moment.astimezone(zoneinfo.ZoneInfo(time_zone))
    return moment.weekday() if part == "weekday" else getattr(moment, part)


def as_field(value):
    """Strips a value from a text file, and makes a word for a missing value None."""
    if not isinstance(value, str):
        return value
    return None if value.strip() in MISSING_WORDS else value.strip()


def column_value(row, name):
    """A row's value for a column, or for a part of a record or vector, such as `device.os` or `vec[0]`."""
    parts = re.fullmatch(r"(.+)(?:\.([^.\[]+)|\[(\d+)\])", name)
    if name in row or not parts:
        return row[name]
    whole = column_value(row, parts[1])
    if isinstance(whole, str):
        whole = json.loads(whole, object_pairs_hook=lambda pairs: {k: as_field(v) for k, v in pairs})
    if parts[2]:  # a Parquet map is a list of pairs, and its keys may be numbers
        return {str(key): value for key, value in dict(whole or {}).items()}.get(parts[2])
    return whole[int(parts[3])] if whole and int(parts[3]) < len(whole) else None


def side_table(entry, folder):
    """Returns a function that adds a side table's columns to a row."""
    keys, *columns = pq.read_table(folder / entry["file"]).to_pydict().values()
    rows = dict(zip(keys, zip(*columns, strict=True), strict=True))
    absent = [None] * len(columns)

    def join(row):
        key = as_key([column_value(row, name) for name in entry["on"]])
        return {**row, **dict(zip(entry["columns"], rows.get(key, absent), strict=True))}

    return join


def operator(step, folder, reserved):
    """Returns a function that applies one operator of workflow.json to one value."""
    arguments = step["arguments"]
    match step["operator"]:
        case "FillMissing" | "FillMedian":
            fill = step["median"] if "median" in step else arguments["fill_val"]
            return lambda value: fill if math.isnan(as_number(value)) else as_number(value)
        case "Clip":
            low = -math.inf if arguments["min_value"] is None else arguments["min_value"]
            high = math.inf if arguments["max_value"] is None else arguments["max_value"]
            return lambda value: min(max(as_number(value), low), high)  # NaN stays NaN
        case "LogOp":
            return lambda value: math.log1p(as_number(value))
        case "Normalize":
            return lambda value: (as_number(value) - step["scale"]["mean"]) / (step["scale"]["std"] or 1)
        case "Bucketize":
            return lambda value: bisect.bisect_right(arguments["boundaries"], as_number(value))
        case "HashBucket" if arguments["method"] == "modulus":
            return lambda value: int(as_text(value) or 0) % arguments["num_buckets"]
        case "HashBucket":
            return lambda value: hashed(as_text(value) or "") % arguments["num_buckets"]
        case "Categorify":
            vocabulary = pq.read_table(folder / step["vocabulary"]).to_pydict()
            ids = {None: reserved["missing"], **dict(zip(vocabulary["value"], vocabulary["id"], strict=True))}
            buckets = arguments.get("num_buckets", 0)

            def categorify(value):
                if (text := as_text(value)) in ids:
                    return ids[text]
                return reserved["unknown"] + (hashed(text) % buckets if buckets > 1 else 0)

            return categorify
        case "QuantileBuckets":
            limits = step["boundaries"]
            return lambda value: (
                0 if math.isnan(as_number(value)) else 1 + bisect.bisect_left(limits, as_number(value))
            )
        case "JoinGroupby" | "TargetEncoding":
            learned = pq.read_table(folder / step["encoding"]).to_pydict()
            numbers = dict(zip(learned["value"], learned["encoding"], strict=True))
            return lambda value: numbers.get(as_key([value]) or "", step["unseen"])
        case "Split" | "SequenceOf" | "DatePart":  # these have been applied already
            return lambda value: value
    raise ValueError(f"this script does not know the operator {step['operator']}")


def feature_input(feature, row, features):
    """The raw value that a feature's operators start from. `features` has all features by name."""
    inputs = feature.get("inputs", [feature["name"]])
    if is_date_part(feature):
        return date_part(column_value(row, inputs[0]), **feature["steps"][0]["arguments"])
    values = [
        feature_input(features[name], row, features)
        if is_date_part(features.get(name))
        else column_value(row, name)
        for name in inputs
    ]
    return values[0] if len(values) == 1 else as_key(values)


def is_date_part(feature):
    return bool(feature and feature["steps"]) and feature["steps"][0]["operator"] == "DatePart"


def transform(feature, folder, workflow):
    """Returns a function from a feature's raw value to its number, its id or its list of ids."""
    steps = [operator(step, folder, workflow["ids"]) for step in feature["steps"]]
    if steps and workflow.get("trims_decimals"):
        steps.insert(0, without_padding)
    first = feature["steps"][0]["arguments"] if steps else {}
    separator = first.get("separator", "|")  # an argument of Split and of SequenceOf

    def apply_steps(value):
        for step in steps:
            value = step(value)
        return value if steps else as_number(value)

    if "max_length" in first:
        return lambda value: [
            apply_steps(item) for item in as_sequence(value, separator, first["max_length"])
        ]
    if feature.get("is_list"):
        return lambda value: [apply_steps(item) for item in as_list(value, separator)]
    return apply_steps


class Model:
    """An exported ONNX model, with the preprocessing that turns raw rows into its inputs."""

    def __init__(self, file):
        assets = Path(file).with_suffix(".assets")
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self.export = json.loads((assets / "export.json").read_bytes())
        self.workflow = json.loads((assets / "workflow/workflow.json").read_bytes())
        if self.export["format_version"] > 2 or self.workflow["format_version"] > 3:
            raise ValueError(f"{assets} has a newer format than this script reads")
        if self.session.get_modelmeta().custom_metadata_map["ctrforge.model"] != self.export["model"]:
            raise ValueError(f"{file} and {assets} come from different models; export again")
        for name, entry in self.export["files"].items():
            is_workflow = name.startswith("workflow/")
            if is_workflow and hashlib.sha256((assets / name).read_bytes()).hexdigest() != entry["sha256"]:
                raise ValueError(f"{assets / name} has been edited or damaged; export again")
        self.features = {feature["name"]: feature for feature in self.workflow["features"]}
        self.joins = [side_table(entry, assets / "workflow") for entry in self.workflow.get("tables", [])]
        self.transforms = {
            feature["name"]: transform(feature, assets / "workflow", self.workflow)
            for feature in self.workflow["features"]
        }

    def score(self, rows):
        """Returns [rows, labels] scores for a list of rows, each a dict of raw values."""
        return self.run(rows, [self.export["output"]["name"]])[0]

    def run(self, rows, names):
        """Returns a [rows, width] array for each of the outputs `names`, such as a tower's vector."""
        rows = [{**dict.fromkeys(self.workflow.get("optional", [])), **row} for row in rows]
        for join in self.joins:
            with contextlib.suppress(KeyError):  # one tower's rows lack the keys of the other's side tables
                rows = [join(row) for row in rows]
        inputs = {source["name"]: self.make_input(source, rows) for source in self.export["inputs"]}
        return self.session.run(names, inputs)

    def make_input(self, source, rows):
        """Makes the array for one input that export.json describes, from raw rows."""
        columns = [
            [self.transforms[name](feature_input(self.features[name], row, self.features)) for row in rows]
            for name in (column["name"] for column in source["columns"])
        ]
        if source["kind"] == "dense":
            return np.array(columns, np.float32).T
        # A sequence has no offset, because several tables may read it.
        offsets = np.array([column.get("offset", 0) for column in source["columns"]])
        if source["kind"] == "keys":
            return np.array(columns, np.int64).T + offsets
        lists = [ids if isinstance(ids, list) else [ids] for ids in columns[0]]
        keys = np.full((len(rows), max(1, *map(len, lists))), self.export["padding"], np.int64)
        for row_keys, ids in zip(keys, lists, strict=True):
            row_keys[: len(ids)] = np.array(ids, np.int64) + offsets
        return keys


def read_rows(file, workflow):
    """Yields each row of a Parquet or text file as a dict of raw values."""
    if file.endswith(".parquet"):
        for batch in pq.ParquetFile(file).iter_batches(BATCH_SIZE):
            yield from batch.to_pylist()
        return
    with open(file, encoding="utf-8-sig", newline="") as stream:
        first = stream.readline()
        separator = workflow.get("separator") or ("\t" if "\t" in first else ",")
        lines = csv.reader(itertools.chain([first], stream), delimiter=separator)
        fields = next(csv.reader([first], delimiter=separator))
        names = workflow.get("names")
        if not names or len(set(names) & set(fields)) > len(fields) // 2:
            names = next(lines)
        elif len(fields) < len(names):
            names = [name for name in names if name not in [*workflow["labels"], workflow.get("weight")]]
        for fields in filter(None, lines):
            yield dict(zip(names, map(as_field, fields), strict=True))


def main(model_file, rows_file):
    """Prints the scores and the named outputs of a file's rows as CSV."""
    model = Model(model_file)
    columns = {}
    if score := model.export.get("output"):
        labels = score["labels"]
        columns[score["name"]] = ["score"] if len(labels) == 1 else [f"score_{label}" for label in labels]
    for output in model.export.get("outputs", []):
        columns[output["name"]] = [f"output_{output['name']}[{n}]" for n in range(output["width"])]
    rows = read_rows(rows_file, model.workflow)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(itertools.chain(*columns.values()))
    while batch := list(itertools.islice(rows, BATCH_SIZE)):
        writer.writerows(np.hstack(model.run(batch, list(columns))))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
