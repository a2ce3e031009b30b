"""Lists the data files that paths, folders and patterns stand for. Only their names are looked at."""

import collections
import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from ctrforge.data.dataset import DATASET_FORMAT
from ctrforge.errors import DataError, listing
from ctrforge.io import mirror
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.store.model import WORKFLOW_FORMAT
from preprocess.readers import delta
from preprocess.readers.formats import COMPRESSION_SUFFIXES

PARQUET_KINDS = {"parquet", "parq", "pq"}
_TEXT_TABLE_KINDS = {"csv", "tsv", "jsonl", "ndjson"}
# What Spark, Hadoop, Dask and operating systems leave beside the data. These never hold rows.
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(committed|started)_.*|_delta_log|.*\.crc|.*_\$folder\$|"
    r"\.DS_Store|\._.*|__MACOSX|Thumbs\.db|desktop\.ini|\.git\w*|\.keep"
)
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|notice|(md5|sha\d+)sums)([-._].*)?|manifest|"
    r".*\.(md|rst|pdf|html?|png|jpe?g|py|ipynb|sh|sql|ya?ml|toml|pbtxt|md5|sha\d+|metadata)",
    re.IGNORECASE,
)
_UNFINISHED = re.compile(r".*(\.(bak|orig|old|tmp|swp|crdownload|inprogress|_COPYING_)|~)|~\$.*")
_MAX_NAMES_LOGGED = 50


@dataclass(frozen=True)
class DataFile:
    """A file that may hold rows."""

    path: Path
    # The values that the folders of a Hive partitioning, such as `day=1/`, give to all of its rows.
    folder_values: Mapping[str, str | None]
    # The keys among those that the user's path leaves open, because they lie below the folder that it names.
    open_keys: Sequence[str] = ()
    # Whether its name leaves it open that the file is something other than a part of the table.
    is_doubtful: bool = False


@dataclass
class PassedOver:
    """The files that are not read, by the reason for it."""

    # Files that may hold rows, and files that can't.
    warnings: dict[str, list[object]] = field(default_factory=lambda: collections.defaultdict(list))
    notes: dict[str, list[object]] = field(default_factory=lambda: collections.defaultdict(list))

    def log(self) -> None:
        for write, by_reason in ((log.info, self.notes), (log.warning, self.warnings)):
            for reason, names in by_reason.items():
                write(f"passed over {listing(names, _MAX_NAMES_LOGGED)}: {reason}")

    def describe(self) -> str:
        """All files and reasons, for an error message."""
        by_reason = {**self.warnings, **self.notes}
        return " ".join(f"Passed over {listing(names)}: {reason}" for reason, names in by_reason.items())


def find_files(location: str) -> list[Path]:
    """The paths of the data files that one path, folder or pattern stands for."""
    return [file.path for file in Lister().files_at(location)]


def kind_of(name: str) -> str:
    """A file's suffix without compression or numbering: `csv` for `a.csv.2.gz` and for `a.csv000`."""
    suffixes = (suffix for suffix in name.lower().split(".")[:0:-1] if suffix not in COMPRESSION_SUFFIXES)
    return next(filter(None, (re.sub(r"[-_]*\d[-_\dt:]*$", "", suffix) for suffix in suffixes)), "")


