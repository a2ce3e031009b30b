"""TensorBoard."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from ctrforge.store import mirror
from ctrforge.store.paths import writing
from trainer.events import Event, Sink, curves


class TensorBoard(Sink):
    """Opens its file for each write, because a bucket only takes a file when it is closed."""

    name = "TensorBoard"

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type, self._writer_type = event_pb2.Event, RecordWriter
        self._file = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._write(0, file_version="brain.Event:2")
            # Hides what an interrupted run wrote after its last checkpoint.
            self._write(step, session_log={"status": "START"})
            mirror.publish(self._file)

    def take(self, event: Event) -> None:
        values: list[dict[str, Any]] = [{"tag": tag, "simple_value": x} for tag, x in curves(event).items()]
        if event["event"] == "start":
            values = [_text(name, event[name]) for name in ("settings", "hardware")]
        if values:
            self._write(event["step"], summary={"value": values})
        if event["event"] == "validation":
            mirror.publish(self._file)

    def _write(self, step: int, **content: Any) -> None:
        event = self._event_type(wall_time=time.time(), step=step, **content)
        with open(self._file, "ab") as stream:
            self._writer_type(stream).write(event.SerializeToString())


def _text(tag: str, content: dict[str, Any]) -> dict[str, Any]:
    # Indented, so that Markdown shows it as it is.
    text = "\n".join(f"    {name}: {json.dumps(value)}" for name, value in content.items())
    tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
