"""Vertex AI's job service, through google-cloud-aiplatform. Jobs go in and come out as plain data."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ctrforge.errors import JobError, SettingsError, missing_extra

_KINDS = {
    "customJobs": ("CustomJob", "custom_job"),
    "hyperparameterTuningJobs": ("HyperparameterTuningJob", "hyperparameter_tuning_job"),
}
_CALL_SECONDS = 60


class Service:
    """Uses the low-level client: the high-level one can't submit a study without waiting for it."""

    def __init__(self, region: str, endpoint: str | None) -> None:
        try:
            from google.auth.credentials import AnonymousCredentials
            from google.cloud import aiplatform_v1
        except ImportError:
            raise missing_extra("`ctrforge vertex`", "vertex") from None
        self._types = aiplatform_v1
        endpoint = endpoint or f"{region}-aiplatform.googleapis.com"
        with _calling("connect"):
            self._client = aiplatform_v1.JobServiceClient(
                client_options={"api_endpoint": endpoint},
                transport="rest" if "://" in endpoint else "grpc",
                # Credentials never travel unencrypted.
                credentials=AnonymousCredentials() if endpoint.startswith("http://") else None,
            )

    def create(self, parent: str, collection: str, body: dict[str, Any]) -> dict[str, Any]:
        """Never retried, as that could start the job twice."""
        type_name, field = _KINDS[collection]
        job = getattr(self._types, type_name).from_json(json.dumps(body))
        with _calling("create the job"):
            create = getattr(self._client, f"create_{field}")
            return _plain(create(parent=parent, timeout=_CALL_SECONDS, **{field: job}))

    def get(self, name: str, patience_seconds: float = 10) -> dict[str, Any]:
        from google.api_core import exceptions, retry

        def passes(error: Exception) -> bool:
            return retry.if_transient_error(error) or isinstance(error, exceptions.ServerError | OSError)

        with _calling(f"read {name}"):
            again = retry.Retry(passes, initial=0.2, timeout=patience_seconds)
            return _plain(self._method("get", name)(name=name, timeout=_CALL_SECONDS, retry=again))

    def cancel(self, name: str) -> None:
        with _calling(f"cancel {name}"):
            self._method("cancel", name)(name=name, timeout=_CALL_SECONDS)

    def _method(self, verb: str, name: str) -> Any:
        return getattr(self._client, f"{verb}_{_KINDS[name.split('/')[-2]][1]}")


def _plain(message: Any) -> dict[str, Any]:
    return json.loads(type(message).to_json(message, use_integers_for_enums=False))


@contextlib.contextmanager
def _calling(action: str) -> Iterator[None]:
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except GoogleAuthError as error:
        raise SettingsError(
            f"Google Cloud's credentials don't work ({_cause(error)}). "
            "Run `gcloud auth application-default login`."
        ) from None
    except exceptions.ClientError as error:
        raise SettingsError(
            f"Vertex AI refused to {action}: {_cause(error)}. Check the names, your rights and your quota."
        ) from None
    except (exceptions.GoogleAPIError, OSError) as error:
        raise JobError(
            f"Vertex AI failed to {action}: {_cause(error)}. A job that it has accepted goes on."
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
