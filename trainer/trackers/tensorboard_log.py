"""Writes a run's events in TensorBoard's format."""

import io
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from trainer.trackers.events import Event, Sink, curves
from trainer.trackers.log_file import LogFile


class TensorBoard(Sink):
    """A sink that writes a run's curves and settings into a TensorBoard event file."""

    name = "TensorBoard"

    def __init__(self, folder: Path, step: int) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        # The second record hides what an interrupted run wrote after its last checkpoint.
        start = _record(0, file_version="brain.Event:2") + _record(step, session_log={"status": "START"})
        self._file = LogFile(folder / name, start)

    def handle(self, event: Event) -> None:
        values: list[dict[str, Any]] = [{"tag": tag, "simple_value": x} for tag, x in curves(event).items()]
        if event["event"] == "start":
            values = [_text(name, event[name]) for name in ("settings", "hardware")]
        if values:
            self._file.append(_record(event["step"], summary={"value": values}))

    def close(self, succeeded: bool) -> None:
        self._file.close()


def _record(step: int, **content: Any) -> bytes:
    """Encodes one TensorBoard event as a TFRecord."""
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    stream = io.BytesIO()
    RecordWriter(stream).write(
        event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString()
    )
    return stream.getvalue()


def _text(tag: str, content: dict[str, Any]) -> dict[str, Any]:
    """Builds a summary value that shows a dict in TensorBoard's Text tab."""
    # Indented, so that Markdown shows it as it is.
    text = "\n".join(f"    {name}: {json.dumps(value)}" for name, value in content.items())
    tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
