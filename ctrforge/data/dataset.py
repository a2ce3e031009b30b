"""Opens a dataset folder in NVTabular's layout, whether ctrforge or NVTabular wrote it."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrforge.data.decode import Origin, is_list, outside_slot
from ctrforge.data.file_list import FILE_LIST, read_file_list
from ctrforge.data.parquet import open_parquet
from ctrforge.data.pbtxt import Feature, read_features
from ctrforge.data.schema import Provenance, Schema, Slot, Task
from ctrforge.errors import DataError, SettingsError, listing
from ctrforge.io.folder import Format, StoredFolder
from ctrforge.io.paths import read_json
from ctrforge.log import log

# Version 2 has row weights or downsampled negatives, and version 3 has sequences, missing labels or labels
# of two tasks. Any other dataset is still written as version 1.
DATASET_FORMAT = Format("dataset", 3, "_manifest.json", DataError, unchecked_suffix=".parquet")
FINGERPRINT_KEY = b"ctrforge.workflow_fingerprint"
WEIGHT_KEY = b"ctrforge.weight"
NEGATIVE_RATE_KEY = b"ctrforge.negative_rate"
METADATA_FILE = "_metadata.json"
SCHEMA_FILE = "schema.pbtxt"
_DIGEST_BYTES = 256 << 20
_ROLE_TAGS = {"labels": "target", "conts": "continuous", "cats": "categorical"}


@dataclass(frozen=True)
class Part:
    """One Parquet file of a dataset, as its footer describes it. `row_groups` has each group's row count."""

    path: Path
    row_groups: tuple[int, ...]
    fields: pa.Schema
    integer_ranges: dict[str, tuple[int, int]]

    @classmethod
    def open(cls, path: Path) -> "Part":
        with open_parquet(path) as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            return cls(
                path, tuple(group.num_rows for group in groups), file.schema_arrow, _integer_ranges(groups)
            )

    @property
    def rows(self) -> int:
        return sum(self.row_groups)

    @cached_property
    def columns(self) -> list[str]:
        return self.fields.names

    @cached_property
    def list_columns(self) -> set[str]:
        return {field.name for field in self.fields if is_list(field.type)}


def stamped_fingerprint(fields: pa.Schema) -> str | None:
    """The workflow fingerprint in a Parquet file's metadata, or None if ctrforge didn't write the file."""
    return (fields.metadata or {}).get(FINGERPRINT_KEY, b"").decode(errors="replace") or None


def _integer_ranges(groups: Sequence[pq.RowGroupMetaData]) -> dict[str, tuple[int, int]]:
    """The smallest and largest value of each integer column, from the row groups' statistics."""
    ranges: dict[str, tuple[int, int]] = {}
    for group in groups:
        for chunk in map(group.column, range(group.num_columns)):
            found = chunk.statistics
            name = re.sub(r"\.list\.(element|item)$", "", chunk.path_in_schema)
            if found is not None and found.has_min_max and isinstance(found.min, int):
                low, high = ranges.get(name, (found.min, found.max))
                ranges[name] = min(low, found.min), max(high, found.max)
    return ranges


