"""The `ctrforge run` command, which runs a HugeCTR script unchanged on the embedded engine."""

import contextlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from ctrforge.cli import Command
from ctrforge.compat.limits import LIMITS, LimitReached, warn_once
from ctrforge.compat.threads import waiting_for_threads
from ctrforge.engines.choice import require_torch
from ctrforge.errors import CtrforgeError, SettingsError
from ctrforge.runtime.user_code import python_file
from ctrforge.settings import Settings, setting, takes

_script_setting = partial(setting, group="Script")
_limit_setting = partial(setting, group="Limits for a trial run")


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """The settings of `ctrforge run`."""

    script: str = _script_setting(help="path of the HugeCTR script to run", python_only=True)
    arguments: Sequence[str] = _script_setting(
        (), help="command-line arguments for the script", python_only=True
    )
    max_iter: int | None = _limit_setting(
        None,
        help="most iterations to run in each call of fit(), or in the script's own training loop",
        minimum=1,
    )
    eval_interval: int | None = _limit_setting(
        None, help="most iterations between evaluations in fit(), so that a short run reaches one", minimum=1
    )
    max_eval_batches: int | None = _limit_setting(
        None, help="most batches to read in each evaluation", minimum=1
    )


@takes(RunSettings)
def run(**settings: Any) -> dict[str, Any]:
    """Runs a HugeCTR script as `__main__`, with the embedded engine in place of the `hugectr` package.

    Returns a dict whose `last_loss` is the loss of the last training step, or None if there was none. Raises
    SettingsError if the script does not exist. The script's own exceptions pass through. It waits for
    the threads that the script starts, and raises a RuntimeError if one of them fails.
    """
    chosen = RunSettings.from_values(settings)
    path = python_file(chosen.script)
    if not path.is_file():
        raise SettingsError(f"{path} does not exist. Name a Python script.")
    require_torch()
    LIMITS.max_iter = chosen.max_iter
    LIMITS.eval_interval = chosen.eval_interval
    LIMITS.max_eval_batches = chosen.max_eval_batches
    LIMITS.last_loss = None
    warn_once.cache_clear()
    argv = sys.argv
    search_path = list(sys.path)
    sys.argv = [str(path), *chosen.arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with standing_in(), waiting_for_threads(), contextlib.suppress(LimitReached):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    except CtrforgeError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        if lines:
            error.args = (f"{path}, line {lines[-1]}: {error}",)
        raise
    finally:
        sys.argv = argv
        sys.path[:] = search_path
        LIMITS.max_iter = LIMITS.eval_interval = LIMITS.max_eval_batches = None
    return {"last_loss": LIMITS.last_loss}


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Makes `import hugectr` give ctrforge's implementation, within the context and this process only.

    If mpi4py can't be imported, it is replaced too.
    """
    from ctrforge.compat import api

    modules: dict[str, Any] = {
        f"hugectr.{name}": getattr(api, name) for name in ("inference", "data", "tools")
    }
    modules["hugectr"] = api
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):
        modules.update(_single_process_mpi())
    replaced = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(replaced)


def _single_process_mpi() -> dict[str, ModuleType]:
    """Modules that replace mpi4py with a world of one process.

    Scripts import mpi4py because HugeCTR needs it. They ask for their rank, and wait for each other.
    """
    package = ModuleType("mpi4py")
    mpi = ModuleType("mpi4py.MPI")
    world = SimpleNamespace(rank=0, size=1, Get_rank=lambda: 0, Get_size=lambda: 1)
    world.Barrier = world.barrier = lambda: None
    world.Allreduce = lambda values, result: result.__setitem__(..., values)  # MLPerf's logger waits so
    vars(mpi).update(COMM_WORLD=world)
    vars(package).update(MPI=mpi)
    return {"mpi4py": package, "mpi4py.MPI": mpi}


class _RunCommand(Command):
    """The `run` command, whose command line ends with a script and that script's arguments."""

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Parses the flags before the script's path. Everything after the path goes to the script."""
        start = 0
        while start < len(argv) and argv[start].startswith("-"):
            start += 1 if "=" in argv[start] or argv[start] in ("--json", "-h", "--help") else 2
        values = super().read(argv[:start])
        if start >= len(argv):
            raise SettingsError("name a script: ctrforge run [--max_iter N] SCRIPT.py [ARG...]")
        return {**values, "script": argv[start], "arguments": list(argv[start + 1 :])}


command = _RunCommand(
    "run",
    "Run a HugeCTR script unchanged: ctrforge run [FLAG...] SCRIPT.py [ARG...]",
    RunSettings,
    run,
    example="ctrforge run --max_iter 100 --eval_interval 50 train_dcn.py",
    runs_a_script=True,
)
