"""The base of every command's settings.

A setting is declared once, as a dataclass field. It is converted and checked in the same way whether it comes
from a flag, a config file or a keyword argument.
"""

import dataclasses
import inspect
import json
import math
import numbers
import os
import re
import types
import typing
from collections import abc
from decimal import Decimal, InvalidOperation
from enum import Enum
from inspect import Parameter, Signature
from typing import Any, Literal, TypeVar

import numpy as np

from ctrforge.errors import SettingsError, listing, setting_suggestion

_S = TypeVar("_S", bound="Settings")
_F = TypeVar("_F", bound=abc.Callable[..., Any])
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
REQUIRED: Any = dataclasses.MISSING


class Untyped:
    """The type hint for a value that has none. Its text is read as JSON where possible, else kept as text."""


@dataclasses.dataclass(frozen=True)
class Option:
    """One named, typed value: a field of a settings class, or an argument of a model."""

    name: str
    hint: Any
    default: Any = None
    help: str = ""
    # The letter of a short flag, such as "t" for -t.
    short: str | None = None
    minimum: float | None = None
    # True for a keyword argument that has no flag.
    python_only: bool = False
    # The heading under which --help lists the flag.
    group: str = ""
    # What --help calls the flag's value, such as DIR. Without it, the name follows from the type.
    metavar: str | None = None
    # Whether a repeated flag replaces the earlier one's list of paths or names, and doesn't add to it.
    last_flag_wins: bool = False

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def value_type(self) -> Any:
        """The type that text is read as: the hint without `| None`, or a union's first member."""
        return union_members(self.hint)[0]

    def convert(self, value: Any) -> Any:
        """Converts a given value to this option's type, and checks it against the option's minimum."""
        result = converted(value, self.hint, self.flag)
        if self.minimum is not None and result is not None:
            items = result if isinstance(result, tuple) else [result]
            if any(item < self.minimum for item in items):
                raise SettingsError(f"{self.flag} must be at least {self.minimum:g}, not {value!r}.")
        return result


def converted(value: Any, hint: Any, name: str) -> Any:
    """Converts a value to the type `hint`, or raises a SettingsError that calls the value `name`."""
    try:
        return _convert(value, hint)
    except ValueError as error:
        remedy = " In YAML, put yes, no, on and off in quotes." if isinstance(value, bool) else ""
        raise SettingsError(f"{name} must be {error}, not {value!r}.{remedy}") from None


def setting(default: Any = REQUIRED, *, help: str, **details: Any) -> Any:
    """Declares a dataclass field that is also a flag. `details` are further fields of `Option`."""
    return dataclasses.field(default=default, metadata={"help": help, **details})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of each command's settings. Values are converted and checked on construction."""

    def __post_init__(self) -> None:
        for option in self.options():
            object.__setattr__(self, option.name, option.convert(getattr(self, option.name)))

    @classmethod
    def options(cls) -> list[Option]:
        """An `Option` for each field. A class's own fields come before those that it inherits."""
        hints = typing.get_type_hints(cls)
        fields = {field.name: field for field in dataclasses.fields(cls)}
        names = dict.fromkeys(name for base in cls.__mro__ for name in inspect.get_annotations(base))
        return [
            Option(name, hints[name], fields[name].default, **fields[name].metadata)
            for name in names
            if name in fields
        ]

    @classmethod
    def from_values(cls: type[_S], values: abc.Mapping[str, Any]) -> _S:
        """Builds the settings from keyword arguments, refusing unknown and missing ones.

        A value of None selects the setting's default.
        """
        options = {option.name: option for option in cls.options()}
        for name in values:
            if name not in options:
                raise SettingsError(f"there is no setting {name!r}.{setting_suggestion(name, options)}")
        missing = [o.flag for o in options.values() if o.default is REQUIRED and values.get(o.name) is None]
        if missing:
            raise SettingsError(f"{' and '.join(missing)} must be given. See --help.")
        return cls(**{name: value for name, value in values.items() if value is not None})


def takes(settings: type[Settings], further: str | None = None) -> abc.Callable[[_F], _F]:
    """A decorator that spells out a function's `**settings` for `help()` and notebooks.

    The function gets a typed keyword parameter for each setting, and an "Arguments" section in its docstring.
    `further` names a `**` parameter for any other keywords. Type checkers read the packages' stubs instead.
    """

    def decorate(function: _F) -> _F:
        options = settings.options()
        parameters = [_parameter(option) for option in options]
        if further:
            parameters.append(Parameter(further, Parameter.VAR_KEYWORD, annotation=Any))
        returned = function.__annotations__.get("return", Signature.empty)
        vars(function).update(
            __signature__=Signature(parameters, return_annotation=returned), settings_class=settings
        )
        arguments = "".join(f"\n    {option.name}: {option.help}" for option in options)
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nArguments:{arguments}"
        return function

    return decorate


