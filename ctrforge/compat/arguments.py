"""Argument records for HugeCTR's constructors, whose signatures Python itself can't spell.

A required argument may follow an optional one, and one is called `lambda`.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any, ClassVar

from ctrforge.errors import suggestion

NEEDED: Any = object()


class Arguments:
    """Has an attribute for each argument of the first of `signatures` that the call fits."""

    signatures: ClassVar[tuple[Mapping[str, Any], ...]]
    # Keywords of other releases, which only tune HugeCTR's speed.
    tolerated: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *positional: Any, **named: Any) -> None:
        named = {name: value for name, value in named.items() if name not in self.tolerated}
        problems = [self._misfit(signature, positional, named) for signature in self.signatures]
        if all(problems):
            raise TypeError(f"{type(self).__name__}: {problems[0]}")
        signature = self.signatures[problems.index(None)]
        vars(self).update({**signature, **dict(zip(signature, positional, strict=False)), **named})

    def _misfit(
        self, signature: Mapping[str, Any], positional: tuple[Any, ...], named: dict[str, Any]
    ) -> str | None:
        names = list(signature)
        if len(positional) > len(names):
            return f"it takes at most {len(names)} arguments."
        for name in named:
            if name not in names[len(positional) :]:
                return f"{name!r} is unknown or given twice.{suggestion(name, set(names) - {name})}"
        given = {**dict(zip(names, positional, strict=False)), **named}
        for name, default in signature.items():
            if default is NEEDED and name not in given:
                return f"{name!r} must be given."
            # Overloads take one `thing` or several `things` in the same position.
            if isinstance(given.get(name), list) and any(
                f"{name}s" in other and name not in other for other in self.signatures
            ):
                return f"{name!r} takes one value."
            if isinstance(default, Enum) and not isinstance(given.get(name, default), type(default)):
                return f"{name!r} must be a member of {type(default).__name__}, not {given[name]!r}."
        return None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def plain(self) -> dict[str, Any]:
        """The arguments, with enum members as their names."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.name if isinstance(value, Enum) else value
