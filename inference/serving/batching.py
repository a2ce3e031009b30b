"""Queues a worker's requests, and scores the small ones that wait together as one batch."""

import asyncio
import collections
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from inference.scoring.subgraph import SCORE
from inference.serving.metrics import Counters, ModelCounters
from inference.serving.requests import RefusedError, Request
from inference.serving.versions import ServedModel
from preprocess.compiled.deferred import Problem
from preprocess.compiled.rows import Rows

# A batch up to this size is scored on the event loop, in a few milliseconds. A thread would only add delay.
_MAX_ROWS_ON_LOOP = 256
_BYTES_PER_PLACE = 256_000
# Beyond this many rows, a batch is no faster for each row, and its first request waits longer.
_MAX_MERGED_ROWS = 128

Result = tuple[np.ndarray, dict[int, Problem]]


@dataclass(frozen=True)
class InService:
    """A model with its counters. A request keeps the one that it began with."""

    served: ServedModel
    counters: ModelCounters


@dataclass(slots=True)
class _Waiting:
    model: InService
    request: Request
    result: "asyncio.Future[Result]"

    def can_merge_with(self, other: "_Waiting") -> bool:
        is_alike = self.model is other.model and self.request.outputs == other.request.outputs
        both = self.request.rows, other.request.rows
        return is_alike and all(
            rows.columns is None and len(rows.varying) == len(rows.shared) for rows in both
        )


class Places:
    """The places in a worker's queue. A request holds some from its first byte until its reply."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._held: dict[object, int] = {}
        self._taken = 0

    def take(self, holder: object, size: int) -> None:
        """Gives a request the places for a body of `size` bytes, or refuses it if others have too many."""
        others = self._taken - self._held.get(holder, 0)
        needed = 1 + size // _BYTES_PER_PLACE
        if others and others + needed > self._count:
            raise RefusedError(429, "the queue is full. Try again soon, or raise --workers or --max_queue.")
        self._held[holder] = needed
        self._taken = others + needed

    def release(self, holder: object) -> None:
        self._taken -= self._held.pop(holder, 0)


class Batcher:
    """Scores requests in order of arrival. No request waits for others to arrive."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._thread = ThreadPoolExecutor(1, "ctrforge-large")

    async def score(self, model: InService, request: Request, size: int) -> Result:
        """The scores of a request whose body has `size` bytes, and the problems of its bad rows."""
        loop = asyncio.get_running_loop()
        if len(request.rows) > _MAX_ROWS_ON_LOOP or size > _BYTES_PER_PLACE:
            return self._counted(
                model, request, *await loop.run_in_executor(self._thread, _score, model, [request])
            )
        waiting = _Waiting(model, request, loop.create_future())
        self._queue.append(waiting)
        if len(self._queue) == 1:
            loop.call_soon(self._score_next_batch)
        return await waiting.result

    def _score_next_batch(self) -> None:
        queue = self._queue
        batch = [first := queue.popleft()]
        rows = len(first.request.rows)
        while queue and first.can_merge_with(queue[0]):
            if (rows := rows + len(queue[0].request.rows)) > _MAX_MERGED_ROWS:
                break
            batch.append(queue.popleft())
        self._finish(batch)
        if queue:  # after these replies, and after any health check
            asyncio.get_running_loop().call_soon(self._score_next_batch)

    def _finish(self, batch: list[_Waiting]) -> None:
        model = batch[0].model
        try:
            requests = [waiting.request for waiting in batch]
            scores, problems = self._counted(model, requests[0], *_score(model, requests))
        except Exception as error:
            for waiting in batch:  # only the request that is at fault may fail
                if batch[1:]:
                    self._finish([waiting])
                elif not waiting.result.done():
                    waiting.result.set_exception(error)
            return
        start = 0
        for waiting in batch:
            end = start + len(waiting.request.rows)
            own = {row - start: problem for row, problem in problems.items() if start <= row < end}
            if not waiting.result.done():
                waiting.result.set_result((scores[start:end], own))
            start = end

    def _counted(
        self, model: InService, request: Request, result: Result, value_counts: np.ndarray
    ) -> Result:
        self._counters.add("batches")
        scores = result[0]
        if request.outputs != (SCORE,):  # the score comes first, and only it has a histogram
            scores = scores[:, : len(model.served.online.labels) * (SCORE in request.outputs)].copy()
        model.counters.add(scores, value_counts)
        return result


def _score(model: InService, requests: Sequence[Request]) -> tuple[Result, np.ndarray]:
    """Scores one request, or several that can merge. Also returns the counts of present and unseen values."""
    online = model.served.online
    first = requests[0]
    rows = first.rows
    if requests[1:]:
        rows = Rows(rows.shared, rows.varying, [row for request in requests for row in request.rows.cells])
    stops_early = len(requests) == 1 and not first.allows_bad_rows
    scores, features = online.score(rows, stops_early, first.outputs)
    return (scores, features.problems), online.workflow.count_ids(features)
