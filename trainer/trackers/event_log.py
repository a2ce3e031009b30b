"""Writes `events.jsonl`, which lies beside the checkpoints during a run and in the model afterwards."""

import contextlib
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

from ctrforge import __version__
from ctrforge.engines.interface import Engine
from ctrforge.io import mirror
from ctrforge.runtime.environment import usable_cores
from trainer.trackers.events import Event, Sink
from trainer.trackers.log_file import LogFile

EVENTS_VERSION = 1
_FIRST_EVENT = re.compile(rb'{"event": "start", "time": .*, "format_version": \d+, "run_name": ')


class EventLog(Sink):
    """A sink that appends each event to a file, as a line of JSON."""

    name = "the event log"

    def __init__(self, file: Path, step: int) -> None:
        """Opens the log. A run that resumes at `step` keeps the events that led up to that step."""
        self._file = LogFile(file, b"".join(_lines_up_to(file, step)) if step else b"")

    @property
    def content(self) -> bytes:
        return bytes(self._file.content)

    def handle(self, event: Event) -> None:
        self._file.append(as_line(event))

    def close(self, succeeded: bool) -> None:
        """Removes the file, unless a failed run has made progress that a later start will need."""
        has_progress = self._file.content.count(b"\n") > 1
        if has_progress and not succeeded:
            self._file.close()
        else:
            self._file.remove()


def is_event_log(file: Path) -> bool:
    """Whether a file begins as a run's event log does. A kill may have left it empty."""
    try:
        with open(mirror.fetch(file), "rb") as stream:
            start = stream.read(1024)
    except OSError:
        return False
    return not start or bool(_FIRST_EVENT.match(start))


def as_line(event: Event) -> bytes:
    """Encodes an event as one line of JSON."""
    return json.dumps(event).encode("ascii") + b"\n"


def _lines_up_to(file: Path, step: int) -> list[bytes]:
    """The lines of an existing event log that come before the checkpoint of `step`."""
    if not os.path.exists(file):
        return []
    lines = []
    for line in mirror.fetch(file).read_bytes().splitlines():
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a kill may have cut it short
            event = json.loads(line)
            # The checkpoint's own step is evaluated again.
            if event["step"] < step or (event["step"] == step and event["event"] == "train"):
                lines.append(as_line(event))
    return lines


def hardware(engine: Engine) -> dict[str, Any]:
    """Describes the machine, the engine and the software versions, for the `start` event."""
    return {
        "engine": engine.name,
        "device": engine.device,
        "processor": _processor(),
        "cores": usable_cores(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "ctrforge": __version__,
        **engine.hardware(),
    }


def _processor() -> str:
    """The CPU's model name, or its architecture if the system gives no name."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
