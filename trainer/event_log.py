"""`events.jsonl`: beside the checkpoints while a run lasts, and in the model once that is saved."""

import contextlib
import json
import os
import platform
from pathlib import Path
from typing import Any

from ctrforge import __version__
from ctrforge.engines.interface import Engine
from ctrforge.environment import usable_cores
from ctrforge.store import mirror
from ctrforge.store.paths import writing
from trainer.events import Event, Sink

EVENTS_VERSION = 1


class EventLog(Sink):
    """Opens its file for each write, because a bucket only takes a file when it is closed."""

    name = "the event log"

    def __init__(self, file: Path, step: int) -> None:
        """Of an earlier start's events, those stay that lead up to the checkpoint of `step`."""
        self._file, self._lines = file, _lines_up_to(file, step) if step else []
        with writing(file):
            file.write_text("".join(self._lines), encoding="ascii")

    def take(self, event: Event) -> None:
        self._lines.append(json.dumps(event) + "\n")
        with open(self._file, "a", encoding="ascii") as stream:
            stream.write(self._lines[-1])
        if event["event"] in ("start", "validation"):
            mirror.publish(self._file)

    def copy_to(self, file: Path) -> None:
        with writing(file):
            file.write_text("".join(self._lines), encoding="ascii")

    def close(self, succeeded: bool) -> None:
        has_progress = len(self._lines) > 1
        (mirror.publish if has_progress and not succeeded else mirror.remove)(self._file)


def _lines_up_to(file: Path, step: int) -> list[str]:
    lines = []
    for line in mirror.fetch(file).read_bytes().splitlines() if os.path.exists(file) else ():
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a kill may have cut it short
            event = json.loads(line)
            # The checkpoint's own step is evaluated again.
            if event["step"] < step or (event["step"] == step and event["event"] == "train"):
                lines.append(json.dumps(event) + "\n")
    return lines


def hardware(engine: Engine) -> dict[str, Any]:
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
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
