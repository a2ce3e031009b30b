"""Imports NVIDIA's `hugectr` module, tells what it can do, and wraps calls into it."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from ctrforge.errors import EngineError, NoGpuError, SettingsError
from ctrforge.runtime import cuda_driver, forking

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
    """Imports `hugectr`, or raises an error that says why it is not available."""
    try:
        hugectr = importlib.import_module("hugectr")
    except (ImportError, OSError) as error:
        if is_installed() and not visible_gpus():
            raise NoGpuError(
                f"HugeCTR needs a GPU, and without one it can't be imported ({error}).",
                "In Docker, pass `--gpus all` before the image.",
            ) from None
        raise SettingsError(
            f"the HugeCTR engine needs NVIDIA's hugectr module, which can't be imported ({error}).",
            f"It is not on PyPI: run in the image {IMAGE}, or use --engine embedded.",
        ) from None
    if not hasattr(hugectr, "CreateSolver"):
        raise SettingsError(f"{hugectr!r} is not NVIDIA's HugeCTR.", "Rename it, or use --engine embedded.")
    return hugectr


def start_mpi() -> None:
    """Initialises MPI by importing mpi4py, because NVIDIA's builds need MPI even in a single process."""
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise SettingsError(
            f"HugeCTR needs MPI through mpi4py ({error}).", f"Install mpi4py, or run in {IMAGE}."
        ) from None


def has_inference(hugectr: ModuleType) -> bool:
    """Whether this HugeCTR has InferenceSession, which releases after 23.08 lack."""
    return hasattr(getattr(hugectr, "inference", None), "CreateInferenceSession")


def is_ready(for_scoring: bool) -> bool:
    """Whether HugeCTR can be used here: it imports, sees a GPU and, if needed, can score."""
    try:
        return visible_gpus() > 0 and (has_inference(load()) or not for_scoring)
    except SettingsError:
        return False


@contextlib.contextmanager
def calling(action: str) -> Iterator[None]:
    """Wraps calls into HugeCTR, and turns their failure to do `action` into an EngineError.

    HugeCTR's log goes to standard error meanwhile, because standard output is for our results.
    """
    forking.claim_gpu()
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
