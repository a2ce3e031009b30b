"""The record of a search, from which an interrupted one resumes."""

import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from ctrforge.errors import OutputError, SettingsError
from ctrforge.io import mirror
from ctrforge.io.folder import Format, check_version
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import local_path, read_json
from ctrforge.runtime import user_code
from preprocess.readers.signatures import checksums_at, signature_of
from preprocess.readers.sources import as_sources
from trainer.auto.settings import AutoSettings

SEARCH_FORMAT = Format("search", 1, "search.json", OutputError)
FOLDER = "auto"
# These change how fast the files are read, and not what becomes of them.
_NOT_IN_IDENTITY = ("num_workers", "memory_limit", "scheduler")


class Journal:
    """Remembers the result of each finished step of a search, in `auto/search.json` in the model's folder."""

    def __init__(self, settings: AutoSettings) -> None:
        self.location = os.path.join(settings.model_location, FOLDER)
        self.folder = local_path(self.location)
        self._file = self.folder / SEARCH_FORMAT.manifest_name
        self._identity = _identity(settings)
        self.steps: dict[str, Any] = {}
        stored = read_json(self._file, OutputError) if self._file.exists() else {}
        if stored.get("format") == SEARCH_FORMAT.name:
            check_version(self._file, stored.get("format_version"), SEARCH_FORMAT)
            if stored.get("identity") == self._identity and not settings.restart:
                self.steps = stored["steps"]
            elif "published" in stored["steps"] and "result" not in stored["steps"] and not settings.restart:
                raise SettingsError(
                    f"{self.location} holds an unfinished search with other files or flags.",
                    "Repeat its command to resume it, or add --restart to discard it.",
                )
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise OutputError(
                f"{self.location} holds files that ctrforge did not write.",
                "Move them away, or choose another --model_dir.",
            )
        if not self.steps:
            self._save()
            self.discard_work()

    def work(self, name: str) -> str:
        """The path or gs:// URL of a temporary dataset or model."""
        return os.path.join(self.location, "work", name)

    def discard_work(self, name: str = "") -> None:
        """Deletes one temporary dataset or model, or by default all of them."""
        mirror.discard(local_path(self.work(name)))

    def once(self, step: str, run: Callable[[], Any]) -> Any:
        """The recorded result of a step. If it has none, `run` computes it, as JSON data."""
        if step not in self.steps:
            self.record(step, run())
        return self.steps[step]

    def record(self, step: str, result: Any) -> None:
        self.steps[step] = json.loads(json.dumps(result))
        self._save()

    def _save(self) -> None:
        content = {"format": SEARCH_FORMAT.name, "format_version": SEARCH_FORMAT.version}
        with replacing_file(self._file) as stream:
            stream.write(
                json.dumps({**content, "identity": self._identity, "steps": self.steps}, indent=1).encode()
            )


def _identity(settings: AutoSettings) -> str:
    """A hash of the flags and the input files, which a search must share with the one that it resumes."""
    values = {**settings.for_preprocessing(), "engine": settings.for_engine()["engine"]}
    inputs = {
        "train": settings.train,
        "valid": settings.valid,
        "join": [str(j).rpartition(":")[0] for j in settings.join],
    }
    if settings.known_values:  # otherwise left out, so that a search of an earlier release resumes
        inputs["known_values"] = [str(each).rpartition(":")[0] for each in settings.known_values]
    described = {
        name: value for name, value in values.items() if name not in (*_NOT_IN_IDENTITY, "train", "valid")
    }
    for name, given in inputs.items():
        described[f"{name} files"] = (
            [signature_of(source) for source in as_sources(list(given), name)] if given else []
        )
    if hasattr(settings.workflow, "features"):
        described["workflow"] = repr((settings.workflow.features, settings.workflow.labels))
    elif settings.workflow:
        path = local_path(user_code.split(os.fspath(settings.workflow))[0])
        described["workflow files"] = checksums_at(path)
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()
