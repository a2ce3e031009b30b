"""Makes sure that a job can reach every file that its flags name."""

import ast
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctrforge.data.dataset import DATASET_FORMAT
from ctrforge.data.file_list import FILE_LIST, is_dataset
from ctrforge.data.joined import newest_of_lineage
from ctrforge.data.schema import Provenance
from ctrforge.errors import CtrforgeError, DataError, SettingsError
from ctrforge.io import bucket
from ctrforge.io.bigquery import Table, is_table
from ctrforge.io.folder import StoredFolder, checksum
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import bucket_name, local_path
from ctrforge.log import log
from ctrforge.models.sequential import split_vectors_flag
from ctrforge.runtime import user_code
from ctrforge.store.model import WORKFLOW_FORMAT
from preprocess.readers.folders import find_files
from preprocess.recipes import open_workflow
from preprocess.workflow.joins import split_join_flag
from vertex.forwarded import without_flag

# The settings whose files are small enough to upload. `model` and `workflow` may end in `:name`.
_STAGED_SETTINGS = ("config", "schema", "model", "workflow")
# The settings whose data must already be in a bucket.
_RAW_SETTINGS = ("train", "valid", "join", "known_values", "data")
_DATA_SETTINGS = (
    *_RAW_SETTINGS,
    "train_data",
    "valid_data",
    "init_from",
    "vocabularies",
    "vectors",
    "model_dir",
    "baseline",
)
_RAW_SUFFIXES = {".csv", ".gz", ".parquet", ".tsv"}


def as_url(location: str) -> str | None:
    """The gs:// URL of a location in a bucket or under /gcs/, or None for any other location."""
    url = location.replace("/gcs/", "gs://", 1) if location.startswith("/gcs/") else location
    return f"gs://{bucket_name(url)}" if url.startswith("gs://") else None


def local_file(name: str, value: Any) -> str | None:
    """The file on this machine that a setting's value names, or None if it names none."""
    location = user_code.split(str(value))[0] if name in ("model", "workflow") else str(value)
    is_file = name in _STAGED_SETTINGS and (name != "model" or location.endswith(".py"))
    return location if is_file and not as_url(location) else None


def path_in(name: str, value: str) -> str:
    """The path in a setting's value, without the column that a value such as FILE:KEY names."""
    if name in ("join", "known_values"):
        return split_join_flag(value, f"--{name}")[0]
    return split_vectors_flag(value)[0] if name == "vectors" else value


