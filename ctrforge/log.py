"""Progress and warnings go to stderr through the `ctrforge` logger."""

import logging
import sys


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        # Looked up on each call: the progress bar and notebooks replace sys.stderr.
        print(prefix + self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("ctrforge")
if not log.handlers:
    log.addHandler(_StderrHandler())
    log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
