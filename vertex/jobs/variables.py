"""A job's environment variables, and the check that its trackers get those that they need."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ctrforge.errors import SettingsError
from ctrforge.log import log

_MAX_VARIABLES = 100
_SET_BY_VERTEX = r"AIP_\w*|CLOUD_ML_\w*|CLUSTER_SPEC|TF_CONFIG"


def as_assignments(mapping: Mapping[Any, Any]) -> list[str]:
    """Turns a mapping of variables into the words of `--env`. A name whose value is None stays bare."""
    texts = {name: str(x).lower() if isinstance(x, bool) else x for name, x in mapping.items()}
    return [str(name) if text is None else f"{name}={text}" for name, text in texts.items()]


def job_variables(assignments: Iterable[Any], hides_copied: bool = False) -> dict[str, str]:
    """Parses the words of `--env` into variables. A bare NAME is copied from this process's environment.

    With `hides_copied`, a placeholder stands for each copied value. No error message shows a value.
    """
    variables = {}
    for position, assignment in enumerate(assignments, start=1):
        name, equals, typed = str(assignment).partition("=")
        # `--env "$KEY"` is an easy slip, so a word that may be a secret is named by its position.
        shown = name if equals or re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", name) else f"item {position}"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise SettingsError(
                f"--env: {shown} is no variable's name. Write NAME=VALUE or NAME, where NAME has only "
                "letters, digits and underscores, and doesn't start with a digit."
            )
        if re.fullmatch(_SET_BY_VERTEX, name):
            raise SettingsError(f"--env: the name {name} is reserved for Vertex AI's own use. Leave it out.")
        value = typed if equals else os.environ.get(name)
        if not value:
            cause = "is empty, which Vertex AI refuses" if value == "" else "is not set in this environment"
            raise SettingsError(f"--env: {shown} {cause}. Export it with a value, or write NAME=VALUE.")
        variables[name] = "<copied at submission>" if hides_copied and not equals else value
    if len(variables) > _MAX_VARIABLES:
        raise SettingsError(
            f"--env names {len(variables)} variables, and Vertex AI takes {_MAX_VARIABLES}. "
            "Set the others in the image."
        )
    return variables


def to_json(variables: Mapping[str, str]) -> list[dict[str, str]]:
    """The request's `env`. The service expands `$(NAME)` and reads `$$` as `$`, so both are escaped."""
    return [{"name": name, "value": re.sub(r"\$(?=[$(])", "$$", value)} for name, value in variables.items()]


def warn_of_trackers(given: Mapping[str, Any], names: Collection[str]) -> None:
    """Warns where a tracker in the trainer's settings will probably record nothing, or expose a password.

    `names` are the job's variables. Nothing is refused, because an image may set variables of its own.
    """
    if given.get("wandb_project") and not {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"} & set(names):
        log.warning(
            "--wandb_project records nothing without a key. Unless the image holds one, export "
            "WANDB_API_KEY, and add `--env WANDB_API_KEY` before the `--`."
        )
    uri = str(given.get("mlflow_uri", ""))
    if given.get("mlflow_experiment") and not uri and "MLFLOW_TRACKING_URI" not in names:
        log.warning(
            "--mlflow_experiment has no server, so MLflow will write to the job's disk, which is deleted "
            "when the job ends. Add --mlflow_uri, or `--env MLFLOW_TRACKING_URI` before the `--`."
        )
    if re.match(r"[\w+.-]+://[^/@:]*:[^/]+@", uri):
        log.warning(
            "--mlflow_uri holds a password, which will be shown wherever the job's arguments are. Export "
            "the URI as MLFLOW_TRACKING_URI instead, add `--env MLFLOW_TRACKING_URI` before the `--`, and "
            "name an --mlflow_experiment."
        )
