"""`ctrforge serve`: scores raw rows over HTTP."""

import contextlib
import importlib.util
import signal
from typing import Any, NoReturn

from ctrforge.cli import Command
from ctrforge.errors import missing_extra
from ctrforge.log import log
from ctrforge.runtime.processes import on_sigterm
from ctrforge.settings import takes
from inference.serving.settings import ServeSettings


class _Stopped(BaseException):
    """SIGTERM has arrived. No handler of errors may catch it."""


def _stop() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not cut the draining short
    raise _Stopped


@takes(ServeSettings)
def serve(**settings: Any) -> dict[str, Any]:
    """Serves a saved model over HTTP, as `ctrforge serve` does. Call it from the main thread.

    After SIGTERM, it finishes the open requests and returns an empty dict. Raises `SettingsError` without the
    `serve` extra or if the port is taken, and `ModelError` for a missing or damaged model.
    """
    chosen = ServeSettings.from_values(settings)
    if not all(map(importlib.util.find_spec, ("httptools", "prometheus_client", "uvicorn", "uvloop"))):
        raise missing_extra("serve", "serve")
    from inference.serving.supervisor import run_server

    with contextlib.suppress(_Stopped), on_sigterm(_stop):
        run_server(chosen)
    log.info("stopped")
    return {}


command = Command(
    "serve",
    "Score raw rows over HTTP.",
    ServeSettings,
    serve,
    example="ctrforge serve --model_dir model --port 8080 --watch",
    usage="--model_dir DIR [FLAG...]",
)
