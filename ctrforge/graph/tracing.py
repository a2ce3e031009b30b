"""What is noted while a model function runs, beside the tensors that it returns."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from ctrforge.errors import GraphError

T = TypeVar("T")
_SAME_LAYERS = "A shared function must make the same layers at every call, for inputs of the same width."


@dataclass
class _SharedCall:
    """One call of a shared function, which goes through the weights that its first call made."""

    # For each layer with weights, what it is in words, and the object that stands for its weights.
    weights: list[tuple[str, Any]]
    is_first: bool
    used: int = 0


@dataclass
class Trace:
    """The notes on one run of a model function.

    Some tensors can be connected to the graph only when the function has returned, because a later call may
    add columns to their table or to the dense input. `pending` says what each of them stands for.
    """

    pending: dict[Any, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    _weights_by_function: dict[object, list[tuple[str, Any]]] = field(default_factory=dict)
    _shared_calls: list[_SharedCall] = field(default_factory=list)

    @contextlib.contextmanager
    def sharing(self, function: object) -> Iterator[None]:
        """Within this context, `weights` gives the weights of the function's first call again, in order."""
        is_first = function not in self._weights_by_function
        call = _SharedCall(self._weights_by_function.setdefault(function, []), is_first)
        self._shared_calls.append(call)
        try:
            yield
        finally:
            self._shared_calls.pop()
        if call.used < len(call.weights):
            raise GraphError(f"shared: this call lacks the {call.weights[call.used][0]}.", _SAME_LAYERS)

    def weights(self, description: str, new: T) -> T:
        """Returns what stands for a layer's weights: `new`, unless a shared function has made them before."""
        chosen = new
        for call in reversed(self._shared_calls):
            if call.is_first:
                call.weights.append((description, chosen))
            elif call.used == len(call.weights):
                raise GraphError(f"shared: the first call had no further {description}.", _SAME_LAYERS)
            elif call.weights[call.used][0] != description:
                first = call.weights[call.used][0]
                raise GraphError(f"shared: the {first} is now the {description}.", _SAME_LAYERS)
            chosen = cast(T, call.weights[call.used][1])
            call.used += 1
        return chosen


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    """Returns the trace of the model function that is running. Outside one, notes are not kept."""
    return _current.get() or Trace()


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    """Makes a new trace the current one."""
    trace = Trace()
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)
