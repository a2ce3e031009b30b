"""Reading a bucket with limited rights, or while it fails. The emulator models neither."""

import json
import os
import threading
import urllib.error
import urllib.parse
import urllib.request
from http.server import ThreadingHTTPServer

import pytest

from ctrforge import DataError
from ctrforge.io import bucket as objects
from ctrforge.io import mirror
from ctrforge.io.paths import local_path
from tests.support.cloud import QuietHandler


class Gate(QuietHandler):
    """Passes reads on to the emulator, except the kinds in `server.denied`. Records each listing's prefix."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        kind = "list" if path.endswith("/o") else "download" if "alt=media" in query else "describe"
        if kind == "list":
            self.server.prefixes.add(urllib.parse.parse_qs(query).get("prefix", [""])[0])
        if kind in self.server.denied:
            code, body = 403, json.dumps({"error": {"code": 403, "message": f"no right to {kind}"}}).encode()
        else:
            try:
                with urllib.request.urlopen(self.server.emulator + self.path) as answer:
                    code, body = answer.status, answer.read()
            except urllib.error.HTTPError as error:
                code, body = error.code, error.read()
        self.reply(body, code)


@pytest.fixture
def gate(bucket, offline, monkeypatch):
    bucket.write("logs/day_1", b"rows")
    bucket.write("logs/day_10", b"other rows")
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.emulator, server.denied, server.prefixes = os.environ["STORAGE_EMULATOR_HOST"], set(), set()
        offline(server.server_port)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_failed_download_leaves_the_file_as_it_was_and_can_be_repeated(gate, bucket, tmp_path):
    cached = local_path(bucket / "logs/day_1")
    local = tmp_path / "local"
    local.write_text("earlier")
    gate.denied = {"download"}
    with pytest.raises(DataError, match="no right to download"):
        objects.download(f"{bucket.name}/logs/day_1", local)
    with pytest.raises(DataError, match="no right to download"):
        mirror.fetch(cached)
    assert local.read_text() == "earlier"
    assert local_path(bucket / "logs/day_1").exists()
    gate.denied = set()
    assert mirror.fetch(cached).read_bytes() == b"rows"


def test_one_object_is_read_without_the_right_to_list_and_a_folder_is_not_taken_for_empty(gate, bucket):
    gate.denied = {"list"}
    assert mirror.fetch(local_path(bucket / "logs/day_1")).read_bytes() == b"rows"
    with pytest.raises(DataError, match="no right to list"):
        local_path(bucket / "logs")


def test_names_that_only_start_alike_are_not_listed(gate, bucket):
    assert objects.sizes(f"{bucket.name}/logs/day_1") == {f"{bucket.name}/logs/day_1": 4}
    assert objects.sizes(f"{bucket.name}/logs/day") == {}
    assert gate.prefixes == {"logs/day_1/", "logs/day/"}
    assert sorted(objects.sizes(bucket.name).values()) == [4, 10]


def test_a_buckets_location_is_unknown_without_the_right_to_describe_it(gate, bucket):
    assert objects.location(bucket.name) == "us-central1"
    gate.denied = {"describe"}
    assert objects.location(bucket.name) is None
