"""Waits for the threads that a script starts, and turns a failure in one into the run's failure."""

import contextlib
import threading
from collections.abc import Iterator

from ctrforge.compat.errors import ScriptError
from ctrforge.compat.limits import LimitReached
from ctrforge.errors import CtrforgeError
from ctrforge.log import log


@contextlib.contextmanager
def waiting_for_threads() -> Iterator[None]:
    """A context that ends only after the threads started in it, and raises ScriptError if one failed.

    Python would print a thread's exception and exit with 0. As in Python, daemon threads are not awaited.
    """
    earlier = set(threading.enumerate())
    previous_hook = threading.excepthook
    failures: list[ScriptError] = []

    def record(event: threading.ExceptHookArgs) -> None:
        error = event.exc_value
        if isinstance(error, LimitReached) or (isinstance(error, SystemExit) and not error.code):
            return
        # The cause is shown at once, because the script may wait for this thread's work for ever.
        if isinstance(error, CtrforgeError):
            log.error(str(error))
        else:
            previous_hook(event)
        if event.thread not in earlier:
            name = event.thread.name if event.thread else "?"
            is_shown = isinstance(error, CtrforgeError)
            ending = "the error above" if is_shown else f"{event.exc_type.__name__}: {error}"
            failure = ScriptError(f"the script's thread {name!r} ended with {ending}.")
            failure.exit_code = error.exit_code if isinstance(error, CtrforgeError) else 1
            failure.__cause__ = error
            failures.append(failure)

    threading.excepthook = record
    try:
        try:
            yield
        except SystemExit as ending:
            if ending.code:
                raise
        while running := [thread for thread in set(threading.enumerate()) - earlier if _is_awaited(thread)]:
            for thread in running:
                thread.join()
    finally:
        threading.excepthook = previous_hook
    if failures:
        raise failures[0]


def _is_awaited(thread: threading.Thread) -> bool:
    """Whether a thread is to be joined. An executor's idle workers end only when the interpreter does."""
    origin = getattr(thread, "_target", None) or type(thread)
    is_worker = str(getattr(origin, "__module__", "")).startswith("concurrent.futures")
    return thread.is_alive() and not thread.daemon and not is_worker
