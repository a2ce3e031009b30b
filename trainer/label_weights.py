"""Reads the value of --loss_weights."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.errors import SettingsError
from ctrforge.settings import converted


def loss_weight_items(given: Any) -> list[str]:
    """The items `LABEL=X` in a dict, a list or a text. A comma after a weight also ends an item."""
    if isinstance(given, Mapping):
        return [f"{label}={weight}" for label, weight in given.items()]
    words = given if isinstance(given, list | tuple) else [given]
    return [item for word in words for item in re.split(r"(?<=[\d.])\s*,\s*(?=[^=]*[^\d=][^=]*=)", str(word))]


def parse_loss_weights(items: Sequence[str]) -> dict[str, float]:
    """The weight of each label that the items name. Raises SettingsError for a malformed item."""
    weights: dict[str, float] = {}
    for item in items:
        label, _, text = item.rpartition("=")
        if not label or label in weights:
            problem = f"names {label!r} twice" if label else f"has {item!r}, which names no label"
            raise SettingsError(f"--loss_weights {problem}.", "Write it like click=1 conversion=0.3.")
        weights[label] = converted(text, float, f"the weight of {label!r} in --loss_weights")
        if weights[label] < 0:
            raise SettingsError(f"the weight of {label!r} in --loss_weights must be at least 0, not {text}.")
    return weights
