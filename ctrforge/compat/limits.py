"""The limits of a trial run, and HugeCTR's log."""

import functools
from dataclasses import dataclass
from datetime import datetime

from ctrforge.log import log


class LimitReached(BaseException):
    """Ends a script's own training loop. It passes through `except Exception`."""


@dataclass
class RunLimits:
    max_iter: int | None = None
    max_eval_batches: int | None = None
    last_loss: float | None = None

    def steps(self, wanted: int) -> int:
        return min(wanted, self.max_iter or wanted)

    def eval_batches(self, wanted: int) -> int:
        return min(wanted, self.max_eval_batches or wanted)


# One for the process, like the `hugectr` module that it limits.
LIMITS = RunLimits()


def report(message: str) -> None:
    """In HugeCTR's form, on standard output, where scripts that parse its log look for it."""
    print(f"[HCTR][{datetime.now().strftime('%H:%M:%S.%f')[:-3]}][INFO][RK0][main]: {message}", flush=True)


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)
