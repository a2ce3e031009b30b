"""Vertex AI's job service, through google-cloud-aiplatform. Jobs go in and come out as plain data."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from ctrforge.errors import JobError, SettingsError, missing_extra

# For each REST collection of jobs: the SDK's message type, and the name in its methods and fields.
_KINDS = {
    "customJobs": ("CustomJob", "custom_job"),
    "hyperparameterTuningJobs": ("HyperparameterTuningJob", "hyperparameter_tuning_job"),
}
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_CALL_SECONDS = 60
# How long a read is retried by default.
_RETRY_SECONDS = 10


class Service:
    """A client that creates, reads, finds and cancels Vertex AI jobs in one region.

    It uses the SDK's low-level client, because the high-level one can't submit a study without waiting for
    it.
    """

    def __init__(self, region: str, endpoint: str | None) -> None:
        try:
            import google.auth
            from google.auth.credentials import AnonymousCredentials
            from google.cloud import aiplatform_v1
        except ImportError:
            raise missing_extra("`ctrforge vertex`", "vertex") from None
        self._types = aiplatform_v1
        endpoint = endpoint or f"{region}-aiplatform.googleapis.com"
        with _translating_errors("connect"):
            # Credentials never travel unencrypted.
            is_plain = endpoint.startswith("http://")
            self._credentials = AnonymousCredentials() if is_plain else google.auth.default(_SCOPES)[0]
            self._client = aiplatform_v1.JobServiceClient(
                client_options={"api_endpoint": endpoint},
                transport="rest" if "://" in endpoint else "grpc",
                credentials=self._credentials,
            )

    def create(self, parent: str, collection: str, body: dict[str, Any]) -> dict[str, Any]:
        """Submits a job, and returns its description. It is never retried, as that could start two jobs."""
        type_name, field = _KINDS[collection]
        job = getattr(self._types, type_name).from_json(json.dumps(body))
        with _translating_errors("create the job"):
            return _to_dict(self._call(f"create_{field}", parent=parent, **{field: job}))

    def get(self, name: str, retry_seconds: float | None = None) -> dict[str, Any]:
        """Returns a job's description, retrying temporary errors for up to `retry_seconds`."""
        with _translating_errors(f"read {name}"):
            return _to_dict(_retried(lambda: self._call(f"get_{_sdk_name(name)}", name=name), retry_seconds))

    def find(self, parent: str, collection: str, label: str) -> dict[str, Any] | None:
        """Returns the job that has this label, given as `key=value`, or None."""
        method = f"list_{_KINDS[collection][1]}s"
        request = {"parent": parent, "filter": f"labels.{label}"}
        with _translating_errors(f"list {parent}/{collection}"):
            return _retried(lambda: next(map(_to_dict, self._call(method, request=request)), None))

    def cancel(self, name: str) -> None:
        """Asks Vertex AI to stop a job."""
        with _translating_errors(f"cancel {name}"):
            self._call(f"cancel_{_sdk_name(name)}", name=name)

    def _call(self, method: str, **arguments: Any) -> Any:
        """Calls a method of the SDK's client, with fresh credentials and a timeout."""
        from google.auth.transport.requests import Request

        # gRPC would refresh the token itself, but it reports an expired login as an outage of the service.
        if not self._credentials.valid:
            self._credentials.refresh(Request())
        return getattr(self._client, method)(timeout=_CALL_SECONDS, **arguments)


def _sdk_name(name: str) -> str:
    """The SDK's name for the kind of job that has this full name, such as `custom_job`."""
    return _KINDS[name.split("/")[-2]][1]


def _to_dict(message: Any) -> dict[str, Any]:
    """Converts one of the SDK's messages into a dict in the form of the REST API."""
    return json.loads(type(message).to_json(message, use_integers_for_enums=False))


def _retried(call: Callable[[], Any], retry_seconds: float | None = None) -> Any:
    """Calls a function, and retries it with backoff while it raises temporary errors."""
    from google.api_core import exceptions, retry

    def is_transient(error: Exception) -> bool:
        # A token can be rejected once and accepted a moment later.
        return _is_outage(error) or isinstance(error, exceptions.TooManyRequests | exceptions.Unauthorized)

    return retry.Retry(is_transient, initial=0.2, timeout=retry_seconds or _RETRY_SECONDS)(call)()


def _is_outage(error: Exception) -> bool:
    """Whether the service or the network failed, as opposed to the request being wrong."""
    from google.api_core import exceptions
    from google.auth.exceptions import TransportError

    outages = exceptions.ServerError | exceptions.Cancelled | exceptions.Aborted | TransportError | OSError
    # google-auth marks the errors that come from an outage of the token service.
    return isinstance(error, outages) or getattr(error, "retryable", False)


@contextlib.contextmanager
def _translating_errors(action: str) -> Iterator[None]:
    """Turns the Google libraries' exceptions in a `with` block into ctrforge's errors.

    It raises SettingsError if the request was refused, and JobError if its outcome is unknown.
    """
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except (GoogleAuthError, exceptions.GoogleAPIError, OSError) as raised:
        was_retried = isinstance(raised, exceptions.RetryError)
        error = raised.cause if isinstance(raised, exceptions.RetryError) else raised
        cause = " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
        if isinstance(error, GoogleAuthError | exceptions.Unauthorized) and not _is_outage(error):
            raise SettingsError(
                f"Google Cloud's credentials don't work ({cause}). "
                "Run `gcloud auth application-default login`."
            ) from None
        if isinstance(error, exceptions.ClientError) and not (was_retried or _is_outage(error)):
            raise SettingsError(
                f"Vertex AI refused to {action}: {cause}. Check the names, your rights and your quota."
            ) from None
        raise JobError(
            f"Vertex AI failed to {action}: {cause}. A job that it has accepted goes on. "
            "Check your connection, and run the command again."
        ) from None