@dataclass(frozen=True)
class Dataset:
    """A preprocessed dataset on disk: its Parquet files, its columns by role, and its workflow's identity."""

    source: Path
    folder: StoredFolder
    parts: tuple[Part, ...]
    labels: tuple[str, ...]
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    provenance: Provenance

    @classmethod
    def open(cls, source: Path, schema_file: Path | None = None) -> "Dataset":
        """Opens a dataset's folder or file list, reading only its metadata and Parquet footers.

        `schema_file` replaces the dataset's own schema.pbtxt.
        """
        if not os.path.exists(source):
            raise DataError(f"{source} does not exist. Give a dataset folder or its file list.")
        root, list_name = (source, FILE_LIST) if source.is_dir() else (source.parent, source.name)
        folder = StoredFolder.open(root, DATASET_FORMAT)
        if source.is_dir() and not os.path.exists(folder.path(FILE_LIST)):
            inner = [file.parent for file in sorted(source.glob(f"[!.]*/{FILE_LIST}"))]
            choices = [*inner, *sorted(source.glob("*file_list*.txt"))]
            remedy = f"Name one of {listing(choices)}" if choices else "Run `ctrforge preprocess` to make one"
            raise DataError(f"{source} has no {FILE_LIST}, so it is not a finished dataset. {remedy}.")
        paths = read_file_list(folder, list_name)
        # As in HugeCTR, the metadata files lie beside the first data file.
        if paths[0] != folder.path(paths[0].name):
            folder = StoredFolder.open(paths[0].parent, DATASET_FORMAT)
        parts = tuple(map(Part.open, paths))
        if not any(part.rows for part in parts):
            raise DataError(f"{source} has no rows. Preprocess files that have some.")

        _check_descriptions(folder, [METADATA_FILE] if schema_file else [METADATA_FILE, SCHEMA_FILE])
        stored_schemas = [file for file in (folder.path(SCHEMA_FILE), root / SCHEMA_FILE) if file.exists()]
        schema_file = schema_file or next(iter(stored_schemas), None)
        features = read_features(schema_file) if schema_file else []
        labels, dense, categorical = _read_roles(folder, parts, features)
        sizes = {f.name: f.cardinality for f in features if f.cardinality and f.name in categorical}
        stamps = {str(part.path): stamp for part in parts if (stamp := stamped_fingerprint(part.fields))}
        recorded = Provenance.of_dataset(folder.manifest)
        fingerprint = recorded.fingerprint or next(iter(stamps.values()), None)
        provenance = replace(recorded, fingerprint=fingerprint, cardinalities=sizes)
        for path, stamp in stamps.items():
            provenance.check_same(Provenance(stamp), f"the rest of {source}", path)
        _warn_of_rewritten_parts(folder, parts)
        return cls(source, folder, parts, labels, dense, categorical, provenance)

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def task(self) -> Task:
        return self.folder.manifest.get("task", "binary")

    @property
    def sequences(self) -> dict[str, str]:
        """For each column that is a sequence, the column whose ids it has."""
        return self.folder.manifest.get("sequences", {})

    @property
    def regression_labels(self) -> tuple[str, ...]:
        """In a mixed task, the labels that are quantities."""
        return tuple(self.folder.manifest.get("regression_labels", ()))

    @property
    def missing_labels(self) -> Mapping[str, Mapping[str, Any]]:
        """What `LabelCounts` recorded of each label that some rows lack."""
        return self.folder.manifest.get("missing_labels", {})

    @cached_property
    def weight(self) -> str | None:
        """The name of the column that holds the rows' weights, if there is one."""
        return self._common_setting("weight", WEIGHT_KEY)

    @cached_property
    def negative_rate(self) -> float:
        """The share of the negative rows that preprocessing kept."""
        return float(self._common_setting("negative_rate", NEGATIVE_RATE_KEY) or 1)

    def _common_setting(self, name: str, key: bytes) -> str | None:
        """The value of a flag of `preprocess`, which must be the same for all files.

        Each file is stamped with it, because the files may come from several folders.
        """
        files: dict[str | None, Path] = {}
        for part in self.parts:
            value = (part.fields.metadata or {}).get(key, b"").decode(errors="replace")
            if not value and part.path == self.folder.path(part.path.name):  # another tool has rewritten it
                value = str(self.folder.manifest.get(name, ""))
            files.setdefault(value or None, part.path)
        if len(files) > 1:
            first, second, *_ = (
                f"{path} with --{name} {value}" if value else f"{path} without --{name}"
                for value, path in files.items()
            )
            raise DataError(
                f"the files were not preprocessed alike: {first}, and {second}.",
                f"Preprocess all of them with the same --{name}.",
            )
        return next(iter(files))

    def digest(self) -> str:
        """A hash of the data files that identifies the dataset, wherever it is stored.

        Of a large dataset, only the end of each file is hashed. Its footer has each column chunk's size and
        range.
        """
        digest = hashlib.sha256()
        bytes_per_file = _DIGEST_BYTES // len(self.parts)
        is_small = sum(part.path.stat().st_size for part in self.parts) <= _DIGEST_BYTES
        for part in self.parts:
            with open(part.path, "rb") as stream:
                size = stream.seek(-8, os.SEEK_END) + 8
                footer = int.from_bytes(stream.read(4), "little") + 8
                stream.seek(0 if is_small else max(size - max(bytes_per_file, footer), 0))
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def schema(self, slot_sizes: Sequence[int] = ()) -> Schema:
        """The dataset's columns as a Schema. `slot_sizes`, if given, replace the recorded cardinalities."""
        if slot_sizes and len(slot_sizes) != len(self.categorical):
            raise SettingsError(
                f"--slot_size_array has {len(slot_sizes)} sizes, but {self.source} has "
                f"{len(self.categorical)} categorical columns. Give one for each, or leave the flag out."
            )
        sizes = dict(zip(self.categorical, slot_sizes, strict=False)) or self.provenance.cardinalities
        unsized = [name for name in self.categorical if name not in sizes]
        if unsized:
            raise DataError(
                f"{self.source}, column {unsized[0]!r}: no {SCHEMA_FILE} gives its cardinality, so it may "
                "hold raw ids. Run `ctrforge preprocess` first, or give --schema or --slot_size_array."
            )
        if sum(sizes.values()) >= 2**63:
            raise SettingsError("the slot sizes add up to more than a 64-bit key holds. Give smaller ones.")
        for name, item in self.sequences.items():
            if sizes[name] != sizes[item]:
                raise SettingsError(
                    f"the sequence {name!r} has the ids of {item!r}, but their slot sizes are "
                    f"{sizes[name]:,} and {sizes[item]:,}.",
                    "Give both the same size.",
                )
        lists = self.parts[0].list_columns
        slots = tuple(
            Slot(name, sizes[name], name in lists, self.max_keys(name), self.sequences.get(name))
            for name in self.categorical
        )
        after = {
            name: each["known_after"] for name, each in self.missing_labels.items() if "known_after" in each
        }
        return Schema(
            self.labels,
            self.dense,
            (slots,),
            task=self.task,
            regression_labels=self.regression_labels,
            known_after=after,
            positive_rates=self.folder.manifest.get("positive_rates", {}),
        )

    def max_keys(self, column: str) -> int:
        """The length to which a sequence is cut, or that of another column's longest list, and at least 1."""
        if column in self.sequences:
            return self.folder.manifest["max_keys"][column]
        is_described = all(part.path == self.folder.path(part.path.name) for part in self.parts)
        if is_described and column in self.folder.manifest.get("max_keys", {}):
            return self.folder.manifest["max_keys"][column]
        longest = 1
        for part in self.parts:
            if column in part.list_columns:
                with open_parquet(part.path) as file:
                    for rows in file.iter_batches(columns=[column]):
                        longest = max(longest, pc.max(pc.list_value_length(rows[column])).as_py() or 0)
        return longest

    def check_fits(self, schema: Schema) -> None:
        """Checks that every file has the schema's columns, and ids within the slot sizes.

        It reads only the footers, and so finds at the start what would otherwise stop a run hours later.
        """
        for part in self.parts:
            origin = Origin(str(part.path))
            for name in schema.columns:
                if part.columns.count(name) != 1:
                    problem = f"the model needs one such column, and the file has {listing(part.columns)}."
                    raise origin.error(name, f"{problem} Use data made like the training data.")
            if schema.fixed_offsets is not None:  # as in HugeCTR, ids are then not checked
                continue
            for slot in schema.slots:
                for value in part.integer_ranges.get(slot.name, ()):
                    if not 0 <= value < slot.size:
                        raise origin.error(slot.name, outside_slot(value, slot))