def _parameter(option: Option) -> Parameter:
    default = Parameter.empty if option.default is REQUIRED else option.default
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=option.hint)


def is_sequence(hint: Any) -> bool:
    """Whether a type hint is a tuple, list or Sequence."""
    return (typing.get_origin(hint) or hint) in (tuple, list, abc.Sequence)


def union_members(hint: Any) -> tuple[Any, ...]:
    """The member types of a union. Any other type hint is its own only member."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _convert(value: Any, hint: Any) -> Any:
    """Converts a value to the type `hint`, or raises ValueError with a phrase for what was expected."""
    members = union_members(hint)
    if len(members) > 1:
        return _convert_union(value, members)
    is_enum = isinstance(hint, type) and not typing.get_origin(hint) and issubclass(hint, Enum)
    if typing.get_origin(hint) is Literal or is_enum:
        choices = {str(choice).lower(): choice for choice in typing.get_args(hint)}
        if is_enum:
            choices = {name.lower(): choice for name, choice in hint.__members__.items()}
            value = value.name if isinstance(value, hint) else value
        if str(value).lower() not in choices:
            raise ValueError(f"one of {listing(choices if is_enum else typing.get_args(hint))}")
        return choices[str(value).lower()]
    if is_sequence(hint):
        return _convert_sequence(value, hint)
    convert = _SCALARS.get(typing.get_origin(hint) or hint)
    return convert(value) if convert else value


def _convert_union(value: Any, members: tuple[Any, ...]) -> Any:
    """Converts a value to the first member type that accepts it."""
    spells_none = isinstance(value, str) and value.lower() in ("none", "null") and str not in members
    if (value is None or spells_none) and type(None) in members:
        return None
    expected = []
    for member in members:
        try:
            if member is not type(None):
                return _convert(value, member)
        except ValueError as error:
            expected.append(str(error))
    raise ValueError(" or ".join(expected))


def _convert_sequence(value: Any, hint: Any) -> abc.Sequence[Any]:
    """Converts an iterable, a single item, or text such as `1,2,3` or `[1, 2, 3]` to a tuple or list."""
    hints = typing.get_args(hint) or (Untyped,)
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("["):
            value = _parse_json(text, "a list with matching brackets")
        else:
            value = [item for item in re.split(r"[,\s]+", text) if item]
    elif not isinstance(value, abc.Iterable):
        value = [value]
    value = list(value)
    if len(hints) == 1 or hints[1] is ...:
        hints = hints[:1] * len(value)
    elif len(hints) != len(value):
        raise ValueError(f"a list of {len(hints)} items")
    try:
        items = list(map(_convert, value, hints))
    except ValueError as error:
        raise ValueError(f"a list in which each item is {error}") from None
    return items if (typing.get_origin(hint) or hint) is list else tuple(items)


def _parse_json(text: str, expected: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise ValueError(expected) from None


def _to_int(value: Any) -> int:
    # Tuning services send every number as a float, so 2048.0 is a whole number.
    try:
        number = Decimal(str(value))
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    except (InvalidOperation, OverflowError):
        pass
    raise ValueError("a whole number")


def _to_float(value: Any) -> float:
    try:
        number = float(str(value))
        if math.isfinite(number):
            return number
    except ValueError:
        pass
    raise ValueError("a finite number")


def _to_bool(value: Any) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[str(value).lower()]


def _to_str(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | numbers.Real) or isinstance(value, bool | np.bool_):
        raise ValueError("text")
    return str(value)


def _to_dict(value: Any) -> dict[str, Any]:
    expected = 'a JSON object such as {"dim": 16}'
    mapping = _parse_json(value, expected) if isinstance(value, str) else value
    if not isinstance(mapping, abc.Mapping):
        raise ValueError(expected)
    return dict(mapping)


def _to_untyped(value: Any) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value
    return int(value) if isinstance(value, float) and value.is_integer() else value


_SCALARS: dict[Any, abc.Callable[[Any], Any]] = {
    int: _to_int,
    float: _to_float,
    bool: _to_bool,
    str: _to_str,
    dict: _to_dict,
    Untyped: _to_untyped,
}
