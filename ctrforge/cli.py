"""The `ctrforge` command. Subcommands are entry points, and only the one that runs is imported."""

import atexit
import gc
import json
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any

from ctrforge import __version__
from ctrforge.errors import CtrforgeError, NoGpuError, listing, suggestion
from ctrforge.flags import read_layers
from ctrforge.log import log, log_python_faults
from ctrforge.runtime import docker_run
from ctrforge.runtime.environment import job_id
from ctrforge.runtime.processes import on_sigterm
from ctrforge.runtime.startup import skip_pandas
from ctrforge.settings import Option, Settings

JSON_OPTION = Option("json", bool, help="print the result as one JSON object")


@dataclass(frozen=True)
class Command:
    """A thin shell over a Python function that takes settings by keyword and returns a flat result."""

    name: str
    summary: str
    settings: type[Settings]
    function: Callable[..., Mapping[str, Any]]
    # A whole command line, shown at the end of --help.
    example: str = ""

    @property
    def prog(self) -> str:
        return f"ctrforge {self.name}"

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        config, flags = read_layers([*self.settings.options(), JSON_OPTION], argv, self.prog, self.summary)
        return {**config, **flags}

    def render(self, result: Mapping[str, Any]) -> str:
        width = max(map(len, result))
        shown = {
            name: f"{value:.6g}" if isinstance(value, float) else value for name, value in result.items()
        }
        return "\n".join(f"{name:<{width}}  {value}" for name, value in shown.items() if value is not None)

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return 0

    def run(self, argv: Sequence[str]) -> int:
        """Returns the exit code."""
        if job_id():
            log_python_faults()
        try:
            with on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)):  # so that half-written output goes
                values = self.read(argv)
                as_json = JSON_OPTION.convert(values.pop(JSON_OPTION.name, False))
                result = self.function(**values)
        except CtrforgeError as error:
            return report(error)
        except KeyboardInterrupt:
            log.info("interrupted")
            return 130
        if not result:  # a follower of another process
            return 0
        if as_json:
            print(json.dumps(dict(result)))
        elif job_id():
            print(json.dumps({"severity": "INFO", "message": self.render(result), **result}))
        else:
            print(self.render(result))
        return self.exit_code(result)


@dataclass(frozen=True)
class Group:
    """A command whose first word picks one of its own."""

    name: str
    summary: str
    commands: Sequence[Command]

    def run(self, argv: Sequence[str]) -> int:
        by_name = {command.name.split()[-1]: command for command in self.commands}
        return _dispatch(f"ctrforge {self.name}", list(by_name), by_name.__getitem__, argv)


def report(error: CtrforgeError) -> int:
    """Logs the error, and returns its exit code."""
    advice = isinstance(error, NoGpuError) and docker_run.advice_for_a_missing_gpu()
    log.error(f"{error}\n{advice}" if advice else error)
    return error.exit_code


def _dispatch(prog: str, names: Sequence[str], load: Callable[[str], Any], argv: Sequence[str]) -> int:
    name, *rest = argv or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {prog} COMMAND [--help] [FLAG...]\n")
        for name in names:
            print(f"  {name:<12}{load(name).summary}")
        return 0
    if name not in names:
        log.error(f"there is no command {name!r}.{suggestion(name, names)} Choose from {listing(names)}.")
        return 2
    return load(name).run(rest)


def tune_gc() -> None:
    """For a process of our own. Libraries' objects last, and walking them again and again takes a second."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    if argv is None:
        argv, owns_process = sys.argv[1:], True
    if owns_process:
        tune_gc()
    if list(argv[:1]) == ["--version"]:
        print(f"ctrforge {__version__}")
        return 0
    points = {
        point.name: point for point in distribution("ctrforge").entry_points.select(group="ctrforge.commands")
    }

    def load(name: str) -> Any:
        command = points[name].load()
        if owns_process and name != "run":  # a script may use pandas
            skip_pandas()
        return command

    return _dispatch("ctrforge", sorted(points), load, argv)
