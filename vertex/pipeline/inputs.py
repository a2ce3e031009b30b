"""What the files that a spec names hold, because a file may change while its name stays."""

from collections.abc import Mapping
from typing import Any

from ctrforge.io.bigquery import is_table
from ctrforge.io.paths import local_path
from ctrforge.log import quiet
from preprocess.readers.signatures import checksums_at, signature_of
from preprocess.readers.sources import as_sources
from vertex.jobs.staging import as_url, local_file, path_in


def named_file(key: str, value: Any) -> str | None:
    """The small file on this machine, such as a model's or a study's, that a section's key names."""
    return value if key == "study" and not as_url(value) else local_file(key, value)


def checksums(section: Mapping[str, Any]) -> dict[str, Any]:
    """The checksum of each small file on this machine that a section names."""
    files = {key: file for key, value in section.items() if (file := named_file(key, value))}
    return {key: checksums_at(local_path(file)) for key, file in files.items()}


def raw_signatures(section: Mapping[str, Any]) -> list[Any]:
    """The signature of each file of rows that a section names. A missing file raises DataError."""
    signatures: list[Any] = []
    for key in ("train", "valid", "join", "known_values", "vectors", "data"):
        given = section.get(key, [])
        for item in map(str, given if isinstance(given, list) else [given]):
            location = path_in(key, item)
            if not is_table(location):
                with quiet():  # the step itself tells of the files that it passes over
                    signatures += map(signature_of, as_sources(location, key))
    return signatures
