"""Starts `ctrforge serve` on loopback, and talks to it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

# PyTorch is hidden, because the serving image lacks it.
_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from ctrforge.cli import main; sys.exit(main())"


def wait_for(condition, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        wait_for(lambda: " on http://" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(re.search(r" on http://127\.0\.0\.1:(\d+)", self.log)[1])

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def workers(self):
        return list(
            map(int, Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split())
        )

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def call(self, path, body=None, headers=None, method=None):
        """Returns the status and the reply, parsed if it is JSON. A body is bytes, or is sent as JSON."""
        with contextlib.closing(self.connect()) as connection:
            sent = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request(method or ("GET" if body is None else "POST"), path, sent, headers or {})
            reply = connection.getresponse()
            content = reply.read()
            is_json = reply.headers["content-type"] == "application/json"
            return reply.status, json.loads(content) if is_json else content

    def predict(self, rows, **parameters):
        status, reply = self.call("/predict", {"instances": rows, "parameters": parameters})
        assert status == 200, reply
        return reply["predictions"]

    def metrics(self):
        """Each sample's value, by its name and then the values of its labels."""
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@contextlib.contextmanager
def serving(*flags, environment=None):
    command = [
        sys.executable,
        "-c",
        _WITHOUT_TORCH,
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        *map(str, flags),
    ]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=environment) as process,
    ):
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
