"""torch.compile for the reference backend's training pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ctrforge.engines.embedded.forward import Context
from ctrforge.errors import SettingsError


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function in torch.compile, and reports a failure to compile as a SettingsError."""
    from torch._dynamo.exc import TorchDynamoException

    torch.compiler.reset()  # or an earlier model's versions would count against this one's limit
    optimized = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        try:
            return optimized(*arguments)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise SettingsError(
                f"torch.compile failed: {cause}.", "Install a C++ compiler, or leave --compile out."
            ) from error

    return call


def with_tensor_streams(contexts: Mapping[str, Context]) -> dict[str, Context]:
    """Returns contexts in which each dropout mask's random stream is a tensor.

    torch.compile would compile again at every step for a Python number that changes.
    """

    def with_tensor_stream(context: Context) -> Context:
        stream: Any = torch.tensor(context.mask.stream)
        return replace(context, mask=replace(context.mask, stream=stream))

    return {
        name: with_tensor_stream(context) if context.mask.threshold else context
        for name, context in contexts.items()
    }
