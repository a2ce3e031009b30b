"""Decodes the usual request's rows straight into tuples, which takes half the time of making dicts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from preprocess.compiled.rows import Rows


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    instances: msgspec.Raw
    parameters: dict[str, Any] = {}


_decode_body = msgspec.json.Decoder(_Body).decode


@functools.lru_cache(64)
def _decoder(names: tuple[str, ...]) -> Callable[[bytes], Any]:
    """The decoder of a body whose rows have only these fields."""
    keys = {f"field{number}": name for number, name in enumerate(names)}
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
        # The context decides the rows' fields, and may come after them.
        context = _decode_body(body).parameters.get("context", {}) if b'"context"' in body else {}
        if type(context) is not dict or not context.keys() <= set(columns):
            return None
        varying = [position for position, name in enumerate(columns) if name not in context]
        content = _decoder(tuple([columns[position] for position in varying]))(body)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    if "context" in content.parameters and not context:  # its name may be written with escapes
        return None
    cells = list(map(msgspec.structs.astuple, content.instances))
    return Rows(list(map(context.get, columns)), varying, cells), content.parameters
