"""`ctrforge vertex register`: adds a saved model to the Model Registry, as a version with its evaluation."""

from typing import Any

from ctrforge.errors import CtrforgeError, DataError, SettingsError
from ctrforge.io.paths import local_path, read_json
from ctrforge.log import log
from ctrforge.settings import takes
from ctrforge.store.model import METRICS_FILE, SavedModel
from inference.commands.serve import command as serve_command
from inference.scoring.online import open_with_workflow
from inference.serving.settings import ServeSettings
from inference.serving.versions import version_of
from vertex.deployment.settings import RegisterSettings
from vertex.jobs.connection import Connection, NotFoundError

_PORT = 8080
# The label with the beginning of the SHA-256 of the model's manifest.
CHECKSUM_LABEL = "ctrforge_model"
_SCHEMAS = "gs://google-cloud-aiplatform/schema/modelevaluation"
# For each kind of evaluation, Google's names for our metrics. All the others go into its metadata.
_METRICS = {
    "classification": {"auc": "auRoc", "pr_auc": "auPrc", "logloss": "logLoss"},
    "regression": {"rmse": "rootMeanSquaredError", "mae": "meanAbsoluteError"},
}
_SET_BY_VERTEX = ("model_dir", "host", "port", "watch", "watch_interval", "config")


@takes(RegisterSettings)
def register(**settings: Any) -> dict[str, Any]:
    """Adds a saved model to Vertex AI's Model Registry, as a new version that becomes the default one.

    `flags` are passed to `ctrforge serve` in the version's container. Returns the `model` as `ID@VERSION`,
    and its full `name`; a dry run returns the request. Nothing is deployed.
    """
    chosen = RegisterSettings.from_values(settings)
    body = model_body(chosen)
    if chosen.dry_run:
        return body
    connection = Connection(chosen.region, chosen.api_endpoint)
    model, _ = open_with_workflow(local_path(chosen.model_dir))
    evaluation = _evaluation(model, chosen.evaluation)
    name = f"{chosen.parent}/models/{chosen.model_id}"
    try:
        connection.read(f"read {name}", "Model.GetModel", {"name": name})
        place = {"parentModel": name}
    except NotFoundError:
        place = {"modelId": chosen.model_id}
    body["labels"] = {CHECKSUM_LABEL: version_of(model.folder)}
    request = {"parent": chosen.parent, **place, "model": body}
    version = connection.change("register the model", "Model.UploadModel", request)["modelVersionId"]
    log.info(f"registered {chosen.model_dir} as {chosen.model_id}@{version}")
    try:
        request = {"parent": f"{name}@{version}", "modelEvaluation": evaluation}
        connection.change("add the evaluation", "Model.ImportModelEvaluation", request)
    except CtrforgeError as error:  # to fail now would make a second try register a second version
        log.warning(f"the version has no evaluation: {error}")
    return {"model": f"{chosen.model_id}@{version}", "name": f"{name}@{version}"}


def model_body(settings: RegisterSettings) -> dict[str, Any]:
    """Checks the server's flags, and builds the registry's description of the version."""
    given = {word.partition("=")[0].replace("-", "_") for word in settings.words}
    for name in _SET_BY_VERTEX:
        if f"__{name}" in given:
            raise SettingsError(f"leave --{name} out of the server's flags. It doesn't apply on Vertex AI.")
    values = serve_command.read_settings([*settings.words, "--model_dir", settings.model_dir])
    ServeSettings.from_values(values)
    container = {
        "imageUri": settings.serving_image,
        # The service would expand $(NAME) in an argument.
        "args": [word.replace("$(", "$$(") for word in settings.words],
        "ports": [{"containerPort": _PORT}],
        "predictRoute": "/predict",
        "healthRoute": "/health",
    }
    return {
        "displayName": settings.model_id,
        "artifactUri": settings.model_dir.rstrip("/"),
        "containerSpec": container,
        "versionAliases": list(dict.fromkeys(["default", *settings.aliases])),
    }


def _evaluation(model: SavedModel, file: str | None) -> dict[str, Any]:
    figures = read_json(local_path(file) if file else model.locate(METRICS_FILE), DataError)
    kind = "regression" if model.schema.task == "regression" else "classification"
    metrics = {theirs: figures[ours] for ours, theirs in _METRICS[kind].items() if ours in figures}
    if file and not metrics:
        raise DataError(
            f"{file} has none of this model's metrics.", "Give a file of `evaluate --result_file`."
        )
    return {
        "displayName": "ctrforge evaluate" if file else "validation in training",
        "metricsSchemaUri": f"{_SCHEMAS}/{kind}_metrics_1.0.0.yaml",
        "metrics": metrics,
        "metadata": {name: value for name, value in figures.items() if isinstance(value, int | float)},
    }
