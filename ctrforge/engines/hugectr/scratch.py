"""Temporary folders for the data and model files that HugeCTR reads and writes."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.io.paths import writing

SCRATCH_PREFIX = "ctrforge-hugectr-"


@contextlib.contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`."""
    with writing(parent), tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent) as folder:
        yield Path(folder)


def scratch_root(settings: EngineSettings) -> Path:
    """The folder that --scratch_dir names, or else the system's temporary folder."""
    if settings.scratch_dir and not os.path.isdir(settings.scratch_dir):
        raise SettingsError(f"--scratch_dir {settings.scratch_dir} is no folder on a disk. Make it first.")
    return Path(settings.scratch_dir or tempfile.gettempdir()).absolute()
