"""A stand-in for Cloud Storage FUSE, mounted through the kernel. It needs Debian's fuse3, and mfusepy.

As gcsfuse's docs/semantics.md describes, closing or syncing a changed file uploads the whole object, a rename
is a write to the new name, and there are no hard links or modes. As in Cloud Storage, a name takes one write
a second. Every close takes 100 ms.
"""

import contextlib
import errno
import os
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

CLOSE_SECONDS = 0.1
SECONDS_BETWEEN_WRITES = 1.0


@contextlib.contextmanager
def mounted(folder: Path) -> Iterator[Path]:
    """Mounts a place like /gcs, with one bucket called `bucket`. Raises OSError where that is not allowed."""
    objects, mount, log = folder / "objects", folder / "gcs", folder / "fuse.log"
    (objects / "bucket").mkdir(parents=True)
    mount.mkdir()
    with open(log, "w") as stream:
        server = subprocess.Popen([sys.executable, __file__, objects, mount], stderr=stream)
    while not os.path.ismount(mount):
        if server.poll() is not None:
            raise OSError(f"FUSE can't be mounted here: {log.read_text().splitlines()[-1]}")
        time.sleep(0.05)
    try:
        yield mount
    finally:
        subprocess.run(["fusermount3", "-uz", mount], check=True)
        server.kill()
        server.wait()


def count(mount: Path, name: str) -> int:
    """The total so far of `uploaded` bytes, `downloaded` bytes, or writes that were `throttled`."""
    return int(os.getxattr(mount, f"user.{name}"))


def _serve(objects: str, mount: str) -> None:
    import mfusepy

    class Bucket(mfusepy.Operations):
        use_ns = True

        def __init__(self) -> None:
            self.counts: Counter[str] = Counter()
            self.changed: set[int] = set()
            self.next_write: defaultdict[str, float] = defaultdict(float)
            self.counting = threading.Lock()

        def _add(self, name: str, amount: int) -> None:
            with self.counting:
                self.counts[name] += amount

        def _wait_to_write(self, path: str) -> None:
            with self.counting:
                now = time.monotonic()
                turn = max(now, self.next_write[path])
                self.next_write[path] = turn + SECONDS_BETWEEN_WRITES
                self.counts["throttled"] += turn > now
            time.sleep(turn - now)

        def _upload(self, path: str, descriptor: int) -> None:
            if descriptor in self.changed:
                self.changed.remove(descriptor)
                self._wait_to_write(path)
                self._add("uploaded", os.fstat(descriptor).st_size)

        def getxattr(self, path, name, position=0):
            if path != "/" or not name.startswith("user."):
                raise mfusepy.FuseOSError(errno.ENODATA)
            return str(self.counts[name.removeprefix("user.")]).encode()

        def getattr(self, path, fh=None):
            found = os.lstat(objects + path)
            times = {f"st_{name}time": getattr(found, f"st_{name}time_ns") for name in "amc"}
            return {"st_mode": found.st_mode, "st_size": found.st_size, "st_nlink": 1, **times}

        def statfs(self, path):
            blocks = (1 << 50) // 4096
            return {
                "f_bsize": 4096,
                "f_frsize": 4096,
                "f_blocks": blocks,
                "f_bfree": blocks,
                "f_bavail": blocks,
            }

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(objects + path)]

        def mkdir(self, path, mode):
            os.mkdir(objects + path)

        def rmdir(self, path):
            os.rmdir(objects + path)

        def unlink(self, path):
            os.unlink(objects + path)

        def rename(self, old, new):
            self._wait_to_write(new)
            os.rename(objects + old, objects + new)

        def link(self, target, source):
            raise mfusepy.FuseOSError(errno.ENOSYS)

        def create(self, path, mode, flags):
            return self.open(path, flags | os.O_CREAT | os.O_TRUNC)

        def open(self, path, flags):
            descriptor = os.open(objects + path, flags & ~os.O_APPEND, 0o644)
            if flags & os.O_TRUNC:
                self.changed.add(descriptor)
            return descriptor

        def truncate(self, path, length, fh=None):
            os.truncate(objects + path, length)

        def read(self, path, size, offset, fh):
            content = os.pread(fh, size, offset)
            self._add("downloaded", len(content))
            return content

        def write(self, path, data, offset, fh):
            self.changed.add(fh)
            return os.pwrite(fh, data, offset)

        def fsync(self, path, datasync, fh):
            self._upload(path, fh)

        def flush(self, path, fh):
            time.sleep(CLOSE_SECONDS)
            self._upload(path, fh)

        def release(self, path, fh):
            os.close(fh)

    mfusepy.FUSE(Bucket(), mount, foreground=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
