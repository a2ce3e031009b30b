"""Keeps a slow or silent service from holding training up."""

import queue
import threading

from trainer.trackers.events import Event, Sink

CLOSING_SECONDS = 60


class InBackground(Sink):
    """A fault comes to light at the next call. After a failed start, nothing more is sent."""

    def __init__(self, sink: Sink) -> None:
        self.name, self._sink = sink.name, sink
        # Events, and at the end whether the run succeeded.
        self._queue: queue.SimpleQueue[Event | bool] = queue.SimpleQueue()
        self._fault: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="ctrforge-tracker", daemon=True)
        self._thread.start()

    def take(self, event: Event) -> None:
        self._queue.put(event)
        if self._fault:
            raise self._fault

    def close(self, succeeded: bool) -> None:
        self._queue.put(succeeded)
        # A run that was told to stop has little time left.
        self._thread.join(CLOSING_SECONDS if succeeded else CLOSING_SECONDS / 12)
        if self._fault or self._thread.is_alive():
            raise self._fault or TimeoutError("it does not answer. Check its address.")

    def _work(self) -> None:
        has_started = False
        item = self._queue.get()
        while isinstance(item, dict):
            events, following = [item], None
            # The start goes alone, because its failure ends the reporting.
            while has_started and following is None and not self._queue.empty():
                if isinstance(queued := self._queue.get(), dict):
                    events.append(queued)
                else:
                    following = queued
            has_started = True
            try:
                self._sink.take_all(events)
            except Exception as error:
                self._fault = self._fault or error
                if item["event"] == "start":
                    return
            item = self._queue.get() if following is None else following
        try:
            if has_started:
                self._sink.close(item)
        except Exception as error:
            self._fault = self._fault or error
