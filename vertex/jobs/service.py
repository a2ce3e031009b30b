"""Vertex AI's jobs and pipeline runs, as plain data."""

from typing import Any

from vertex.jobs.connection import Connection

# For each REST collection: its service, and the name in that service's methods.
_KINDS = {
    "customJobs": ("Job", "CustomJob"),
    "hyperparameterTuningJobs": ("Job", "HyperparameterTuningJob"),
    "pipelineJobs": ("Pipeline", "PipelineJob"),
}


def _method(verb: str, collection: str) -> str:
    service, kind = _KINDS[collection]
    return f"{service}.{verb}{kind}"


class Service(Connection):
    """A client that creates, reads, finds and cancels Vertex AI jobs in one region."""

    def create(self, parent: str, collection: str, body: dict[str, Any]) -> dict[str, Any]:
        """Submits a job, and returns its description. It is never retried, as that could start two jobs."""
        request = {"parent": parent, collection.removesuffix("s"): body}
        return self.change("create the job", _method("Create", collection), request)

    def get(self, name: str, retry_seconds: float | None = None) -> dict[str, Any]:
        """Returns a job's description, retrying temporary errors for up to `retry_seconds`."""
        return self.read(f"read {name}", _method("Get", name.split("/")[-2]), {"name": name}, retry_seconds)

    def labelled(self, parent: str, collection: str, label: str) -> list[dict[str, Any]]:
        """Returns the jobs that have this label, given as `key=value`."""
        request = {"parent": parent, "filter": f"labels.{label}"}
        return self.read_all(f"list {parent}/{collection}", f"{_method('List', collection)}s", request)

    def find(self, parent: str, collection: str, label: str) -> dict[str, Any] | None:
        """Returns a job that has this label, or None."""
        return next(iter(self.labelled(parent, collection, label)), None)

    def cancel(self, name: str) -> None:
        """Asks Vertex AI to stop a job."""
        self.change(f"cancel {name}", _method("Cancel", name.split("/")[-2]), {"name": name})
