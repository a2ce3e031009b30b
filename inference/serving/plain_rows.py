"""Decodes the usual request's rows straight into tuples, which takes half the time of making dicts."""

import functools
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from preprocess.compiled.rows import Rows

_ESCAPED = re.compile(r'["\\\x00-\x1f]')


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    instances: Any
    parameters: dict[str, Any] = {}


_decode_body = msgspec.json.Decoder(_Body).decode


@functools.lru_cache(64)
def _decoder(names: tuple[str, ...]) -> Callable[[bytes], Any]:
    """The decoder of a body whose rows have only these fields."""
    # msgspec takes no name that JSON must escape. A row with such a field then counts as not plain.
    keys = {f"field{n}": uuid.uuid4().hex if _ESCAPED.search(name) else name for n, name in enumerate(names)}
    row = msgspec.defstruct(
        "Row", [(field, Any, None) for field in keys], rename=keys, forbid_unknown_fields=True, gc=False
    )
    rows: Any = list[row]  # type: ignore[valid-type]
    return msgspec.json.Decoder(msgspec.defstruct("Body", [("instances", rows)], bases=(_Body,))).decode


def decode_plain(body: bytes, columns: Sequence[str]) -> tuple[Rows, dict[str, Any]] | None:
    """The rows and the parameters of a call of the predict route, if that call is plain.

    In a plain call, each row is an object. Each field has the exact name of a column, and is either in the
    context or in rows. Any other call, and so any malformed one, gives None.
    """
    try:
        shared = _likely_context(body)
        if type(shared) is not dict or not shared.keys() <= set(columns):
            return None
        varying = [position for position, name in enumerate(columns) if name not in shared]
        content = _decoder(tuple([columns[position] for position in varying]))(body)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    context = content.parameters.get("context", {})
    if type(context) is not dict or context.keys() != shared.keys():
        return None
    cells = list(map(msgspec.structs.astuple, content.instances))
    return Rows(list(map(context.get, columns)), varying, cells), content.parameters


def _likely_context(body: bytes) -> Any:
    """Decodes the context without passing over the rows. Text that looks like a key can mislead it."""
    parameters, instances = body.rfind(b'"parameters"'), body.find(b'"instances"')
    if parameters < 0:
        return {}
    rest = (
        b'{"instances":0,' + body[parameters:]
        if parameters > instances
        else body[:instances] + b'"instances":0}'
    )
    return _decode_body(rest).parameters.get("context", {})
