"""Runs a function on each partition, on threads or on a Dask cluster. Results come in order."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ctrforge import __version__
from ctrforge.errors import EngineError, SettingsError, missing_extra

_R = TypeVar("_R")
_CONNECT_TIMEOUT_SECONDS = 30


class Workers:
    """A pool of `count` threads that runs a function on many items, and yields the results in order."""

    # Whether the workers run in this process, and so can use its scratch folder.
    are_local = True

    def __init__(self, count: int) -> None:
        self._count = count

    def map(self, function: Callable[[Any, Any], _R], context: Any, items: Iterable[Any]) -> Iterator[_R]:
        """Yields `function(context, item)` for each item, in order."""
        with ThreadPoolExecutor(self._count, thread_name_prefix="ctrforge-worker") as pool:
            yield from self._in_order(pool.submit(function, context, item) for item in items)

    def _in_order(self, futures: Iterator[Any]) -> Iterator[Any]:
        """Yields the futures' results in order, submitting only a few ahead so that memory stays bounded."""
        pending: collections.deque[Any] = collections.deque()
        for future in futures:
            pending.append(future)
            if len(pending) > self._count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _DaskWorkers(Workers):
    """Runs the function on a Dask cluster, whose workers are sent the data and need no access to files."""

    are_local = False

    def __init__(self, client: Any, count: int) -> None:
        super().__init__(count)
        self._client = client

    def map(self, function: Callable[[Any, Any], _R], context: Any, items: Iterable[Any]) -> Iterator[_R]:
        client = self._client
        # Send the context as a task, which Dask runs again if a worker is lost. Scattered data would be gone.
        shared = client.submit(_unwrap, _Opaque(context), pure=False)
        yield from self._in_order(
            client.submit(_call, function, shared, _Opaque(item), pure=False) for item in items
        )


class _Opaque:
    """Hides an argument from Dask, which would take dataclasses and containers apart to look for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _unwrap(wrapped: _Opaque) -> Any:
    return wrapped.content


def _call(function: Callable[[Any, Any], _R], context: Any, item: _Opaque) -> _R:
    return function(context, item.content)


@contextlib.contextmanager
def start_workers(count: int, scheduler: str | None = None) -> Iterator[Workers]:
    """Yields workers that process `count` partitions at a time.

    They are local threads, or the workers of the Dask cluster whose `scheduler` address is given.
    """
    if scheduler is None:
        yield Workers(count)
        return
    try:
        import dask
        import distributed
    except ImportError:
        raise missing_extra("--scheduler", "dask") from None
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"--scheduler: no Dask scheduler answers at {scheduler} ({error}). Check the address."
        ) from None
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_SECONDS)
            versions = client.run(lambda: getattr(__import__("ctrforge"), "__version__", None))
        except (TimeoutError, ImportError) as error:
            raise SettingsError(
                f"the cluster needs workers that have ctrforge ({error}). Start such workers."
            ) from None
        if set(versions.values()) != {__version__}:
            raise SettingsError(
                f"the cluster's workers don't all have ctrforge {__version__}. Install that version."
            )
        try:
            yield _DaskWorkers(client, min(count, 2 * sum(client.nthreads().values())))
        except (
            distributed.KilledWorker,
            distributed.comm.CommClosedError,
            distributed.CancelledError,
        ) as error:
            raise EngineError(
                f"the Dask cluster failed ({error!r:.200}). See its logs, and run again."
            ) from None
