"""A stand-in for Vertex AI's jobs, pipelines, schedules, registry and endpoints, over gRPC on loopback.

It follows the comments in Google's protos. Jobs and deployed models are real processes, started from their
containers' arguments and variables. A pipeline's compiled spec is run by kfp's own local runner.
"""

import contextlib
import datetime
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.standins.grpc_services import StatusError, as_dict, grpc_port
from tests.support.cloud import ENTRYPOINT, container_environment
from tests.support.helpers import ROOT

_KFP_RUNNER = """
import json, sys
from kfp import components, local
job = json.load(sys.stdin)
local.init(runner=local.SubprocessRunner(use_venv=False), pipeline_root=".")
components.load_component_from_text(json.dumps(job["pipelineSpec"]))(**job["runtimeConfig"]["parameterValues"])
"""
# The reply of each method that doesn't answer with `MethodResponse`, or with the resource in its name.
_REPLIES = {"MergeVersionAliases": "Model", "ImportModelEvaluation": "ModelEvaluation"}
_OPERATIONS = ("UploadModel", "CreateEndpoint", "DeployModel", "UndeployModel", "DeleteSchedule")


def _numbered(name):
    """The service writes the project's number in the names that it returns."""
    return re.sub(r"^projects/[^/]+", "projects/42", name)


