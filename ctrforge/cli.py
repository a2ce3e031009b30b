"""The `ctrforge` command. Its subcommands are entry points, and only the one that runs is imported."""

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
from ctrforge.flags import GENERAL_GROUP, read_layers
from ctrforge.io.access import access_error
from ctrforge.log import log, log_python_faults
from ctrforge.runtime import docker_run, interrupts
from ctrforge.runtime.environment import job_id
from ctrforge.runtime.processes import on_sigterm
from ctrforge.runtime.startup import skip_pandas
from ctrforge.settings import Option, Settings

JSON_OPTION = Option("json", bool, help="print the result as one JSON object", group=GENERAL_GROUP)


@dataclass(frozen=True)
class Command:
    """A subcommand of `ctrforge`, which parses flags, calls `function` with them and prints the result."""

    name: str
    summary: str
    settings: type[Settings]
    function: Callable[..., Mapping[str, Any]]
    # A whole command line, shown at the end of --help.
    example: str = ""
    # What follows the command's name in the usage line. By default, the required flags and "[FLAG...]".
    usage: str = ""
    # Whether the command runs a user's script, whose exceptions keep their traceback.
    runs_a_script: bool = False

    @property
    def prog(self) -> str:
        return f"ctrforge {self.name}"

    def read_layers(
        self, options: Sequence[Option], argv: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Parses a command line, and returns the values in its --config file and the values of its flags."""
        return read_layers(options, argv, self.prog, self.summary, example=self.example, usage=self.usage)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Turns a command line into the function's keyword arguments. Flags override the config file."""
        config, flags = self.read_layers([*self.settings.options(), JSON_OPTION], argv)
        return {**config, **flags}

    def read_settings(self, argv: Sequence[str]) -> dict[str, Any]:
        """As `read`, but without --json, for a caller that prints no result."""
        return {name: value for name, value in self.read(argv).items() if name != JSON_OPTION.name}

    def render(self, result: Mapping[str, Any]) -> str:
        """Formats the function's result for a terminal, one name and value on each line."""
        width = max(map(len, result))
        shown = {
            name: f"{value:.6g}" if isinstance(value, float) else value for name, value in result.items()
        }
        return "\n".join(f"{name:<{width}}  {value}" for name, value in shown.items() if value is not None)

    def exit_code(self, result: Mapping[str, Any]) -> int:
        """The exit code for a result. A subclass returns another where a result can mean failure."""
        return 0

    def run(self, argv: Sequence[str]) -> int:
        """Runs the command, prints its result or its error, and returns the exit code."""
        if job_id():
            log_python_faults()
        try:
            interrupts.end_startup()
            with on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)):  # to remove half-written output
                values = self.read(argv)
                as_json = JSON_OPTION.convert(values.pop(JSON_OPTION.name, False))
                result = self.function(**values)
        except CtrforgeError as error:
            return report(error)
        except OSError as error:
            explained = access_error(error, error.filename)
            if explained is None or self.runs_a_script:
                raise
            return report(explained)
        except KeyboardInterrupt:
            log.info("interrupted")
            return interrupts.EXIT_CODE
        if not result:  # under a launcher, only the first process has a result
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
    """A subcommand that has subcommands of its own, such as `ctrforge vertex`."""

    name: str
    summary: str
    commands: Sequence[Command]

    def run(self, argv: Sequence[str]) -> int:
        by_name = {command.name.split()[-1]: command for command in self.commands}
        return _dispatch(f"ctrforge {self.name}", list(by_name), by_name.__getitem__, argv)


def report(error: CtrforgeError) -> int:
    """Logs an error for the user, and returns its exit code."""
    advice = docker_run.advice_for_a_missing_gpu() if isinstance(error, NoGpuError) else None
    log.error(f"{error}\n{advice}" if advice else error)
    return error.exit_code


def _dispatch(prog: str, names: Sequence[str], load: Callable[[str], Any], argv: Sequence[str]) -> int:
    """Runs the subcommand that the first word names, or lists them all. `load` finds one by name."""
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
    """Makes garbage collection rarer, and skips it at exit. Call it only in a process that ctrforge owns.

    Imported libraries' objects never become garbage, and scanning them repeatedly takes about a second.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Runs the `ctrforge` command, and returns its exit code.

    `owns_process` allows start-up shortcuts that affect the whole process. Without `argv`, it is implied.
    """
    if argv is None:
        argv = sys.argv[1:]
        owns_process = True
    if owns_process:
        tune_gc()
    if list(argv[:1]) == ["--version"]:
        print(f"ctrforge {__version__}")
        return 0
    entry_points = {
        point.name: point for point in distribution("ctrforge").entry_points.select(group="ctrforge.commands")
    }

    def load(name: str) -> Any:
        command = entry_points[name].load()
        if owns_process and name != "run":  # a script may use pandas
            skip_pandas()
        return command

    return _dispatch("ctrforge", sorted(entry_points), load, argv)
