"""New models, dead workers, overload and SIGTERM."""

# ruff: noqa: F811 (the fixtures are imported)
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.serving_soak import soak
from ctrforge.io.folder import checksum
from ctrforge.io.manifest_checksum import with_checksum
from inference import Predictor
from tests.support.scored import FEATURES, shop, shop_model, shop_rows, spending  # noqa: F401
from tests.support.serving import serving, wait_for

pytestmark = pytest.mark.slow
ROWS = json.loads(shop_rows(200, 3).to_json(orient="records"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A model that reads the same columns in another order."""
    features = FEATURES.with_features(reversed(FEATURES.features))
    return shop_model(tmp_path_factory.mktemp("other"), features, seed=5, dim=4) / "model"


def scores_of(model):
    return pytest.approx(list(Predictor(model).score(ROWS)), abs=1e-6)


def with_nan(model, target):
    """A copy of a model whose checksums are right, and in which one embedding is NaN."""
    shutil.copytree(model, target)
    name = "deepfm0_sparse_0.model/emb_vector"
    np.memmap(target / name, np.float32, "r+")[-1] = np.nan
    manifest = json.loads((target / "manifest.json").read_text())
    manifest["files"][name]["sha256"] = checksum(target / name)
    (target / "manifest.json").write_text(json.dumps(with_checksum(manifest)))
    return target


def test_only_a_good_model_takes_over(shop, other, spending, tmp_path):
    folder = shutil.copytree(shop / "model", tmp_path / "model")
    first, first_columns = scores_of(folder), Predictor(folder).columns
    (tmp_path / "temporary").mkdir()
    environment = {**os.environ, "TMPDIR": str(tmp_path / "temporary")}
    flags = "--model_dir", folder, "--workers", 2, "--watch", "--watch_interval", 0.02
    with serving(*flags, environment=environment) as server:

        def is_refused(cause):
            wait_for(lambda: cause in server.log)
            assert all(server.predict(ROWS) == first for _ in range(4))

        def link_to(model):
            (tmp_path / "link").symlink_to(model)
            (tmp_path / "link").replace(folder)

        (folder / "deepfm0_sparse_0.model/emb_vector").write_bytes(b"")  # in place, as cp does
        is_refused("emb_vector is damaged")
        folder.rename(tmp_path / "away")
        is_refused("is not a folder")
        link_to(with_nan(other, tmp_path / "nan"))
        is_refused("has weights that are not numbers")
        link_to(spending / "model")
        is_refused("for the task regression")
        (tmp_path / "bought").mkdir()
        link_to(shop_model(tmp_path / "bought", label="bought") / "model")
        is_refused("it predicts bought")
        assert server.metrics()["ctrforge_model_swaps_total",] == 0

        link_to(shutil.copytree(other, tmp_path / "new"))
        wait_for(lambda: "now serving" in server.log)
        second = scores_of(other)
        assert all(server.predict(ROWS) == second for _ in range(8))
        assert server.predict([[row[name] for name in first_columns] for row in ROWS]) == second
        assert server.call("/health")[1]["model_version"] == checksum(other / "manifest.json")[:12]

        # The workers map one copy of the table, which their successors get too, whatever the folder holds.
        maps = [Path(f"/proc/{worker}/maps").read_text().splitlines() for worker in server.workers]
        tables = [
            wait_for(lambda m=m: {line.split()[-1] for line in m if line.endswith("emb_vector")})
            for m in maps
        ]
        assert tables[0] == tables[1]
        shutil.rmtree(tmp_path / "new")
        for worker in server.workers:
            os.kill(worker, signal.SIGKILL)
        wait_for(lambda: server.log.count("replacing it") == 2)
        assert server.predict(ROWS) == second
    assert not list((tmp_path / "temporary").iterdir())


def request_bytes(rows):
    body = json.dumps({"instances": rows}).encode()
    return b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def read_reply(connection):
    reply = connection.response_class(connection.sock)
    reply.begin()
    return reply.status, json.loads(reply.read())


def test_waiting_requests_are_merged_or_refused_and_sigterm_drains(shop):
    expected = Predictor(shop / "model").score(ROWS)
    with serving("--model_dir", shop / "model", "--workers", 1, "--max_queue", 8) as server:
        connections = [server.connect() for _ in range(12)]
        for connection in connections:
            connection.request("GET", "/health")
            connection.getresponse().read()
        (worker,) = server.workers
        os.kill(worker, signal.SIGSTOP)
        wait_for(lambda: ") T " in Path(f"/proc/{worker}/stat").read_text())
        for number, connection in enumerate(connections):
            connection.sock.sendall(
                request_bytes([ROWS[number], ROWS[number] | {"age": "old"}][: 1 + number % 2])
            )
        os.kill(worker, signal.SIGCONT)
        replies = list(map(read_reply, connections))
        assert [status for status, _ in replies].count(429) == 4
        for number, (status, reply) in enumerate(replies):
            if status != 429 and number % 2:
                assert (status, reply["row"], reply["field"]) == (400, 1, "age")
            elif status != 429:
                assert reply == {"predictions": [pytest.approx(expected[number], abs=1e-6)]}
        assert server.metrics()["ctrforge_batches_total",] == 1

        request = request_bytes(ROWS)
        connections[0].sock.sendall(request[:500])
        server.call("/health")  # by now, the worker has read the first part
        server.process.terminate()
        assert connections[1].sock.recv(1) == b""
        connections[0].sock.sendall(request[500:])
        assert read_reply(connections[0]) == (200, {"predictions": pytest.approx(list(expected), abs=1e-6)})
        assert server.process.wait(60) == 0
        assert not Path(f"/proc/{worker}").exists()
        for connection in connections:
            connection.close()


def test_swaps_bad_requests_and_a_killed_worker_give_no_wrong_score(shop, other, tmp_path):
    outcome = soak([shop / "model", other], ROWS, "age", tmp_path, requests=2000, swaps=4)
    assert (outcome.wrong, outcome.swaps, outcome.restarts) == (0, 4, 1)
    assert outcome.lost <= outcome.connections_of_killed
    assert outcome.refused > 50


def test_a_server_that_cant_start_says_why(shop, tmp_path):
    def refusal(*flags):
        command = [sys.executable, "-m", "ctrforge", "serve", "--workers", "1", *map(str, flags)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
        return result.stderr

    assert "has no manifest.json" in refusal("--model_dir", tmp_path, "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal(
            "--model_dir", shop / "model", "--port", taken.getsockname()[1]
        )