def _check_descriptions(folder: StoredFolder, names: Sequence[str]) -> None:
    """Refuses an edit to the files that give a dataset's roles and sizes, if its manifest lists them."""
    for name in names:
        if name in folder.manifest.get("files", ()) and folder.path(name).exists():
            folder.verified(name)


def _warn_of_rewritten_parts(folder: StoredFolder, parts: Sequence[Part]) -> None:
    """Warns of data files whose size has changed. Other tools may write them, so they are still read."""
    recorded = {folder.path(name): entry["bytes"] for name, entry in folder.manifest.get("files", {}).items()}
    paths = [part.path for part in parts if part.path in recorded]
    if changed := [path.name for path in paths if path.stat().st_size != recorded[path]]:
        log.warning(
            f"{folder.root} has files that were changed after preprocessing: {listing(changed)}. "
            "If that was not intended, preprocess again."
        )


def _read_roles(
    folder: StoredFolder, parts: Sequence[Part], features: Sequence[Feature]
) -> tuple[tuple[str, ...], ...]:
    """Reads the names of the label, continuous and categorical columns, each in the file's order."""
    file = folder.path(METADATA_FILE)
    columns = parts[0].columns
    metadata = read_json(file, DataError) if file.exists() else {}
    try:
        recorded_rows = {
            Path(e["file_name"]).name: int(e["num_rows"]) for e in metadata.get("file_stats", [])
        }
        roles = [
            tuple(columns[i] for i in sorted(e["index"] for e in metadata.get(r, []))) for r in _ROLE_TAGS
        ]
    except (KeyError, TypeError, IndexError, ValueError):
        raise DataError(
            f"{file} is damaged, or does not describe {parts[0].path}. Restore it, or preprocess again."
        ) from None
    for part in parts:
        rows = part.rows
        if part.path == folder.path(part.path.name) and recorded_rows.get(part.path.name, rows) != rows:
            raise DataError(
                f"{part.path} has {rows:,} rows, but {file} records {recorded_rows[part.path.name]:,}. "
                "Restore the dataset, or preprocess again."
            )
    if not any(roles):
        tags = {feature.name: feature.tags for feature in features}
        roles = [tuple(name for name in columns if tag in tags.get(name, ())) for tag in _ROLE_TAGS.values()]
        if not roles[0] and "label" in columns:  # NVTabular leaves the label untagged
            roles[0] = ("label",)
    labels, dense, categorical = roles
    dense, categorical = (tuple(name for name in role if name not in labels) for role in (dense, categorical))
    if not labels or not (dense or categorical):
        raise DataError(
            f"{file} is missing, or names no {'feature' if labels else 'label'} columns. Preprocess again; "
            "with NVTabular, pass cats, conts and labels to to_parquet."
        )
    return labels, dense, categorical
