"""torch.compile for the reference path's training pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ctrforge.engines.embedded.forward import Context
from ctrforge.errors import SettingsError


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.exc import TorchDynamoException

    torch.compiler.reset()  # or an earlier model's versions would count against this one's limit
    faster = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        try:
            return faster(*arguments)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise SettingsError(
                f"torch.compile failed: {cause}. Install a C++ compiler, or leave --compile out."
            ) from error

    return call


def with_tensor_streams(contexts: Mapping[str, Context]) -> dict[str, Context]:
    """A Python number that changes would be compiled in afresh at every step."""

    def changed(context: Context) -> Context:
        stream: Any = torch.tensor(context.mask.stream)
        return replace(context, mask=replace(context.mask, stream=stream))

    return {
        name: changed(context) if context.mask.threshold else context for name, context in contexts.items()
    }
