"""Compiles ctrforge's numba kernels into $CTRFORGE_KERNEL_DIR, for each level of x86-64 processor.

No list of kernels is kept. They are found in the installed modules, and `workload.py` shows their argument
types by using ctrforge. It runs for this machine's level only. The other levels are compiled for the same
types and never run, so any x86-64 machine can build an image for all of them.
"""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from numba.core.dispatcher import Dispatcher

from ctrforge.jit import target
from ctrforge.jit.decorators import Native
from ctrforge.jit.shipped import FOLDER_VARIABLE, ShippedCache
from ctrforge.runtime.environment import usable_cores

PACKAGES = ("ctrforge", "preprocess", "inference", "trainer")


def lacks_engine(name: str) -> bool:
    """Whether a module or kernel belongs to the embedded engine, and this installation has no PyTorch."""
    return name.startswith("ctrforge.engines.embedded.") and importlib.util.find_spec("torch") is None


def kernel_modules(used: Path) -> Iterator[Any]:
    """Imports the modules that use ctrforge's decorators, except those that this installation can't run.

    Without PyTorch, a module of the embedded engine counts only if the folder `used` has a kernel of it.
    """
    root = Path(target.__file__).parents[2]
    for file in sorted(file for package in PACKAGES for file in (root / package).rglob("*.py")):
        name = ".".join(file.relative_to(root).with_suffix("").parts)
        if "from ctrforge.jit.decorators import" not in file.read_text(encoding="utf-8"):
            continue
        if lacks_engine(name) and not (used / name).exists():
            continue
        try:
            yield importlib.import_module(name)
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] in PACKAGES:
                raise


def kernels(used: Path) -> dict[str, Any]:
    """Every kernel by its full name: a `Native`, a numba dispatcher, or what `parallel` returns."""
    found = {}
    for module in kernel_modules(used):
        for name, value in vars(module).items():
            is_lazy = isinstance(value, Dispatcher) or "serial_copy" in getattr(value, "__dict__", ())
            if isinstance(value, Native) or (is_lazy and value.__module__ == module.__name__):
                found[f"{module.__name__}.{name}"] = value
    return found


def compile_level(used: Path) -> list[str]:
    """Compiles each kernel for the types that it has in the folder `used`. Returns those that have none."""
    unused = []
    for name, kernel in kernels(used).items():
        if isinstance(kernel, Native):
            kernel.compiled  # noqa: B018 (reading it compiles it)
            continue
        is_parallel = not isinstance(kernel, Dispatcher)
        dispatcher = kernel.threaded if is_parallel else kernel
        if dispatcher.targetoptions.get("forceinline"):  # it is compiled with its callers
            continue
        signatures = ShippedCache(dispatcher.py_func).signatures(used)
        for signature in signatures:
            dispatcher.compile(signature)
            if is_parallel:
                kernel.serial_copy().compile(signature)
        if not signatures and not lacks_engine(name):
            unused.append(name)
    return unused


def compiled_in(folder: Path) -> set[str]:
    return {file.name.partition("-")[0] for file in folder.rglob("*.nbi")}


def run_for(level: target.Level, script: Path, *arguments: str) -> int:
    """Runs a script in a process that compiles for `level`, and returns its exit code."""
    command = [sys.executable, str(script), *arguments]
    return subprocess.run(command, env={**os.environ, **level.environment}, check=False).returncode


def main() -> int:
    levels = {level.name: level for level in target.LEVELS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", nargs="*", choices=levels, default=levels, help="besides this machine's")
    parser.add_argument("--strict", action="store_true", help="fail if the workload misses a kernel")
    parser.add_argument("--used", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.used:
        unused = compile_level(arguments.used)
        if unused and arguments.used.name == os.environ[target.PRECOMPILE_VARIABLE]:
            print(f"Not shipped, because docker/workload.py never runs them: {', '.join(unused)}")
        return int(bool(unused) and arguments.strict)

    if not os.environ.get(FOLDER_VARIABLE):
        parser.error(f"set ${FOLDER_VARIABLE} to the folder for the compiled kernels")
    if target.LEVEL is None:
        print("This processor has none of the x86-64 levels, so kernels will be compiled on first use.")
        return 0
    script = Path(__file__)
    if failure := run_for(target.LEVEL, script.with_name("workload.py")):
        return failure
    root = Path(os.environ[FOLDER_VARIABLE])
    flags = ["--used", str(root / target.LEVEL.name)]
    flags += ["--strict"] if arguments.strict else []
    chosen = {target.LEVEL, *(levels[name] for name in arguments.levels)}
    with ThreadPoolExecutor(usable_cores()) as pool:
        exit_codes = list(pool.map(lambda level: run_for(level, script, *flags), chosen))
    for level in chosen:
        if lacking := sorted(compiled_in(root / target.LEVEL.name) - compiled_in(root / level.name)):
            print(
                f"Not shipped for {level.name}, because no module defines them by name: {', '.join(lacking)}"
            )
            exit_codes.append(arguments.strict)
    return int(any(exit_codes))


if __name__ == "__main__":
    sys.exit(main())