def data_urls(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The setting's name and the URL of each input that the job will read. Refuses local data."""
    urls = []
    for name in (*_DATA_SETTINGS, "schema"):
        if name not in given:
            continue
        locations = given[name] if isinstance(given[name], list) else [given[name]]
        for location in map(str, locations):
            location = path_in(name, location)
            if name in _RAW_SETTINGS and is_table(location):
                urls.append((name, Table.at(location).url))
            elif url := as_url(location):
                urls.append((name, url))
            elif name in _DATA_SETTINGS:
                raise SettingsError(
                    f"--{name} is {location}, which the job can't reach. Copy it to a bucket, and give gs://..."
                )
    return urls


def check_exist(urls: Sequence[tuple[str, str]]) -> None:
    """Checks that a job's inputs exist and are of the right kind, without downloading them.

    Several training datasets must be of one lineage, which their manifests show.
    """
    is_window = sum(name == "train_data" for name, _ in urls) > 1
    training = {}
    for name, url in urls:
        if is_table(url):  # even a read that is never used needs the rights that only the job may have
            continue
        try:
            path = local_path(url)
        except DataError as error:  # the job's service account may have rights that the user lacks
            log.warning(error)
            continue
        if name in _RAW_SETTINGS and not (name == "data" and is_dataset(path)):
            find_files(url)
        elif not os.path.exists(path):
            raise DataError(f"{url} does not exist. Check the path.")
        is_raw = (
            not (path / FILE_LIST).exists() if path.is_dir() else bool(_RAW_SUFFIXES & set(path.suffixes))
        )
        if name in ("train_data", "valid_data") and is_raw:
            raise DataError(
                f"--{name}: {url} is no dataset. Give a folder that `ctrforge vertex preprocess` wrote."
            )
        if name == "train_data" and is_window:
            folder = StoredFolder.open(path if path.is_dir() else path.parent, DATASET_FORMAT)
            training[url] = Provenance.of_dataset(folder.manifest)
    if training:
        newest_of_lineage(training)


def warn_of_distant_buckets(urls: Sequence[str], region: str) -> None:
    """Warns of each bucket that is not in the job's region.

    Google supports only regional buckets in training jobs, and another region is slow and costs more.
    """
    for name in dict.fromkeys(bucket_name(url).partition("/")[0] for url in urls if not is_table(url)):
        try:
            location = bucket.location(name)
        except CtrforgeError:
            location = None
        if location is None:
            log.warning(f"the location of gs://{name} can't be read from here. Check that it is {region}.")
        elif location != region:
            log.warning(
                f"gs://{name} is in {location}, and the job runs in {region}. Vertex AI doesn't support "
                "dual- or multi-region buckets, and one in another region is slower and costs more. Use a "
                "bucket in the job's --region."
            )


@dataclass
class StagedFlags:
    """A job's flags, and the local files that must be uploaded under `output` for those flags to work."""

    words: list[str]
    output: str
    uploads: dict[str, Path] = field(default_factory=dict)

    def stage(self, given: Mapping[str, Any]) -> None:
        """Rewrites each flag that names a local file to name its copy, and adds the file to `uploads`."""
        given = {**given, "config": without_flag(self.words, "--config")[1]}
        for name in _STAGED_SETTINGS:
            if given.get(name) is None:
                continue
            if location := local_file(name, given[name]):
                url = self.add_upload(local_path(location).absolute(), name)
                suffix = str(given[name]).removeprefix(location)
                self.words = [*without_flag(self.words, f"--{name}")[0], f"--{name}={url}{suffix}"]
            elif name == "model" and ":" in str(given[name]) and ".py:" not in str(given[name]):
                log.info(f"{given[name]} must be installed in the image; only a file.py:function is staged")

    def add_upload(self, file: Path, name: str) -> str:
        """Adds a file and those that it needs to `uploads`, and returns the URL of its copy.

        The copy's folder is named after the content, so a later submission can't change a running job's
        files.
        """
        if name == "workflow" and (file.is_dir() or file.name == WORKFLOW_FORMAT.manifest_name):
            stored = open_workflow(file if file.is_dir() else file.parent)
            file = stored.root
            files = [stored.path(WORKFLOW_FORMAT.manifest_name), *stored.verified_files().values()]
        elif file.is_file():
            files = _with_local_imports(file) if file.suffix == ".py" else [file]
        else:
            raise SettingsError(f"--{name}: {file} does not exist. Check the path.")
        digest = hashlib.sha256("".join(map(checksum, files)).encode()).hexdigest()
        folder = f"{self.output}/staged/{digest[:12]}"
        self.uploads.update({f"{folder}/{path.relative_to(file.parent).as_posix()}": path for path in files})
        return f"{folder}/{file.name}"

    def upload(self) -> None:
        """Copies the staged files to the bucket."""
        for url, file in self.uploads.items():
            log.info(f"copying {file} to {url}")
            with replacing_file(local_path(url)) as stream:
                stream.write(file.read_bytes())


def _with_local_imports(file: Path) -> list[Path]:
    """A Python file, and the modules that it imports from its own folder, directly or not."""
    found = {file}
    unread = [file]
    while unread:
        for module in _imported(unread.pop(), file.parent):
            for candidate in (module.with_name(f"{module.name}.py"), module / "__init__.py"):
                if candidate not in found and file.parent in candidate.parents and candidate.is_file():
                    found.add(candidate)
                    unread.append(candidate)
    return sorted(found)


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Yields the path, without `.py`, at which each module that a file imports would lie under `root`."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # the job may never import it
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        prefix = getattr(node, "module", None)
        base = file.parents[min(level, len(file.parents)) - 1] if level else root
        for alias in node.names:
            parts = [*(prefix.split(".") if prefix else ()), *alias.name.split(".")]
            if level or parts[0] not in user_code.PACKAGES:
                yield from (base.joinpath(*parts[:length]) for length in range(1, len(parts) + 1))
