"""Runs the doctor's commands in child processes, because HugeCTR aborts on many faults and can hang."""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ctrforge.runtime.processes import end_with_parent, python_command

# A child that saw these would write to a job's folders, report to its tuner, or wait for other machines.
_JOB_VARIABLES = ("AIP_", "CLOUD_ML_", "CLUSTER_SPEC", "TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_")
_LOG_LINES_KEPT = 15


@dataclass(frozen=True)
class Outcome:
    """How a child ended. `code` is None if the time limit stopped it, and negative for a signal."""

    code: int | None
    output: str
    log: str
    time_limit: int

    @property
    def succeeded(self) -> bool:
        return self.code == 0

    @property
    def ending(self) -> str:
        """How the process ended, with its own error message if it gave one."""
        if self.code is None:
            return f"the process was still running after {self.time_limit} seconds (--time_limit)"
        if self.code < 0:
            return f"the process was killed by {signal.Signals(-self.code).name}"
        message = self.last_message("error")
        return f"the process exited with code {self.code}" + (f": {message}" if message else "")

    def last_message(self, level: str) -> str:
        """The last error or warning that ctrforge logged, or nothing."""
        messages = [line for line in self.log.splitlines() if line.startswith(f"{level}: ")]
        return messages[-1].removeprefix(f"{level}: ").rstrip(".") if messages else ""

    @property
    def log_end(self) -> str:
        # Without SYS_NICE, HugeCTR repeats one line many times a step. Each line is kept once.
        newest_first = dict.fromkeys(line for line in reversed(self.log.splitlines()) if line.strip())
        return "\n".join(reversed(list(newest_first)[:_LOG_LINES_KEPT]))


@dataclass(frozen=True)
class Children:
    """Starts processes that work in `folder`. Their temporary files go there too, in case they abort."""

    folder: Path
    time_limit: int

    def ctrforge(self, *words: object) -> Outcome:
        return self.call("trainer.doctor.children", "run_command", *words)

    def call(self, module: str, function: str, *words: object) -> Outcome:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
            child = subprocess.Popen(
                [*python_command(module, function), *map(str, words)],
                cwd=self.folder,
                env={**environment, "TMPDIR": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,
                preexec_fn=_prepare_child,
            )
            code = None
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    code = child.wait(self.time_limit)
            finally:
                if code is None:
                    os.killpg(child.pid, signal.SIGKILL)  # the child's own group, which holds its ranks
                    child.wait()
            output.seek(0)
            log.seek(0)
            printed, logged = (stream.read().decode(errors="replace") for stream in (output, log))
        return Outcome(code, printed, logged, self.time_limit)


def _prepare_child() -> None:
    end_with_parent(signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_command() -> None:
    """The main function of a child that runs a `ctrforge` command."""
    from ctrforge.cli import main

    raise SystemExit(main())
