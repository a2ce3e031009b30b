"""The `ctrforge` command. Subcommands are entry points, and only the one that runs is imported."""

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from ctrforge import __version__
from ctrforge.errors import CtrforgeError, listing, suggestion
from ctrforge.flags import read_layers
from ctrforge.settings import Option, Settings

JSON_OPTION = Option("json", bool, help="print the result as one JSON object")


@dataclass(frozen=True)
class Command:
    """A thin shell over a Python function that takes settings by keyword and returns a flat result."""

    name: str
    summary: str
    settings: type[Settings]
    function: Callable[..., Mapping[str, Any]]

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

    def run(self, argv: Sequence[str]) -> int:
        """Returns the exit code."""
        try:
            with _unwinding_on_sigterm():
                values = self.read(argv)
                as_json = JSON_OPTION.convert(values.pop(JSON_OPTION.name, False))
                result = self.function(**values)
        except CtrforgeError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_code
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
        print(json.dumps(dict(result)) if as_json else self.render(result))
        return 0


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that half-written output is removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = {point.name: point for point in entry_points(group="ctrforge.commands")}
    if name == "--version":
        print(f"ctrforge {__version__}")
    elif name in ("-h", "--help"):
        print("usage: ctrforge COMMAND [--help] [FLAG...]\n")
        for point in sorted(commands.values(), key=lambda point: point.name):
            print(f"  {point.name:<12}{point.load().summary}")
    elif name in commands:
        return commands[name].load().run(rest)
    else:
        near = suggestion(name, commands)
        print(f"error: there is no command {name!r}.{near} Choose from {listing(commands)}.", file=sys.stderr)
        return 2
    return 0
