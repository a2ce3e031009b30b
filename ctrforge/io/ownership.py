"""Tells which files belong to a stored folder, so that a write replaces only what it may.

Manifests are read leniently here, because a damaged or edited folder may still be written again.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ctrforge.errors import CtrforgeError, OutputError, listing
from ctrforge.io import mirror
from ctrforge.io.folder import Format, is_file_entry, stagings

# The manifest of each kind of folder that ctrforge stores.
_MANIFEST_NAMES = {
    "model": "manifest.json",
    "dataset": "_manifest.json",
    "workflow": "workflow.json",
    "export": "export.json",
    "study": "study.json",
}
# The most folders between a manifest and one of its files, as in workflow/categories/0.site.parquet.
_MAX_DEPTH = 3


def starts_as_record(file: Path, kind: str) -> bool:
    """Whether a file begins as ctrforge's JSON record of this `kind` does. A crash may have cut it short."""
    expected = f'{{"format":"{kind}","format_version":'.encode()
    try:
        with open(mirror.fetch(file), "rb") as stream:
            start = b"".join(stream.read(256).split())
    except OSError:
        return False
    return start.startswith(expected) or expected.startswith(start)


def listed_files(manifest: Path, kind: str) -> set[str] | None:
    """The names that a manifest lists, and its own. None if the file is no readable manifest of `kind`."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        content = json.loads(mirror.fetch(manifest).read_bytes())
        if content["format"] == kind and "format_version" in content:
            files = content.get("files", {})
            return {manifest.name, *(name for name in files if is_file_entry(name, files[name]))}
    return None


def check_replaceable(root: Path, format: Format, names: Iterable[str]) -> None:
    """Refuses to commit the files `names` to `root` if that would destroy a file that no commit put there."""
    names = [format.manifest_name, *names]
    for name in names:
        if os.path.isdir(root / name):
            raise OutputError(f"{root / name} is a folder, but a file goes there. Move it away.")
    for parent in {parent for name in names for parent in PurePosixPath(name).parents}:
        if os.path.isfile(root / parent):
            raise OutputError(f"{root / parent} is a file, but a folder goes there. Move it away.")
    present = [name for name in names if os.path.lexists(root / name)]
    if not present:
        return
    # The staging folders come first, because another writer may be moving its manifest out of one.
    manifests = [folder / format.manifest_name for folder in [*stagings(root), root]]
    listings = [listed_files(manifest, format.name) for manifest in manifests]
    if listings[-1] is None and _is_cut_short(manifests[-1], format):
        return  # which files it listed is unknown, and the folder must be repairable
    ours = {name for names_listed in listings for name in names_listed or ()}
    if listings[-1] is None and os.path.lexists(manifests[-1]):
        ours.discard(format.manifest_name)
    if theirs := [name for name in present if name not in ours]:
        raise OutputError(
            f"{root} has files that are no part of a saved {format.name}, and that would be lost: "
            f"{listing(theirs)}.",
            "Move them away, or use another folder.",
        )


def _is_cut_short(manifest: Path, format: Format) -> bool:
    """Whether an unreadable manifest is a damaged one of ours, and not another program's file."""
    return starts_as_record(manifest, format.name) and manifest.stat().st_size > 0


def check_not_stored(path: Path, below: Path | None = None) -> None:
    """Refuses to write to a file that is part of a model, dataset, workflow, export or study.

    With `below`, only the stored folders that enclose the folder `below` count.
    """
    if found := stored_folder_of(path, below):
        kind, folder = found
        raise OutputError(
            f"{path} is part of the {kind} in {folder}, which replacing it would damage.",
            "Write to another place.",
        )


def stored_folder_of(path: Path, below: Path | None = None) -> tuple[str, Path] | None:
    """The kind and the path of the outermost stored folder that a file is part of, if there is one."""
    if not os.path.exists(path):
        return None
    file = Path(os.path.realpath(path))
    folders = file.parents[:_MAX_DEPTH]
    if below:
        folders = tuple(folder for folder in folders if folder in Path(os.path.realpath(below)).parents)
    if mirror.object_name(file):  # nothing lies above a bucket
        folders = tuple(folder for folder in folders if mirror.object_name(folder))
    for folder in reversed(folders):
        if kind := _kind_that_lists(folder, file.relative_to(folder).as_posix()):
            return kind, folder
    return None


def _kind_that_lists(folder: Path, name: str) -> str | None:
    """The kind of the stored folder `folder`, if the file `name` is part of it."""
    with contextlib.suppress(OSError, CtrforgeError):  # what may be written need not be readable
        for kind, manifest_name in _MANIFEST_NAMES.items():
            if name in (listed_files(mirror.sync_listing(folder / manifest_name), kind) or ()):
                return kind
        # NVTabular's datasets have a file list in place of a manifest.
        file_list = mirror.fetch(mirror.sync_listing(folder / "_file_list.txt"))
        parts = [os.path.basename(os.fsdecode(line)) for line in file_list.read_bytes().splitlines()[1:]]
        if name in (*parts, file_list.name, "_metadata.json", "schema.pbtxt"):
            return "dataset"
    return None


def check_inputs_survive(inputs: Iterable[Path], root: Path, format: Format) -> None:
    """Refuses to replace the stored folder `root` if one of its files is an input of the same command."""
    names = listed_files(root / format.manifest_name, format.name) or ()
    replaced = {os.path.realpath(root / name) for name in names}
    if not replaced:
        return
    for file in inputs:
        if os.path.realpath(file) in replaced:
            raise OutputError(
                f"{file} is an input, and would be lost when {root} is replaced.", "Choose another --output."
            )
