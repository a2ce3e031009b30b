"""Runs a tracker in a thread, so that a slow or silent service doesn't hold training up."""

import queue
import threading

from trainer.trackers.events import Event, Sink

CLOSING_SECONDS = 60


class InBackground(Sink):
    """Wraps a sink, and passes events to it from a background thread.

    The sink's exception is raised at the next call. If the `start` event fails, nothing more is sent.
    """

    def __init__(self, sink: Sink) -> None:
        self.name = sink.name
        self._sink = sink
        # Events, and at the end whether the run succeeded.
        self._queue: queue.SimpleQueue[Event | bool] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="ctrforge-tracker", daemon=True)
        self._thread.start()

    def handle(self, event: Event) -> None:
        self._queue.put(event)
        if self._error:
            raise self._error

    def close(self, succeeded: bool) -> None:
        self._queue.put(succeeded)
        # A run that was told to stop has little time left.
        self._thread.join(CLOSING_SECONDS if succeeded else CLOSING_SECONDS / 12)
        if self._error or self._thread.is_alive():
            raise self._error or TimeoutError("it does not answer. Check its address.")

    def _work(self) -> None:
        """Sends the queued events in batches until the run ends, and then closes the sink."""
        has_started = False
        item = self._queue.get()
        while isinstance(item, dict):
            events = [item]
            following = None
            # The start event is sent alone, because its failure ends the reporting.
            while has_started and following is None and not self._queue.empty():
                if isinstance(queued := self._queue.get(), dict):
                    events.append(queued)
                else:
                    following = queued
            has_started = True
            try:
                self._sink.handle_all(events)
            except Exception as error:
                self._error = self._error or error
                if item["event"] == "start":
                    return
            item = self._queue.get() if following is None else following
        try:
            if has_started:
                self._sink.close(item)
        except Exception as error:
            self._error = self._error or error
