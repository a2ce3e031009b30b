"""Loopback stand-ins for Cloud Storage and Vertex AI. conftest.py imports this before any Google library."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.offline import network_guard

ENTRYPOINT = Path(sys.executable).with_name("ctrforge-entrypoint")
METADATA = socket.create_server(("127.0.0.1", 0))
os.environ.update(
    dict.fromkeys(
        ["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"],
        f"127.0.0.1:{METADATA.getsockname()[1]}",
    ),
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
)


@pytest.fixture
def offline(monkeypatch, tmp_path_factory):
    """Returns a function that opens one port to this process and its children."""
    record = tmp_path_factory.mktemp("guard") / "refusals"
    record.touch()
    monkeypatch.setenv(network_guard.RECORD, str(record))
    monkeypatch.setenv(network_guard.PORTS, "")
    monkeypatch.setenv("PYTHONPATH", str(Path(network_guard.__file__).parent))
    monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(record.parent / "nothing-mounted"))
    network_guard.close_other_doors(monkeypatch.setattr)
    yield lambda port: monkeypatch.setenv(network_guard.PORTS, f"{os.environ[network_guard.PORTS]} {port}")
    assert record.read_text() == ""
    assert not select.select([METADATA], [], [], 0)[0]


@pytest.fixture(scope="session")
def storage_port():
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True)
    # After each change it would write all objects of all tests as JSON, which only a restart reads.
    server._storage._write_config_to_file = lambda: None
    # With the default backlog of 5, each further connection at a time would wait a second to be retried.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socketserver.TCPServer.request_queue_size", 128)
        server.start()
    yield port
    server.stop()


class Bucket:
    """Reached over plain HTTP, so that it shows what is really stored."""

    def __init__(self, host, location="US-CENTRAL1"):
        self.name, self._host = f"bucket-{uuid.uuid4().hex[:8]}", host
        described = json.dumps({"name": self.name, "location": location}).encode()
        self._call("/storage/v1/b", described, "application/json")
        # The emulator takes a location only as a change.
        self._call(f"/storage/v1/b/{self.name}", described, "application/json", "PATCH")

    def __truediv__(self, path):
        return f"gs://{self.name}/{path}"

    def _call(self, path, body=None, kind="application/octet-stream", method=None):
        with urllib.request.urlopen(
            urllib.request.Request(self._host + path, body, {"Content-Type": kind}, method=method)
        ) as r:
            return r.read()

    def names(self, prefix=""):
        items = json.loads(self._call(f"/storage/v1/b/{self.name}/o")).get("items", [])
        return sorted(item["name"].removeprefix(prefix) for item in items if item["name"].startswith(prefix))

    def read(self, name):
        return self._call(f"/download/storage/v1/b/{self.name}/o/{urllib.parse.quote(name, '')}?alt=media")

    def write(self, name, content):
        query = urllib.parse.urlencode({"uploadType": "media", "name": name})
        self._call(f"/upload/storage/v1/b/{self.name}/o?{query}", content)

    def put(self, folder, prefix):
        for file in (file for file in folder.rglob("*") if file.is_file()):
            self.write(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        return self / prefix

    def get(self, prefix, folder):
        for name in self.names(f"{prefix}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{prefix}/{name}"))
        return folder


@pytest.fixture
def bucket(storage_port, offline, monkeypatch):
    offline(storage_port)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{storage_port}")
    return Bucket(os.environ["STORAGE_EMULATOR_HOST"])


def container_environment(container, given):
    """The variables that a container gets. As in Kubernetes, `$(NAME)` is expanded and `$$` becomes `$`."""
    variables = dict(given)
    for variable in container.get("env", []):
        variables[variable["name"]] = re.sub(
            r"\$\$|\$\(([^)]*)\)",
            lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]),
            variable["value"],
        )
    return variables


class Vertex(HTTPServer):
    """Runs each job as real processes, from the request's `args`, in an empty folder.

    `points` are a study's trials. With `states`, nothing runs, and each look at a job takes the next of them.
    A number among them is an HTTP error. `faults` maps "create" or "list" to the HTTP error that answers it;
    the job is created all the same.
    """

    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scratch, self.jobs, self.logs, self.points, self.states = scratch, {}, [], [], None
        self.endpoint, self.faults = f"http://127.0.0.1:{self.server_port}", {}

    def create(self, path, body):
        from google.cloud import aiplatform_v1

        kind = (
            aiplatform_v1.CustomJob if path.endswith("customJobs") else aiplatform_v1.HyperparameterTuningJob
        )
        job = json.loads(kind.to_json(kind.from_json(body), use_integers_for_enums=False))
        job.update(name=f"{path}/{len(self.jobs) + 1}", state="JOB_STATE_PENDING")
        self.jobs[job["name"]] = job
        if self.states is None:
            threading.Thread(target=self._run, args=[job], daemon=True).start()
        return dict(job)

    def _run(self, job):
        job["state"] = "JOB_STATE_RUNNING"
        code = self._run_containers(job["jobSpec"], "", []) if "jobSpec" in job else self._run_study(job)
        if code:
            job["error"] = {"code": 3, "message": f"The replica exited with a non-zero status of {code}."}
        job["state"] = "JOB_STATE_FAILED" if code else "JOB_STATE_SUCCEEDED"

    def _run_study(self, job):
        for number, point in enumerate(self.points[: job["maxTrialCount"]], start=1):
            assert set(point) == {parameter["parameterId"] for parameter in job["studySpec"]["parameters"]}
            parameters = [{"parameterId": name, "value": value} for name, value in point.items()]
            job["trials"].append(trial := {"id": str(number), "state": "ACTIVE", "parameters": parameters})
            words = [word for name, value in point.items() for word in (f"--{name}", str(value))]
            if self._run_containers(job["trialJobSpec"], str(number), words):
                trial.update(state="INFEASIBLE", infeasibleReason="Training job failed.")
                continue
            tag = job["studySpec"]["metrics"][0]["metricId"]
            last = json.loads((self.scratch / f"metrics{number}").read_text().splitlines()[-1])
            measurement = {"metrics": [{"metricId": tag, "value": float(last[tag])}]}
            trial.update(finalMeasurement=measurement, state="SUCCEEDED")
        return 0

    def _run_containers(self, spec, trial, words):
        given = {}
        if "baseOutputDirectory" in spec:
            base = f"{spec['baseOutputDirectory']['outputUriPrefix']}/{trial}".rstrip("/")
            folders = {"MODEL": "model", "CHECKPOINT": "checkpoints", "TENSORBOARD_LOG": "logs"}
            given = {f"AIP_{name}_DIR": f"{base}/{folder}/" for name, folder in folders.items()}
        given.update(
            CLOUD_ML_JOB_ID=str(len(self.jobs)), CLOUD_ML_HP_METRIC_FILE=f"{self.scratch}/metrics{trial}"
        )
        given.update({"CLOUD_ML_TRIAL_ID": trial} if trial else {})
        (pool,) = spec["workerPoolSpecs"]
        assert not pool["containerSpec"].get("command")
        given = container_environment(pool["containerSpec"], given)
        command = [ENTRYPOINT, *pool["containerSpec"]["args"], *words]
        done = subprocess.run(
            command, env={**os.environ, **given}, cwd=self.scratch, capture_output=True, text=True
        )
        self.logs.append(done.stderr + done.stdout)
        return done.returncode


class QuietHandler(BaseHTTPRequestHandler):
    def reply(self, body, code):
        with contextlib.suppress(ConnectionError):  # gcsfs hangs up on requests that it no longer needs
            self.send_response(code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *details):
        pass


class _Handler(QuietHandler):
    def do_POST(self):
        path, body = self._name(), self.rfile.read(int(self.headers["Content-Length"]))
        if path.endswith(":cancel") and path.removesuffix(":cancel") in self.server.jobs:
            self.server.jobs[path.removesuffix(":cancel")]["state"] = "JOB_STATE_CANCELLING"
            self._answer({})
        elif path.endswith("Jobs") and "/forbidden/" not in path:
            job = self.server.create(path, body)
            self._fail(self.server.faults["create"]) if "create" in self.server.faults else self._answer(job)
        else:
            self._fail(403 if "/forbidden/" in path else 404)

    def do_GET(self):
        if self._name().endswith("Jobs"):
            return self._list()
        job = self.server.jobs.get(self._name())
        if job and job["state"] == "JOB_STATE_FAILED":  # the service sets the error a while after the state
            job.setdefault("error", {"code": 3, "message": "The replica ran out of memory."})
        state = self.server.states.pop(0) if job and self.server.states else None
        if job is None or isinstance(state, int):
            return self._fail(state or 404)
        job.update({"state": f"JOB_STATE_{state}"} if state else {})
        self._answer(job)

    def _list(self):
        if "list" in self.server.faults:
            return self._fail(self.server.faults["list"])
        (condition,) = urllib.parse.parse_qs(self.path.partition("?")[2])["filter"]
        key, value = re.fullmatch(r"labels\.([a-z][\w-]{,62})=([\w-]{,63})", condition).groups()
        found = [
            job
            for name, job in self.server.jobs.items()
            if name.startswith(self._name()) and job["labels"].get(key) == value
        ]
        self._answer({self._name().rpartition("/")[2]: found})

    def _name(self):
        return self.path.partition("?")[0].removeprefix("/v1/")

    def _fail(self, code):
        self._answer({"error": {"code": code, "message": f"the stand-in answers {code}"}}, code)

    def _answer(self, content, code=200):
        self.reply(json.dumps(content).encode(), code)


@pytest.fixture
def service(offline, tmp_path_factory):
    with Vertex(tmp_path_factory.mktemp("container")) as server:
        offline(server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
