"""The settings of `ctrforge serve`, whose defaults follow Vertex AI's variables in a prediction container."""

import os
from dataclasses import dataclass
from functools import partial

from ctrforge.errors import SettingsError
from ctrforge.runtime.environment import usable_cores
from ctrforge.settings import Settings, converted, setting
from inference.settings import check_model_name

_model = partial(setting, group="Model")
_server = partial(setting, group="Server")
_limit = partial(setting, group="Limits", minimum=1)
_MAX_DEFAULT_WORKERS = 4


def _is_on_vertex() -> bool:
    return os.environ.get("AIP_MODE") == "PREDICTION" or "AIP_HTTP_PORT" in os.environ


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    """The flags of `ctrforge serve`, which are also the arguments of `serve()`."""

    model_dir: str | None = _model(
        None, metavar="DIR", help="folder of a saved model with its workflow (default: $AIP_STORAGE_URI)"
    )
    watch: bool = _model(False, help="serve each new model that appears in --model_dir, once it is checked")
    watch_interval: float | None = _model(
        None,
        metavar="SECONDS",
        help="time between two looks for a new model (default: 1, or 30 for gs://)",
        minimum=0.01,
    )
    model_name: str = _model("model", metavar="NAME", help="the model's name in the paths under /v2")
    names: tuple[str, ...] = _model(
        (),
        metavar="COLUMN",
        help="the fields of a row that is given as an array, in order (default: those of the training files)",
    )

    host: str | None = _server(
        None, help="address to listen on (default: 127.0.0.1, or 0.0.0.0 on Vertex AI)", metavar="ADDRESS"
    )
    port: int | None = _server(
        None, help="port to listen on, or 0 for a free one (default: $AIP_HTTP_PORT, else 8080)", minimum=0
    )
    workers: int | None = _server(
        None, help="number of processes (default: one for each core, up to 4 unless on Vertex AI)", minimum=1
    )

    max_request_bytes: int = _limit(10_000_000, help="size of the largest request body")
    max_rows: int = _limit(10_000, help="most rows in one request")
    max_nesting: int = _limit(32, help="deepest nesting of a request's JSON arrays and objects")
    max_queue: int = _limit(
        512, help="most requests that wait in one worker; a large request counts once for each 256 kB"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model_location:
            raise SettingsError("--model_dir must be given. See --help.")
        if self.watch_interval and not self.watch:
            raise SettingsError("--watch_interval applies to --watch only. Add --watch, or leave it out.")
        check_model_name(self.model_name)
        if self.address[1] > 65_535:
            raise SettingsError(f"there is no port {self.address[1]}. Give --port a number up to 65535.")
        if self.max_nesting < 4:
            raise SettingsError(
                "--max_nesting must be at least 4, which is the depth of an ordinary request."
            )

    @property
    def model_location(self) -> str:
        return self.model_dir or os.environ.get("AIP_STORAGE_URI", "")

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port, with the defaults filled in."""
        port = converted(os.environ.get("AIP_HTTP_PORT") or 8080, int, "$AIP_HTTP_PORT")
        host = self.host or ("0.0.0.0" if _is_on_vertex() else "127.0.0.1")
        return host, port if self.port is None else self.port

    @property
    def worker_count(self) -> int:
        return self.workers or (
            usable_cores() if _is_on_vertex() else min(usable_cores(), _MAX_DEFAULT_WORKERS)
        )

    @property
    def seconds_between_looks(self) -> float:
        return self.watch_interval or (30 if self.model_location.startswith("gs://") else 1)
