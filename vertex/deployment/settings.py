"""The settings of `ctrforge vertex register`, `deploy` and `rollback`."""

from dataclasses import dataclass
from functools import partial

from ctrforge.errors import SettingsError
from ctrforge.settings import setting
from vertex.jobs.settings import ACCOUNT_FORMAT, FOLDER_FORMAT, IMAGE_FORMAT, ProjectSettings, check_format
from vertex.settings import ForwardingSettings

_MODEL_ID = r"[a-z_][a-z0-9_-]{0,62}"
_ALIAS = r"[a-z][a-zA-Z0-9-]{0,126}[a-z0-9]"

_model = partial(setting, group="Model")
_endpoint = partial(setting, group="Endpoint")
_traffic = partial(setting, group="Traffic and its check")


@dataclass(frozen=True, kw_only=True)
class _ChangingSettings(ProjectSettings):
    dry_run: bool = setting(
        False,
        help="check the settings and print the request, without sending it; this needs no credentials",
        group="Dry run",
    )


@dataclass(frozen=True, kw_only=True)
class RegisterSettings(ForwardingSettings, _ChangingSettings):
    """The settings of `ctrforge vertex register`. Its forwarded flags are those of `ctrforge serve`."""

    model_dir: str = _model(help="gs:// folder of a saved model, which must stay there", metavar="URL")
    model_id: str = _model(help="id of the registry's model that gets a new version", metavar="ID")
    serving_image: str = _model(
        help="full name of the pushed image of `make image TARGET=serving`", metavar="IMAGE"
    )
    aliases: tuple[str, ...] = _model(
        (), help="further names of the new version, beside `default`", metavar="ALIAS"
    )
    evaluation: str | None = _model(
        None,
        help="file of `evaluate --result_file` to show with the version (default: the model's own metrics)",
        metavar="FILE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_format("model_dir", self.model_dir, *FOLDER_FORMAT)
        check_format("model_id", self.model_id, _MODEL_ID, "up to 63 lower-case letters, digits, _ and -")
        check_format("serving_image", self.serving_image, *IMAGE_FORMAT)
        for alias in self.aliases:
            check_format("aliases", alias, _ALIAS, "names of letters, digits and -, that begin in lower case")


@dataclass(frozen=True, kw_only=True)
class EndpointSettings(_ChangingSettings):
    """Base of the settings of a command that changes an endpoint."""

    endpoint: str = _endpoint(help="id of the endpoint, such as clicks", metavar="ID")

    def __post_init__(self) -> None:
        super().__post_init__()
        pattern = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?|[1-9]\d*"
        check_format("endpoint", self.endpoint, pattern, "an id of up to 63 lower-case letters, digits and -")

    @property
    def endpoint_name(self) -> str:
        return f"{self.parent}/endpoints/{self.endpoint}"


@dataclass(frozen=True, kw_only=True)
class DeploySettings(EndpointSettings):
    """The settings of `ctrforge vertex deploy`."""

    model: str = _model(
        help="the registry's model, as ID@VERSION or ID@ALIAS; a bare ID means its newest version",
        metavar="ID",
    )
    machine_type: str = _endpoint("n2-standard-4", help="machine type of each replica", metavar="TYPE")
    min_replicas: int = _endpoint(1, help="replicas that always run, and are always billed", minimum=1)
    max_replicas: int | None = _endpoint(
        None, help="most replicas under load (default: twice --min_replicas)", minimum=1
    )
    cpu_target: int = _endpoint(
        60, help="use of the CPU that autoscaling aims at", metavar="PERCENT", minimum=1
    )
    service_account: str | None = _endpoint(
        None, help="service account that the server runs as (default: Vertex AI's own)", metavar="EMAIL"
    )
    keep_previous: bool = _endpoint(
        True, help="keep the replaced version deployed, and so billed, for a rollback within seconds"
    )
    traffic: int = _traffic(
        100, help="the version's share of the requests in the end", metavar="PERCENT", minimum=1
    )
    canary: int = _traffic(10, help="its share until it has passed the check", metavar="PERCENT", minimum=1)
    canary_minutes: float = _traffic(
        0.0, help="time at the canary's share, after which it is checked again", metavar="MINUTES", minimum=0
    )
    sample: str | None = _traffic(
        None,
        help="raw file whose first rows the endpoint must score as the model does (default: made-up rows)",
        metavar="PATH",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_format("model", self.model, rf"{_MODEL_ID}(@(\d+|{_ALIAS}))?", "ID, ID@VERSION or ID@ALIAS")
        check_format("machine_type", self.machine_type, r"[a-z]\w*(-\w+)+", "a type such as n2-standard-4")
        check_format("service_account", self.service_account, *ACCOUNT_FORMAT)
        for name in ("cpu_target", "traffic", "canary"):
            if getattr(self, name) > 100:
                raise SettingsError(f"--{name} is a percentage, and must be at most 100.")
        if (self.max_replicas or self.min_replicas) < self.min_replicas:
            raise SettingsError("--max_replicas is below --min_replicas. Raise it.")


@dataclass(frozen=True, kw_only=True)
class RollbackSettings(EndpointSettings):
    """The settings of `ctrforge vertex rollback`."""

    dry_run: bool = setting(
        False, help="read the endpoint and print the request, without changing anything", group="Dry run"
    )
    model: str | None = _endpoint(
        None,
        help="the version to withdraw, as ID@VERSION (default: the newest one that has traffic)",
        metavar="ID",
    )
    undeploy: bool = _endpoint(True, help="undeploy the version that is withdrawn, which ends its billing")
