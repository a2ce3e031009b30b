"""The `ctrforge` logger, which writes progress, warnings and errors to stderr."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator

from ctrforge.errors import as_typed
from ctrforge.runtime.environment import job_id

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}


class _StderrHandler(logging.Handler):
    """Prints each record to stderr, as plain text or, in a Vertex AI job, as a line of JSON."""

    def emit(self, record: logging.LogRecord) -> None:
        text = as_typed(self.format(record))
        if job_id():  # Cloud Logging takes any other line on stderr for an error
            line = json.dumps({"severity": record.levelname, "message": text})
        else:
            line = _PREFIXES.get(record.levelno, "") + text
        # Looked up on each call: the progress bar and notebooks replace sys.stderr.
        print(line, file=sys.stderr, flush=True)


log = logging.getLogger("ctrforge")
if not log.handlers:
    log.addHandler(_StderrHandler())
    log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def log_python_faults() -> None:
    """Sends Python's warnings and uncaught exceptions to the logger, so each is one Cloud Logging entry."""
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").handlers = log.handlers
    sys.excepthook = lambda kind, error, frames: log.critical("crashed", exc_info=(kind, error, frames))


@contextlib.contextmanager
def quiet(keeps_warnings: bool = False) -> Iterator[None]:
    """Hides the log lines of the commands that another one runs, which would bury its own."""
    level = log.level
    log.setLevel(max(level, logging.WARNING if keeps_warnings else logging.ERROR))
    try:
        yield
    finally:
        log.setLevel(level)
