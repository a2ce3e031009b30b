"""Calls Vertex AI's services through google-cloud-aiplatform. Requests and replies are plain data."""

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from ctrforge.errors import JobError, SettingsError, missing_extra

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_CALL_SECONDS = 60
# How long a read is retried by default.
_RETRY_SECONDS = 10
# The SDK would stop waiting after 15 minutes, and a deployment may take two hours.
_OPERATION_SECONDS = 3 * 3600


class NotFoundError(SettingsError):
    """Vertex AI has nothing of the given name."""


class Connection:
    """Calls the methods of one region's services.

    It uses the SDK's low-level clients, because the high-level ones can't submit a study without waiting for
    it. A method is named as `Job.CreateCustomJob`, and its request is a dict in the form of the REST API.
    `action` words the call for an error message, such as "create the job".
    """

    def __init__(self, region: str, endpoint: str | None) -> None:
        try:
            import google.auth
            from google.auth.credentials import AnonymousCredentials
            from google.cloud import aiplatform_v1
        except ImportError:
            raise missing_extra("`ctrforge vertex`", "vertex") from None
        self._sdk = aiplatform_v1
        self._endpoint = endpoint or f"{region}-aiplatform.googleapis.com"
        self._clients: dict[str, Any] = {}
        with _translating_errors("connect"):
            # Credentials never travel unencrypted.
            is_plain = self._endpoint.startswith(("http://", "grpc://"))
            self._credentials = AnonymousCredentials() if is_plain else google.auth.default(_SCOPES)[0]

    def change(self, action: str, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """Makes a call that changes something, and waits for any operation. It is never retried."""
        with _translating_errors(action):
            reply = self._call(method, request)
            return _to_dict(reply.result(_OPERATION_SECONDS) if hasattr(reply, "operation") else reply)

    def read(
        self, action: str, method: str, request: dict[str, Any], retry_seconds: float | None = None
    ) -> dict[str, Any]:
        """Makes a call that changes nothing, retrying temporary errors for up to `retry_seconds`."""
        with _translating_errors(action):
            return _to_dict(_retried(lambda: self._call(method, request), retry_seconds))

    def read_all(self, action: str, method: str, request: dict[str, Any]) -> list[dict[str, Any]]:
        """The items of all pages of a listing."""
        with _translating_errors(action):
            return _retried(lambda: list(map(_to_dict, self._call(method, request))))

    def _call(self, method: str, request: dict[str, Any]) -> Any:
        """Calls a method of the SDK's client, with fresh credentials and a timeout."""
        from google.auth.transport.requests import Request

        service, name = method.split(".")
        message = getattr(self._sdk, f"{name}Request").from_json(json.dumps(request))
        # gRPC would refresh the token itself, but it reports an expired login as an outage of the service.
        if not self._credentials.valid:
            self._credentials.refresh(Request())
        snake_case = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)[1:]
        return getattr(self._client(service), snake_case)(request=message, timeout=_CALL_SECONDS)

    def _client(self, service: str) -> Any:
        if service not in self._clients:
            kind = getattr(self._sdk, f"{service}ServiceClient")
            if self._endpoint.startswith("grpc://"):
                import grpc

                channel = grpc.insecure_channel(self._endpoint.removeprefix("grpc://"))
                self._clients[service] = kind(transport=kind.get_transport_class("grpc")(channel=channel))
            else:
                self._clients[service] = kind(
                    client_options={"api_endpoint": self._endpoint},
                    transport="rest" if "://" in self._endpoint else "grpc",
                    credentials=self._credentials,
                )
        return self._clients[service]


def _to_dict(message: Any) -> dict[str, Any]:
    """Converts one of the SDK's messages into a dict in the form of the REST API."""
    if not hasattr(type(message), "to_json"):  # an empty reply
        return {}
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
    except (GoogleAuthError, exceptions.GoogleAPIError, OSError, futures.TimeoutError) as raised:
        was_retried = isinstance(raised, exceptions.RetryError)
        error = raised.cause if isinstance(raised, exceptions.RetryError) else raised
        cause = " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
        if isinstance(error, GoogleAuthError | exceptions.Unauthorized) and not _is_outage(error):
            raise SettingsError(
                f"Google Cloud's credentials don't work ({cause}). "
                "Run `gcloud auth application-default login`."
            ) from None
        if isinstance(error, exceptions.ClientError) and not (was_retried or _is_outage(error)):
            raise (NotFoundError if isinstance(error, exceptions.NotFound) else SettingsError)(
                f"Vertex AI refused to {action}: {cause}. Check the names, your rights and your quota."
            ) from None
        raise JobError(
            f"Vertex AI failed to {action}: {cause}. What it has accepted goes on. "
            "Check your connection, and run the command again."
        ) from None
