"""Handles Ctrl-C while libraries are imported, when KeyboardInterrupt can crash them or get lost."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

EXIT_CODE = 128 + signal.SIGINT
_SCRIPTS = ("ctrforge", "ctrforge-entrypoint")
_MODULES = ("ctrforge", "trainer.task", "inference.evaluate")


def _exit_at_once(number: int, frame: FrameType | None) -> None:
    os.write(2, b"interrupted\n")
    os._exit(EXIT_CODE)


def _is_our_command() -> bool:
    """Whether this process runs one of ctrforge's commands, and not a program that imports ctrforge."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still importing the module's parent packages
        module, *_ = sys.orig_argv[-len(sys.argv) :]
        return module.removeprefix("-m") in _MODULES
    return os.path.basename(program) in _SCRIPTS


def begin_startup() -> None:
    """In a command's own process, makes Ctrl-C exit at once until `end_startup`."""
    if _is_our_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_at_once)


def end_startup() -> None:
    """Makes Ctrl-C raise KeyboardInterrupt again, so that a command can remove its half-written output."""
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def deferring_interrupt() -> Iterator[None]:
    """Holds back the KeyboardInterrupt of a Ctrl-C until the block ends."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    arrived = threading.Event()
    signal.signal(signal.SIGINT, lambda number, frame: arrived.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if arrived.is_set():
        raise KeyboardInterrupt
