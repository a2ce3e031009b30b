"""The caps that `ctrforge run` puts on a script, and the log lines and warnings of its run."""

import functools
from dataclasses import dataclass
from datetime import datetime

from ctrforge.log import log


class LimitReached(BaseException):
    """Raised to end a script's own training loop at --max_iter. `except Exception` does not catch it."""


@dataclass
class RunLimits:
    """The caps that the flags of `ctrforge run` put on the running script, and its latest loss."""

    max_iter: int | None = None
    eval_interval: int | None = None
    max_eval_batches: int | None = None
    last_loss: float | None = None

    def steps(self, wanted: int) -> int:
        """Caps a number of training iterations at `max_iter`."""
        return min(wanted, self.max_iter or wanted)

    def steps_between_evaluations(self, wanted: int) -> int:
        """Caps an evaluation interval at `eval_interval`. A script that never evaluates gets 0."""
        return max(min(wanted, self.eval_interval or wanted), 0)

    def eval_batches(self, wanted: int) -> int:
        """Caps a number of evaluation batches at `max_eval_batches`."""
        return min(wanted, self.max_eval_batches or wanted)


# One for the process, like the `hugectr` module that it limits.
LIMITS = RunLimits()


def hugectr_log(message: str) -> None:
    """Prints a line in HugeCTR's log format to standard output, where tools that parse its log read it."""
    print(f"[HCTR][{datetime.now().strftime('%H:%M:%S.%f')[:-3]}][INFO][RK0][main]: {message}", flush=True)


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning, unless the same one was already logged in this run."""
    log.warning(message)
