"""Hides the log lines of the commands that a search runs, which would bury its own."""

import contextlib
import logging
from collections.abc import Iterator

from ctrforge.log import log


@contextlib.contextmanager
def quiet(keeps_warnings: bool = False) -> Iterator[None]:
    level = log.level
    log.setLevel(max(level, logging.WARNING if keeps_warnings else logging.ERROR))
    try:
        yield
    finally:
        log.setLevel(level)
