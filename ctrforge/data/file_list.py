"""Reads and writes HugeCTR's file list: the number of data files, then one path on each line."""

import contextlib
import glob
import os
from collections.abc import Sequence
from pathlib import Path

from ctrforge.errors import AccessError, DataError
from ctrforge.io import mirror
from ctrforge.io.encoding import detect_encoding
from ctrforge.io.folder import StoredFolder, checksum
from ctrforge.io.paths import local_path, read_text

FILE_LIST = "_file_list.txt"


def write_file_list(file: Path, paths: Sequence[Path]) -> None:
    file.write_bytes(b"".join([b"%d\n" % len(paths), *(os.fsencode(path) + b"\n" for path in paths)]))


def is_dataset(path: Path) -> bool:
    """Whether a path is meant as a preprocessed dataset, and not as raw data.

    A pattern, a folder without a file list, and a file that is no file list are raw data.
    """
    if os.path.isdir(path):
        return any(path.glob("*file_list*.txt")) or any(path.glob(f"*/{FILE_LIST}"))
    return is_file_list(path) if os.path.isfile(path) else not glob.has_magic(str(path))


def is_file_list(path: Path) -> bool:
    """Whether the file starts with a line that holds only a count."""
    try:
        with open(mirror.fetch(path), "rb") as stream:
            start = stream.read(256)
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    lines = start.decode(detect_encoding(start), "replace").strip().splitlines()
    return bool(lines) and lines[0].strip().isdecimal()


def read_file_list(folder: StoredFolder, name: str) -> list[Path]:
    """The paths in the file list `name` of a folder, corrected if the dataset has been moved or copied."""
    file = folder.path(name)
    if not is_file_list(file):
        raise DataError(
            f"{file} is not a file list, whose first line is the count of files. Give a dataset folder or "
            f"its {FILE_LIST}; raw files need `ctrforge preprocess` first."
        )
    count, *entries = [line.strip() for line in read_text(file, DataError).splitlines() if line.strip()]
    if int(count) != len(entries):
        raise DataError(f"{file} announces {count} files but lists {len(entries)}. Correct its first line.")
    if not entries:
        raise DataError(f"{file} lists no files. Preprocess again.")

    # A folder's own list means the folder's own files, even while the original of a copy still exists.
    listed_folders = {Path(entry).parent for entry in entries}
    if name == FILE_LIST and len(listed_folders) == 1:
        original = listed_folders.pop() / name
        beside = [folder.path(os.path.basename(entry)) for entry in entries]
        if folder.manifest and folder.manifest["files"].get(name, {}).get("sha256") == checksum(file):
            return beside
        if not folder.manifest and any(map(os.path.exists, beside)) and _is_copy_of(file, original):
            return beside
    return [_locate(entry, file) for entry in entries]


def _is_copy_of(file: Path, original: Path) -> bool:
    """Whether a file list came from `original`: that file has the same content, or its folder is gone."""
    return not os.path.isdir(original.parent) or (original.is_file() and checksum(original) == checksum(file))


def _locate(entry: str, file_list: Path) -> Path:
    """Finds a listed file at its listed path, or else at any tail of that path below the list's folder."""
    if entry.startswith("/gcs/") and not os.path.exists(entry) and mirror.object_name(file_list):
        entry = entry.replace("/gcs/", "gs://", 1)
    parts = Path(entry).relative_to(Path(entry).anchor).parts
    endings = [file_list.parent.joinpath(*parts[start:]) for start in range(len(parts))]
    literal = []
    if "://" not in entry or not any(map(os.path.isfile, endings)):
        with contextlib.suppress(AccessError):  # a copied dataset may list another user's folder
            literal.append(local_path(entry))
    for candidate in [*literal, *endings]:
        if os.path.isfile(candidate):
            return candidate
    raise DataError(f"{file_list} lists {entry}, which is missing. Restore it, or correct the list.")
