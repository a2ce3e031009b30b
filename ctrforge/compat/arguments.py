"""The base class of HugeCTR's parameter objects, whose signatures can't be written in Python.

In those signatures a required argument may follow an optional one, and one is called `lambda`.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any, ClassVar

from ctrforge.errors import suggestion

# Stands in a signature for the default of an argument that must be given.
REQUIRED: Any = object()


class Arguments:
    """An object that stores its constructor's arguments as attributes.

    The call is matched against each of `signatures` in turn, and the first that fits is used.
    """

    # Each overload maps the names of its arguments, in order, to their defaults.
    signatures: ClassVar[tuple[Mapping[str, Any], ...]]
    # Keywords of other HugeCTR releases, which are accepted and ignored.
    tolerated: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *positional: Any, **named: Any) -> None:
        named = {name: value for name, value in named.items() if name not in self.tolerated}
        problems = [self._mismatch(signature, positional, named) for signature in self.signatures]
        if all(problems):
            raise TypeError(f"{type(self).__name__}: {problems[0]}")
        signature = self.signatures[problems.index(None)]
        vars(self).update({**signature, **dict(zip(signature, positional, strict=False)), **named})

    def _mismatch(
        self, signature: Mapping[str, Any], positional: tuple[Any, ...], named: dict[str, Any]
    ) -> str | None:
        """Says why a call does not fit `signature`, or returns None if it fits."""
        names = list(signature)
        if len(positional) > len(names):
            return f"it takes at most {len(names)} arguments."
        for name in named:
            if name not in names[len(positional) :]:
                return f"{name!r} is unknown or given twice.{suggestion(name, set(names) - {name})}"
        given = {**dict(zip(names, positional, strict=False)), **named}
        for name, default in signature.items():
            if default is REQUIRED and name not in given:
                return f"{name!r} must be given."
            # Overloads take one `thing` or several `things` in the same position.
            has_plural = any(f"{name}s" in other and name not in other for other in self.signatures)
            if has_plural and isinstance(given.get(name), list):
                return f"{name!r} takes one value."
            if isinstance(default, Enum) and not isinstance(given.get(name, default), type(default)):
                return f"{name!r} must be a member of {type(default).__name__}, not {given[name]!r}."
        return None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def to_dict(self) -> dict[str, Any]:
        """The arguments by name, with enum members replaced by their names."""
        return {name: _without_enums(value) for name, value in vars(self).items()}


def _without_enums(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_enums(item) for item in value]
    return value.name if isinstance(value, Enum) else value
