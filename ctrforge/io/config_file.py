"""Parses the JSON or YAML of a file that a user wrote: a config file, a recipe or a study."""

import json
from collections.abc import Iterable
from typing import Any

from ctrforge.errors import SettingsError


def parse_config(text: str, file: str) -> Any:
    """Parses JSON or YAML, and refuses a mapping that has a key twice. `file` names the text in messages."""
    try:
        # First, because YAML refuses JSON that is indented with tabs.
        return json.loads(text, object_pairs_hook=lambda pairs: unique_keys(pairs, file))
    except json.JSONDecodeError:
        from ctrforge.io.yaml_loader import parse_yaml  # here, so that the engine runs without PyYAML

        return parse_yaml(text, file)


def unique_keys(pairs: Iterable[tuple[Any, Any]], place: str) -> dict[Any, Any]:
    """Makes a dict of the pairs, and refuses a repeated key. `place` names the mapping in the message."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise SettingsError(f"{place} gives {key!r} twice. Remove one of the two.")
        mapping[key] = value
    return mapping
