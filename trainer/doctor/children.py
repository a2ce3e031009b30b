"""Runs the doctor's commands in child processes, because HugeCTR aborts on many errors and can hang."""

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
class ChildResult:
    """The exit code, output and log of a child process that has ended.

    `code` is None if the time limit stopped the process, and negative if a signal did.
    """

    code: int | None
    output: str
    log: str
    time_limit: int

    @property
    def succeeded(self) -> bool:
        return self.code == 0

    @property
    def exit_description(self) -> str:
        """A phrase that says how the process ended, with its error message if it gave one."""
        if self.code is None:
            return f"the process was still running after {self.time_limit} seconds (--time_limit)"
        if self.code < 0:
            return f"the process was killed by {signal.Signals(-self.code).name}"
        message = self.last_message("error")
        return f"the process exited with code {self.code}" + (f": {message}" if message else "")

    def last_message(self, level: str, containing: str = "") -> str:
        """The last message that the process logged at `level` (`error` or `warning`), or an empty string."""
        lines = (line for line in self.log.splitlines() if containing in line)
        messages = [line for line in lines if line.startswith(f"{level}: ")]
        return messages[-1].removeprefix(f"{level}: ").rstrip(".") if messages else ""

    @property
    def log_tail(self) -> str:
        """The last distinct lines of the process's log."""
        # Without SYS_NICE, HugeCTR repeats one line many times a step. Each line is kept once.
        newest_first = dict.fromkeys(line for line in reversed(self.log.splitlines()) if line.strip())
        return "\n".join(reversed(list(newest_first)[:_LOG_LINES_KEPT]))


@dataclass(frozen=True)
class ChildRunner:
    """Runs child processes in `folder`, each for at most `time_limit` seconds.

    Their temporary files go into that folder too, so that an abort leaves nothing elsewhere.
    """

    folder: Path
    time_limit: int

    def ctrforge(self, *words: object) -> ChildResult:
        """Runs a `ctrforge` command in a child process."""
        return self.call("trainer.doctor.children", "run_command", *words)

    def call(self, module: str, function: str, *words: object) -> ChildResult:
        """Runs a Python function in a child process, with `words` as its command-line arguments."""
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
        return ChildResult(code, printed, logged, self.time_limit)


def _prepare_child() -> None:
    """Makes a child process end with its parent, and write no core dump."""
    end_with_parent(signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_command() -> None:
    """The main function of a child that runs a `ctrforge` command."""
    from ctrforge.cli import main

    raise SystemExit(main())
