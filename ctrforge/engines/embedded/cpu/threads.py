"""Chooses how many threads the kernels use, so that a step doesn't wait for a thread that has no core.

All threads meet several times in a step. If another process holds a core, one thread is often late by a whole
time slice, and fewer threads are faster. The kernels give the same bits on any number of threads, so the
number can follow the load. PyTorch's own number stays as it is, because its results may depend on it.
"""

import contextlib
import contextvars
import itertools
import resource
import time
from collections.abc import Iterator

import numba
import torch

# A count of threads is timed for at least this long, which is several of the scheduler's time slices.
_WINDOW_SECONDS = 0.025
# Fewer threads are tried only if the process's threads lose their core this often.
_PREEMPTIONS_PER_SECOND = 40
# A trial wins if its steps take at most this fraction of the time.
_WINNING_RATIO = 0.95
# After a trial that lost time, the next one waits for this many times that loss, within these bounds.
_PAUSE_PER_LOSS, _MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 40, 0.1, 60.0

_reduced_count: contextvars.ContextVar[int] = contextvars.ContextVar("reduced_count", default=0)


def thread_count() -> int:
    """Returns the number of threads among which the kernels should now share their work."""
    return _reduced_count.get() or torch.get_num_threads()


def _preemptions() -> int:
    """Returns how often the system has taken a core from one of this process's threads."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


class ThreadTuner:
    """Finds the fastest count of threads up to `limit`, by timing the steps under other counts now and then.

    It keeps to `limit` while no thread is preempted. Its clock is the sum of the steps' times.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.count = limit
        # During a trial: the count before it, and the seconds that a step took under that count.
        self._before: tuple[int, float] | None = None
        self._trials = itertools.count()
        # The seconds that must pass before a trial of fewer threads, and before one of more.
        self._pauses = {False: 0.0, True: 0.0}
        self._begin_window(skips_first=True)

    def _begin_window(self, skips_first: bool) -> None:
        self._skips = skips_first
        self._seconds, self._steps = 0.0, 0
        self._preemptions = _preemptions()

    def record(self, seconds: float) -> None:
        """Takes the time of a step on `count` threads, and may change `count`."""
        if self._skips:  # the first step under a count records its program, and wakes its threads
            return self._begin_window(skips_first=False)
        self._seconds += seconds
        self._steps += 1
        if self._seconds < _WINDOW_SECONDS:
            return
        count = self._end_trial(*self._before) if self._before else self._begin_trial()
        self._begin_window(skips_first=count != self.count)
        self.count = count

    def _begin_trial(self) -> int:
        """Returns the count to try next, or the present one if no trial is due."""
        self._pauses = {more: pause - self._seconds for more, pause in self._pauses.items()}
        count, limit = self.count, self.limit
        candidates = set()
        if self._pauses[True] <= 0:
            candidates |= {limit, (count + limit + 1) // 2, count + 1}
        is_contended = _preemptions() - self._preemptions >= _PREEMPTIONS_PER_SECOND * self._seconds
        if self._pauses[False] <= 0 and is_contended:
            candidates |= {count - 1, count * 3 // 4, count // 2, count // 4}
        choices = sorted((n for n in candidates if 0 < n <= limit and n != count), reverse=True)
        if not choices:
            return count
        self._before = count, self._seconds / self._steps
        return choices[next(self._trials) % len(choices)]

    def _end_trial(self, count_before: int, step_before: float) -> int:
        """Returns the faster of the trial's count and the one before it."""
        self._before = None
        step, has_more = self._seconds / self._steps, self.count > count_before
        if step <= _WINNING_RATIO * step_before:
            self._pauses[True] = 0 if has_more else _MIN_PAUSE_SECONDS
            return self.count
        loss = (step - step_before) * (self._steps + 1)
        self._pauses[has_more] = min(max(_PAUSE_PER_LOSS * loss, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        return count_before

    @contextlib.contextmanager
    def timing_step(self) -> Iterator[None]:
        """Runs the block's kernels on `count` threads, and records its time."""
        started = time.perf_counter()
        if self.count == self.limit:
            yield
        else:
            usual = numba.get_num_threads()
            token = _reduced_count.set(self.count)
            numba.set_num_threads(min(self.count, usual))
            try:
                yield
            finally:
                numba.set_num_threads(usual)
                _reduced_count.reset(token)
        self.record(time.perf_counter() - started)
