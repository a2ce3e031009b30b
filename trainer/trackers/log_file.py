"""A file that grows while a run lasts, and never makes training wait for a bucket."""

import threading
from pathlib import Path

from ctrforge.io import mirror
from ctrforge.io.paths import is_in_bucket, writing

# A bucket takes one write a second to a name, and closing a file is a write.
UPLOAD_SECONDS = 30.0


class LogFile:
    """An append-only file on a local disk or in a bucket, which begins with the bytes `start`.

    On a local disk, each addition is written at once. In a bucket, a thread uploads them on a timer.
    """

    def __init__(self, path: Path, start: bytes) -> None:
        self.content = bytearray(start)
        self._path = path
        self._written = len(start)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(start)
            mirror.publish(path)
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._uploader = None
        if is_in_bucket(path):
            self._uploader = threading.Thread(target=self._upload_on_timer, name="ctrforge-log", daemon=True)
            self._uploader.start()

    def append(self, addition: bytes) -> None:
        """Adds bytes to the file.

        It raises the exception of an earlier upload that failed. The next upload tries again.
        """
        self.content += addition
        if self._uploader is None:
            self._write()
        elif self._failure:
            raise self._failure

    def close(self) -> None:
        """Writes what is left, and stops the uploading thread."""
        self._stop_uploading()
        self._write()

    def remove(self) -> None:
        """Deletes the file, and stops the uploading thread."""
        self._stop_uploading()
        mirror.remove(self._path)

    def _stop_uploading(self) -> None:
        self._closing.set()
        if self._uploader:
            self._uploader.join()

    def _upload_on_timer(self) -> None:
        while not self._closing.wait(UPLOAD_SECONDS):
            try:
                self._write()
            except Exception as error:
                self._failure = error

    def _write(self) -> None:
        """Writes the content that is not in the file yet, and uploads the file if it is in a bucket."""
        if not (addition := self.content[self._written :]):
            return
        # Not in append mode, so that a second attempt overwrites what a failed one left.
        with open(self._path, "r+b") as stream:
            stream.seek(self._written)
            stream.write(addition)
        if mirror.object_name(self._path):
            mirror.publish(self._path)
        self._written += len(addition)
