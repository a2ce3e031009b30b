"""`ctrforge run`: a HugeCTR script, unchanged, on the embedded engine."""

import contextlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

from ctrforge.cli import Command
from ctrforge.compat.limits import LIMITS, LimitReached, warn_once
from ctrforge.engines import require_torch
from ctrforge.errors import CtrforgeError, SettingsError
from ctrforge.runtime.user_code import python_file
from ctrforge.settings import Settings, setting, takes


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    script: str = setting(help="the script's path", python_only=True)
    arguments: Sequence[str] = setting((), help="its own command line", python_only=True)
    max_iter: int | None = setting(
        None, help="caps each fit, or ends the script's own training loop", minimum=1
    )
    max_eval_batches: int | None = setting(None, help="caps each evaluation", minimum=1)


@takes(RunSettings)
def run(**settings: Any) -> dict[str, Any]:
    """Runs `script` as `__main__`, with our `hugectr`. Returns its `last_loss`."""
    chosen = RunSettings.from_values(settings)
    path = python_file(chosen.script)
    if not path.is_file():
        raise SettingsError(f"{path} does not exist. Name a Python script.")
    require_torch()
    LIMITS.max_iter, LIMITS.max_eval_batches, LIMITS.last_loss = (
        chosen.max_iter,
        chosen.max_eval_batches,
        None,
    )
    warn_once.cache_clear()
    argv, search_path = sys.argv, list(sys.path)
    sys.argv = [str(path), *chosen.arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with standing_in(), contextlib.suppress(LimitReached):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    except CtrforgeError as error:
        if lines := [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]:
            error.args = (f"{path}, line {lines[-1]}: {error}",)
        raise
    finally:
        sys.argv, sys.path[:] = argv, search_path
        LIMITS.max_iter = LIMITS.max_eval_batches = None
    return {"last_loss": LIMITS.last_loss}


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """For the while, and in this process only. No `hugectr` package is ever installed."""
    from ctrforge.compat import api

    modules: dict[str, Any] = {"hugectr": api, "hugectr.inference": api.inference, "hugectr.data": api.data}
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
    """Scripts import mpi4py for HugeCTR's sake, and at most ask for their rank."""
    package, mpi = ModuleType("mpi4py"), ModuleType("mpi4py.MPI")
    world = SimpleNamespace(rank=0, size=1, Get_rank=lambda: 0, Get_size=lambda: 1)
    world.Barrier = world.barrier = lambda: None
    vars(mpi).update(COMM_WORLD=world)
    vars(package).update(MPI=mpi)
    return {"mpi4py": package, "mpi4py.MPI": mpi}


class _RunCommand(Command):
    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Our flags come before the script, and everything after it is the script's."""
        start = 0
        while start < len(argv) and argv[start].startswith("-"):
            start += 1 if "=" in argv[start] or argv[start] in ("--json", "-h", "--help") else 2
        values = super().read(argv[:start])
        if start >= len(argv):
            raise SettingsError("name a script: ctrforge run [--max_iter N] SCRIPT.py [ARG...]")
        return {**values, "script": argv[start], "arguments": list(argv[start + 1 :])}


command = _RunCommand(
    "run", "Run a HugeCTR script unchanged: ctrforge run [FLAG...] SCRIPT.py [ARG...]", RunSettings, run
)