class Lister:
    """Lists the files of all the locations that are given for one input, so that each file comes once."""

    def __init__(self, has_several_locations: bool = False) -> None:
        self.passed_over = PassedOver()
        # A shell expands `folder/*` to names that the user didn't choose one by one.
        self._may_be_expanded = has_several_locations
        # The first name of each file and folder, by its real path.
        self._first_names: dict[str, Path] = {}
        self._named: set[Path] = set()
        self._real_folder = functools.cache(os.path.realpath)
        self._delta_files = functools.cache(self._find_delta_files)
        self._folder_values = functools.cache(_parse_partitioning)

    def files_at(self, location: str) -> list[DataFile]:
        """The data files at one location, in natural order, in which day_2 comes before day_10."""
        path = local_path(location)
        is_pattern = not os.path.lexists(path) and glob.has_magic(location)
        if is_pattern:
            root = next(folder for folder in path.parents if not glob.has_magic(str(folder)))
            mirror.sync_listing(root)
            entries = sorted(set(_matching(root, path.relative_to(root).parts)))
            if not entries:
                raise DataError(f"no file matches {location}. Check the pattern.")
            # A name that the pattern spells out was chosen, even if it is a hidden one.
            spelled = [part for part in path.parts if part[0] in "._" and part.strip("_.*")]
            found: list[Path] = []
            for entry in sorted(entries, key=os.path.islink):
                parts = entry.relative_to(root).parts
                matched = [part for part in parts if not any(fnmatch.fnmatchcase(part, s) for s in spelled)]
                found += self._visit(entry, matched)
        elif os.path.isdir(path) and not (self._may_be_expanded and _is_clutter(path.name)):
            root = path
            found = list(self._walk(path))
        else:
            return self._named_file(path)
        found = [file for file in dict.fromkeys(found) if self._is_current(file)]
        if not found and not self._may_be_expanded:
            raise DataError(
                f"{location} has no data files.",
                self.passed_over.describe() or "Give Parquet, CSV, TSV or JSON Lines files.",
            )
        # A link gives way to the file that it leads to, whose folders may be partitions.
        found = [file for file in sorted(found, key=os.path.islink) if self._is_new(file)]
        found.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
        kinds = [kind_of(file.name) for file in found]
        certain = _certain_kinds(kinds)
        fixed = self._folder_values(root)
        files = []
        for file, kind in zip(found, kinds, strict=True):
            values = self._folder_values(file.parent)
            files.append(
                DataFile(file, values, [key for key in values if key not in fixed], kind not in certain)
            )
        return files

    def _named_file(self, path: Path) -> list[DataFile]:
        """The file that a location names, unless it is clutter among several, or was already listed."""
        if self._may_be_expanded and os.path.exists(path) and _is_clutter(path.name):
            if not _MARKER.fullmatch(path.name):
                self.passed_over.notes["not data, going by the name."].append(path)
            return []
        _check_is_file(path)
        if self._may_be_expanded and not self._is_current(path):
            return []
        if path in self._named:
            log.warning(f"{path} is named more than once, and its rows are read each time.")
        elif not self._is_new(path):
            return []
        self._named.add(path)
        return [DataFile(path, self._folder_values(path.parent))]

    def _walk(self, folder: Path) -> Iterator[Path]:
        """Yields the files below a folder, following links."""
        if not self._is_new(folder):
            return
        entries = _entries(folder)
        _refuse_versioned_table(folder, {entry.name for entry in entries})
        for entry in entries:
            yield from self._visit(folder / entry.name, [entry.name])

    def _visit(self, path: Path, parts: Sequence[str]) -> Iterator[Path]:
        """Yields the files at a path that a folder or a pattern led to. `parts` are the names on the way."""
        if any(map(_MARKER.fullmatch, parts)):
            return
        if any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in parts):
            self.passed_over.warnings["a name that begins with . or _ is hidden."].append(path)
        elif os.path.isdir(path):
            if _is_our_output(path):
                self.passed_over.notes["written by ctrforge."].append(path)
            else:
                yield from self._walk(path)
        elif _DOCUMENT.fullmatch(path.name):
            self.passed_over.notes["not data, going by the name."].append(path)
        elif _UNFINISHED.fullmatch(path.name):
            self.passed_over.warnings["a backup or an unfinished copy, going by the name."].append(path)
        else:
            _check_is_file(path)
            yield path

    def _is_new(self, path: Path) -> bool:
        """Whether a file or folder was not yet listed under any name. Notes it as passed over if it was."""
        if os.path.islink(path) or path.name in ("", ".."):
            real = os.path.realpath(path)
        else:
            real = os.path.join(self._real_folder(path.parent), path.name)
        if real not in self._first_names:
            self._first_names[real] = path
            return True
        if path != self._first_names[real]:
            self.passed_over.notes[f"the same as {self._first_names[real]}, which is read once."].append(path)
        return False

    def _is_current(self, file: Path) -> bool:
        """Whether a file is outside any Delta Lake table, or else in the table's latest version."""
        current = self._delta_files(file.parent)
        if current is None or file in current:
            return True
        self.passed_over.notes["not in the current version of the Delta Lake table."].append(file)
        return False

    def _find_delta_files(self, folder: Path) -> set[Path] | None:
        """The current files of the Delta Lake table that `folder` is, or is a partition of."""
        if os.path.isdir(folder / delta.LOG_FOLDER):
            return delta.current_files(folder)
        return self._delta_files(folder.parent) if "=" in folder.name else None


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name and with links last."""
    try:
        return sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError as error:
        raise DataError(f"{folder} can't be read: {error.strerror}.", "Check its owner and mode.") from None


def _matching(path: Path, patterns: Sequence[str], above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yields the paths below `path` whose parts match `patterns`.

    Unlike `glob.glob`, it refuses a folder that can't be listed, and doesn't follow a loop of links.
    """
    if not patterns or list(patterns) == ["**"]:
        yield path
    elif not glob.has_magic(patterns[0]):
        if os.path.lexists(path / patterns[0]):
            yield from _matching(path / patterns[0], patterns[1:], above)
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
        is_recursive = patterns[0] == "**"
        if is_recursive:
            yield from _matching(path, patterns[1:])
        for entry in _entries(path):
            is_visible = entry.name[0] != "." or patterns[0][0] == "."
            if is_visible and fnmatch.fnmatchcase(entry.name, patterns[0]):
                rest = patterns if is_recursive else patterns[1:]
                if not is_recursive or os.path.isdir(entry):
                    yield from _matching(path / entry.name, rest, (*above, real) if is_recursive else ())


