"""What belongs to the whole process: the release, the GPUs, MPI, the log, aborts and the record of calls."""

import os
import resource
import sys
import time

RELEASE = os.environ.get("STANDIN_HUGECTR_RELEASE") or "v23.08.00"
# The pytest fixture sets this, so that an abort fails one test and not the whole session.
raises_on_abort = False


class Aborted(BaseException):
    """HugeCTR would have ended the process here. No `except Exception` can catch that."""


class WrongCall(AssertionError):
    """A call fits none of the signatures in the release's bindings."""


class Calls(list):
    """The calls made so far, each as its name and a dictionary of the arguments that were given."""

    Aborted, WrongCall = Aborted, WrongCall

    def of(self, name):
        return [arguments for called, arguments in self if called == name]


calls = Calls()


def log(message, level="INFO"):
    """Prints a line of HugeCTR's log, which goes to standard output unless it is an error."""
    stream = sys.stderr if level == "ERROR" else sys.stdout
    print(
        f"[HCTR][{time.strftime('%H:%M:%S')}.000][{level}][RK{rank()}][main]: {message}",
        file=stream,
        flush=True,
    )


def abort(message):
    log(message, "ERROR")
    if raises_on_abort:
        raise Aborted(message)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def require(condition, message):
    """Raises as HCTR_OWN_THROW does, unless the condition holds."""
    if not condition:
        raise RuntimeError(f"Runtime error: {message}")


def check_devices(devices):
    present = int(os.environ.get("STANDIN_GPUS") or 4)
    require(devices, "No local gpu")
    require(len(set(devices)) == len(devices), "duplicated device id")
    for device in devices:
        require(device < present, f"Invalid device id: {device}")
    require(float(os.environ.get("STANDIN_CAPABILITY") or 8) >= 6, "Device Compute Compacity is low")


def _world():
    return getattr(sys.modules.get("mpi4py.MPI"), "COMM_WORLD", None)


def rank():
    return _world().rank if _world() else 0


def process_count():
    return _world().size if _world() else 1


def wait_for_all():
    if process_count() > 1:
        _world().Barrier()
