"""Reads YAML without the surprises of version 1.1, which PyYAML implements.

In YAML 1.1, `010` is 8, `1:30` is 90, `1e-3` is text, `2024-01-01` is a date, and a repeated key silently
replaces the first.
"""

import re
from typing import Any

import yaml

from ctrforge.errors import SettingsError

_TAG = "tag:yaml.org,2002:"


class _Spelled:
    """A number whose `str` is the user's spelling, so that the folder `1.10` doesn't become `1.1`."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _SpelledInt(_Spelled, int):
    pass


class _SpelledFloat(_Spelled, float):
    pass


class _Loader(yaml.SafeLoader):
    """A safe loader for which numbers are decimal, and times and dates are text."""

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        text = node.value
        if ":" in text:
            return text
        is_whole = node.tag == f"{_TAG}int"
        if is_whole and not re.fullmatch(r"[-+]?[\d_]+", text):  # 0x1F or 0b11
            return self.construct_yaml_int(node)
        number = int(text.replace("_", "")) if is_whole else self.construct_yaml_float(node)
        if str(number) == text:
            return number
        spelled = _SpelledInt(number) if is_whole else _SpelledFloat(number)
        spelled.spelling = text
        return spelled

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a repeated key. This comes before `<<` merges in keys, which may be overridden."""
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                line = key.start_mark.line + 1
                if key.value in lines:
                    where = (
                        f"line {line}" if line == lines[key.value] else f"lines {lines[key.value]} and {line}"
                    )
                    raise SettingsError(f"gives {key.value!r} twice, at {where}. Remove one of the two.")
                lines[key.value] = line
                if not re.fullmatch(r"0|-?[1-9][0-9]*", key.value):
                    key.tag = f"{_TAG}str"  # `on`, `no` and `010` are names here
        return node


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?[0-9]+$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?$"), list("-+.0123456789")
)
for _kind in ("int", "float"):
    _Loader.add_constructor(_TAG + _kind, _Loader.construct_number)
for _kind in ("timestamp", "value"):  # a lone `=` has the tag `value`
    _Loader.add_constructor(_TAG + _kind, _Loader.construct_yaml_str)  # type: ignore[type-var]


def parse_yaml(text: str, file: str) -> Any:
    """Parses one YAML document. `file` names the text in messages."""
    try:
        return yaml.load(text, _Loader)
    except SettingsError as error:
        raise SettingsError(f"{file} {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise SettingsError(f"{file} is neither JSON nor YAML: {cause}") from None