def _is_clutter(name: str) -> bool:
    return bool(_MARKER.fullmatch(name) or _DOCUMENT.fullmatch(name)) or name == "_temporary"


def _is_our_output(folder: Path) -> bool:
    """Whether a folder is a dataset, a workflow or a model that ctrforge wrote, or is writing."""
    manifests = (DATASET_FORMAT.manifest_name, WORKFLOW_FORMAT.manifest_name)
    has_file_list = os.path.exists(folder / "_file_list.txt") or os.path.isdir(folder / "categories")
    is_stored = has_file_list and any(os.path.exists(folder / name) for name in manifests)
    return is_stored or os.path.exists(folder / "workflow" / WORKFLOW_FORMAT.manifest_name)


def _check_is_file(path: Path) -> None:
    if os.path.isfile(path):
        return
    try:
        os.stat(path)
    except FileNotFoundError:
        problem = "is a link to a file that does not exist" if os.path.islink(path) else "does not exist"
        raise DataError(f"{path} {problem}. Check the path.") from None
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    raise DataError(f"{path} is not a regular file, and it must be read twice. Save it to a file first.")


def _refuse_versioned_table(folder: Path, names: set[str]) -> None:
    """Refuses a table whose folder keeps the files of earlier versions, which would double its rows."""
    is_iceberg = "metadata" in names and any((folder / "metadata").glob("*.metadata.json"))
    if is_iceberg or ".hoodie" in names:
        raise DataError(
            f"{folder} is an Apache {'Iceberg' if is_iceberg else 'Hudi'} table, "
            "whose files may hold rows that were deleted or replaced.",
            "Export its rows to plain Parquet. If rows were only ever appended, give a pattern such as "
            f"'{folder}/**/*.parquet'.",
        )


def _certain_kinds(kinds: Sequence[str]) -> set[str]:
    """Which of the kinds of file in a folder are surely parts of its table, and must be readable."""
    counts = collections.Counter(kinds)
    if clear := PARQUET_KINDS & set(counts) or _TEXT_TABLE_KINDS & set(counts):
        return clear
    return {kind for kind, count in counts.items() if 2 * count > len(kinds)}


def _parse_partitioning(folder: Path) -> dict[str, str | None]:
    """The keys and values in the names of a folder and its parents, such as `city=New%20York`."""
    segments = [part for part in folder.parts if re.match(r"[^=]+=", part)]
    if not segments:
        return {}
    from pyarrow import dataset  # slow to import

    keys = dict.fromkeys(unquote(segment.partition("=")[0]) for segment in segments)
    try:
        partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
        values = dataset.get_partition_keys(partitioning.parse("/".join([*segments, ""])))
    except (pa.ArrowInvalid, UnicodeError):
        raise DataError(f"{folder} names a partition that is not UTF-8 text.", "Rename the folder.") from None
    return {key: values.get(key) or None for key in keys}