def _now():
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class VertexAi:
    """Each method of a service is a method of the same name. With `holds_jobs`, a job only waits."""

    def __init__(self, scratch, open_port):
        self.scratch, self._open_port = scratch, open_port
        self.resources, self.versions, self.evaluations = {}, {}, {}
        self.splits, self.holds_jobs, self.spoils_scores = [], False, False
        self._processes, self._ports, self._ids, self._random = {}, {}, itertools.count(100), random.Random(0)

    def answer(self, method, content):
        from google.cloud import aiplatform_v1 as sdk
        from google.longrunning import operations_pb2
        from google.protobuf import empty_pb2

        reply = getattr(self, method)(as_dict(getattr(sdk, f"{method}Request").deserialize(content)))
        name = _REPLIES.get(method) or f"{method}Response"
        kind = getattr(sdk, name, None) or getattr(sdk, re.sub("^[A-Z][a-z]+", "", method))
        message = empty_pb2.Empty() if reply is None else kind.pb(kind.from_json(json.dumps(reply)))
        if method not in _OPERATIONS:
            return message.SerializeToString()
        operation = operations_pb2.Operation(name=f"operations/{next(self._ids)}", done=True)
        operation.response.Pack(message)
        return operation.SerializeToString()

    def _get(self, request):
        if _numbered(request["name"]) not in self.resources:
            raise StatusError("NOT_FOUND", f"{request['name']} is not found")
        return self.resources[_numbered(request["name"])]

    GetCustomJob = GetPipelineJob = GetEndpoint = _get

    def _add(self, parent, collection, resource, id=None):
        name = f"{_numbered(parent)}/{collection}/{id or next(self._ids)}"
        return self.resources.setdefault(name, {**resource, "name": name})

    def all(self, collection):
        return [each for name, each in list(self.resources.items()) if name.split("/")[4] == collection]

    def _list(self, collection, request):
        """One item on each page."""
        found = self.all(collection)
        if request["filter"]:
            key, value = re.fullmatch(r"labels\.([a-z][\w-]{,62})=([\w-]{,63})", request["filter"]).groups()
            found = [each for each in found if each["labels"].get(key) == value]
        page = int(request["pageToken"] or 0)
        return {collection: found[page : page + 1], "nextPageToken": str(page + 1) * (page < len(found))}

    def _start(self, name, command, variables):
        folder = self.scratch / name.rpartition("/")[2]
        folder.mkdir()
        with open(folder / "log", "w") as log:
            self._processes[name] = subprocess.Popen(
                command,
                env=os.environ | variables,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self._processes[name]

    def log(self, name):
        return (self.scratch / name.rpartition("/")[2] / "log").read_text()

    def _run(self, job, prefix, command, variables, given=b""):
        process = self._start(job["name"], command, variables)
        job["state"] = f"{prefix}_RUNNING"

        def wait():
            process.communicate(given)
            if process.returncode:
                job["error"] = {"code": 3, "message": self.log(job["name"])[-3000:]}
            ending = (
                "CANCELLED" if "CANCEL" in job["state"] else "FAILED" if process.returncode else "SUCCEEDED"
            )
            job["state"] = f"{prefix}_{ending}"

        threading.Thread(target=wait, daemon=True).start()
        return job

    def stop(self, name, number=signal.SIGTERM):
        """Signals a container's processes, which are a group of their own."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._processes[name].pid, number)

    def close(self):
        for name, process in self._processes.items():
            if process.poll() is None:
                self.stop(name, signal.SIGKILL)
                process.wait()
            process.stdin.close()

    def CreateCustomJob(self, request):
        job = self._add(request["parent"], "customJobs", request["customJob"])
        spec = job["jobSpec"]
        (pool,) = spec["workerPoolSpecs"]
        base = spec["baseOutputDirectory"]["outputUriPrefix"]
        given = {"AIP_MODEL_DIR": f"{base}/model/", "AIP_CHECKPOINT_DIR": f"{base}/checkpoints/"}
        given |= {"CLOUD_ML_JOB_ID": job["name"], "CLOUD_ML_HP_METRIC_FILE": f"{self.scratch}/metrics"}
        command = ["sleep", "600"] if self.holds_jobs else [ENTRYPOINT, *pool["containerSpec"]["args"]]
        return self._run(job, "JOB_STATE", command, container_environment(pool["containerSpec"], given))

    def _cancel(self, request):
        job = self._get(request)
        if not job["state"].endswith(("RUNNING", "CANCELLING")):
            raise StatusError("FAILED_PRECONDITION", "the job has ended")
        job["state"] = job["state"].replace("RUNNING", "CANCELLING")
        self.stop(job["name"])

    CancelCustomJob = CancelPipelineJob = _cancel

    def ListCustomJobs(self, request):
        return self._list("customJobs", request)

    def ListHyperparameterTuningJobs(self, request):
        return self._list("hyperparameterTuningJobs", request)

    def CreatePipelineJob(self, request):
        assert re.fullmatch(r"[a-z][a-z0-9-]{,126}", request["pipelineJobId"])
        job = self._add(request["parent"], "pipelineJobs", request["pipelineJob"], request["pipelineJobId"])
        return self._run(
            job, "PIPELINE_STATE", [sys.executable, "-c", _KFP_RUNNER], {}, json.dumps(job).encode()
        )

    def ListPipelineJobs(self, request):
        return self._list("pipelineJobs", request)

    def CreateSchedule(self, request):
        return self._add(request["parent"], "schedules", {**request["schedule"], "state": "ACTIVE"})

    def ListSchedules(self, request):
        return self._list("schedules", request)

    def PauseSchedule(self, request):
        self._get(request)["state"] = "PAUSED"

    def ResumeSchedule(self, request):
        self._get(request)["state"] = "ACTIVE"

    def DeleteSchedule(self, request):
        del self.resources[self._get(request)["name"]]

    def fire(self, schedule):
        """Starts a schedule's run, as its time does."""
        request = self._get({"name": schedule})["createPipelineJobRequest"]
        return self.CreatePipelineJob({**request, "pipelineJobId": f"ctrforge-{next(self._ids)}"})

    def UploadModel(self, request):
        name = _numbered(request["parentModel"] or f"{request['parent']}/models/{request['modelId']}")
        if (name in self.versions) != bool(request["parentModel"]):
            raise StatusError("ALREADY_EXISTS" if name in self.versions else "NOT_FOUND", name)
        versions = self.versions.setdefault(name, [])
        versions.append(
            {**request["model"], "name": name, "versionId": str(len(versions) + 1), "versionAliases": []}
        )
        self.MergeVersionAliases({**request["model"], "name": f"{name}@{len(versions)}"})
        return {"model": name, "modelVersionId": str(len(versions))}

    def GetModel(self, request):
        name, _, wanted = _numbered(request["name"]).partition("@")
        for version in self.versions.get(name, ()):
            if (wanted or "default") in (version["versionId"], *version["versionAliases"]):
                return version
        raise StatusError("NOT_FOUND", f"{request['name']} is not found")

    def MergeVersionAliases(self, request):
        chosen = self.GetModel(request)
        for version in self.versions[chosen["name"]]:
            kept = [alias for alias in version["versionAliases"] if alias not in request["versionAliases"]]
            version["versionAliases"] = kept + (request["versionAliases"] if version is chosen else [])
        return chosen

    def ImportModelEvaluation(self, request):
        self.evaluations[self.GetModel({"name": request["parent"]})["versionId"]] = request["modelEvaluation"]
        return request["modelEvaluation"]

    def CreateEndpoint(self, request):
        return self._add(
            request["parent"], "endpoints", {**request["endpoint"], "etag": "1"}, request["endpointId"]
        )

    def _set_split(self, endpoint, split):
        deployed = {each["id"] for each in endpoint["deployedModels"]}
        if (split and sum(split.values()) != 100) or not set(split) <= deployed:
            raise StatusError("INVALID_ARGUMENT", f"{split} is no traffic split")
        endpoint.update(trafficSplit=split, etag=str(next(self._ids)))
        versions = {each["id"]: each["modelVersionId"] for each in endpoint["deployedModels"]}
        shares = {versions[id]: share for id, share in split.items() if share}
        self.splits += [shares] * ([shares] != self.splits[-1:])

    def UpdateEndpoint(self, request):
        endpoint = self._get(request["endpoint"])
        assert request["updateMask"] == "trafficSplit"
        if request["endpoint"]["etag"] not in ("", endpoint["etag"]):
            raise StatusError("ABORTED", "the etag is outdated")
        self._set_split(endpoint, request["endpoint"]["trafficSplit"])
        return endpoint

    def DeployModel(self, request):
        endpoint = self._get({"name": request["endpoint"]})
        version = self.GetModel({"name": request["deployedModel"]["model"]})
        container, id = version["containerSpec"], str(next(self._ids))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._open_port(port)
        given = {
            "AIP_MODE": "PREDICTION",
            "AIP_HTTP_PORT": str(port),
            "AIP_STORAGE_URI": version["artifactUri"],
        }
        given |= {
            "AIP_PREDICT_ROUTE": container["predictRoute"],
            "AIP_HEALTH_ROUTE": container["healthRoute"],
        }
        program, *words = json.loads(
            re.search(r"AS serving.*?ENTRYPOINT (.*?)\n", (ROOT / "Dockerfile").read_text(), re.S)[1]
        )
        # The last flag keeps the server on loopback, as there is no container around it.
        command = [Path(sys.executable).with_name(program), *words, *container["args"], "--host", "127.0.0.1"]
        process = self._start(id, command, container_environment(container, given))
        self._ports[id] = f"http://127.0.0.1:{port}", container["predictRoute"]
        while True:
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(self._ports[id][0] + container["healthRoute"]),
            ):
                break
            if process.poll() is not None:
                raise StatusError("FAILED_PRECONDITION", f"Model server exited unexpectedly. {self.log(id)}")
            time.sleep(0.1)
        facts = {
            "id": id,
            "model": version["name"],
            "modelVersionId": version["versionId"],
            "createTime": _now(),
        }
        endpoint["deployedModels"].insert(0, deployed := {**request["deployedModel"], **facts})
        if split := request.get("trafficSplit"):  # an empty one leaves the endpoint's as it is
            self._set_split(endpoint, {id if key == "0" else key: share for key, share in split.items()})
        return {"deployedModel": deployed}

    def UndeployModel(self, request):
        endpoint, id = self._get({"name": request["endpoint"]}), request["deployedModelId"]
        split = {key: share for key, share in endpoint["trafficSplit"].items() if key != id}
        if endpoint["trafficSplit"].get(id) not in (None, 0, 100):
            raise StatusError("FAILED_PRECONDITION", "the deployed model has traffic")
        endpoint["deployedModels"] = [each for each in endpoint["deployedModels"] if each["id"] != id]
        self._set_split(endpoint, split if any(split.values()) else {})
        self.stop(id)
        self._processes[id].wait()
        return {}

    def Predict(self, request):
        """Every number has become a double, as in the real service."""
        split = self._get({"name": request["endpoint"]})["trafficSplit"]
        (id,) = self._random.choices(list(split), list(split.values()))
        body = json.dumps({name: request[name] for name in ("instances", "parameters") if name in request})
        try:
            with urllib.request.urlopen("".join(self._ports[id]), body.encode()) as reply:
                predictions = json.load(reply)["predictions"]
        except urllib.error.HTTPError as error:
            raise StatusError("INVALID_ARGUMENT", error.read().decode()) from None
        return {
            "predictions": [score + 0.001 * self.spoils_scores for score in predictions],
            "deployedModelId": id,
        }


@pytest.fixture
def vertex_ai(offline, bucket, tmp_path_factory):
    standin = VertexAi(tmp_path_factory.mktemp("containers"), offline)
    with grpc_port(standin) as port, contextlib.closing(standin):
        offline(port)
        standin.endpoint = f"grpc://127.0.0.1:{port}"
        yield standin
