"""The `hugectr` module, and the machine under it."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from ctrforge.errors import EngineError, NoGpuError, SettingsError
from ctrforge.runtime import cuda_driver

IMAGE = "nvcr.io/nvidia/merlin/merlin-hugectr:23.08"


def visible_gpus() -> int:
    return len(cuda_driver.gpus())


def is_installed() -> bool:
    """Whether there is a `hugectr` module. It is not imported, as that fails without NVIDIA's driver."""
    if sys.modules.get("hugectr"):
        return True
    found = importlib.util.find_spec("hugectr")
    return bool(found and found.origin)  # a plain folder of that name has no origin


def load() -> ModuleType:
    try:
        hugectr = importlib.import_module("hugectr")
    except (ImportError, OSError) as error:
        if is_installed() and not visible_gpus():
            raise NoGpuError(
                f"HugeCTR needs a GPU, and without one it can't be imported ({error}). "
                "In Docker, pass `--gpus all` before the image."
            ) from None
        raise SettingsError(
            f"the HugeCTR engine needs NVIDIA's hugectr module, which can't be imported ({error}). It is not "
            f"on PyPI: run in the image {IMAGE}, or use --engine embedded."
        ) from None
    if not hasattr(hugectr, "CreateSolver"):
        raise SettingsError(f"{hugectr!r} is not NVIDIA's HugeCTR. Rename it, or use --engine embedded.")
    return hugectr


def start_mpi() -> None:
    """NVIDIA's builds need MPI to be initialised, which importing mpi4py's module does."""
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise SettingsError(
            f"HugeCTR needs MPI through mpi4py ({error}). Install mpi4py, or run in {IMAGE}."
        ) from None


def has_inference(hugectr: ModuleType) -> bool:
    """Releases after 23.08 don't."""
    return hasattr(getattr(hugectr, "inference", None), "CreateInferenceSession")


def is_ready(for_scoring: bool) -> bool:
    try:
        return visible_gpus() > 0 and (has_inference(load()) or not for_scoring)
    except SettingsError:
        return False


@contextlib.contextmanager
def calling(action: str) -> Iterator[None]:
    """Sends HugeCTR's log to standard error, because standard output belongs to our results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except RuntimeError as error:
        # An error that HugeCTR has caught and thrown again reaches Python without its text.
        cause = "" if str(error) == "std::exception" else f": {str(error).rstrip('.')}"
        raise EngineError(f"HugeCTR failed to {action}{cause}. Its log is above.") from error
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
