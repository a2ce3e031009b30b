"""The stream of events that feeds the event log, the terminal and every tracker."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ctrforge.log import log

Event = dict[str, Any]

# The fields that every event has.
_COMMON_FIELDS = ("event", "time", "seconds", "step", "epoch")
_NOT_PLOTTED = ("rows", "groups")


class Sink:
    """A destination for a run's events, such as a log file or an experiment tracker."""

    # How warnings name the sink.
    name = "a tracker"

    def handle(self, event: Event) -> None:
        """Records one event."""
        raise NotImplementedError

    def handle_all(self, events: Sequence[Event]) -> None:
        """Records several queued events. A sink that can send them in one request overrides this."""
        for event in events:
            self.handle(event)

    def close(self, succeeded: bool) -> None:
        """Finishes the sink's record at the end of the run."""
        pass


def curves(event: Event) -> dict[str, float]:
    """The values of an event that trackers plot, under names such as `train/loss` or `validation/auc`."""
    if event["event"] == "profile":
        return {f"gradient_sparsity/{name}": share for name, share in event["gradient_sparsity"].items()}
    if event["event"] not in ("train", "validation"):
        return {}
    return {
        f"{event['event']}/{name}": value
        for name, value in numbers(event).items()
        if name not in _NOT_PLOTTED
    }


def numbers(event: Event) -> dict[str, float]:
    """An event's numeric fields, without the time and step that every event has."""
    return {
        name: value
        for name, value in event.items()
        if name not in _COMMON_FIELDS and isinstance(value, int | float)
    }


class EventStream:
    """Sends each of a run's events to every sink.

    A sink that fails gives one warning, and is still offered the later events.
    """

    def __init__(self, sinks: Sequence[Sink], steps_per_epoch: float, clock: Callable[[], float]) -> None:
        self.sinks = list(sinks)
        self._steps_per_epoch = steps_per_epoch
        self._clock = clock
        self._failed: set[str] = set()

    def emit(self, kind: str, step: int, /, **content: Any) -> Event:
        """Builds an event with the current time and `content`, sends it to the sinks, and returns it."""
        event = {
            "event": kind,
            "time": time.time(),
            "seconds": self._clock(),
            "step": step,
            "epoch": step / self._steps_per_epoch,
            **content,
        }
        for sink in self.sinks:
            self._guarded(sink, sink.handle, event)
        return event

    def close(self, succeeded: bool) -> None:
        for sink in self.sinks:
            self._guarded(sink, sink.close, succeeded)

    def _guarded(self, sink: Sink, call: Callable[[Any], None], argument: Any) -> None:
        """Calls one of a sink's methods, and turns the sink's first exception into a warning."""
        try:
            call(argument)
        except Exception as error:
            if sink.name not in self._failed:
                log.warning(f"{sink.name} missed a report, and training goes on: {error}")
            self._failed.add(sink.name)
