"""What both protocols share: a request's JSON, its options, its limits, and the errors that refuse it."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from ctrforge.errors import SettingsError
from ctrforge.jit.decorators import serial
from inference.scoring.subgraph import SCORE, checked_outputs
from inference.serving.settings import ServeSettings
from preprocess.compiled.deferred import Problem
from preprocess.compiled.derived_cells import encode
from preprocess.compiled.rows import Rows

_decode = msgspec.json.Decoder().decode
encode_json = msgspec.json.Encoder().encode
# A cross with the context is made for each row, so the context's size times the rows has a limit too.
_CONTEXT_COPIES = 10
_JSON_NAMES = {dict: "an object", list: "an array", str: "text", bool: "true or false", type(None): "null"}
_QUOTE, _BACKSLASH, _OPENING, _CLOSING = b'"\\{}'
# Setting this bit turns a square bracket into a curly one.
_CURLY = 0x20


class RefusedError(Exception):
    """A request gets an HTTP error. `details` are further entries of the reply, beside the message."""

    def __init__(self, status: int, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": message, **details}


@dataclass(slots=True)
class Request:
    rows: Rows
    # Whether a bad row gets a null score, and doesn't refuse the request.
    allows_bad_rows: bool
    # The outputs to compute, in the model's order.
    outputs: tuple[str, ...] = (SCORE,)


@dataclass(slots=True)
class Reply:
    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()


def json_type(value: Any) -> str:
    """What JSON calls a value's type, for a message."""
    return _JSON_NAMES.get(type(value), "a number")


@serial
def count_openings(text: bytes) -> int:
    count = 0
    for byte in np.frombuffer(text, np.uint8):
        count += byte | _CURLY == _OPENING
    return count


@serial
def _depth(text: bytes) -> int:
    """The deepest nesting in valid JSON."""
    deepest = depth = 0
    is_text = is_escaped = False
    for byte in np.frombuffer(text, np.uint8):
        if is_text:
            is_text = is_escaped or byte != _QUOTE
            is_escaped = byte == _BACKSLASH and not is_escaped
        else:
            is_text = byte == _QUOTE
            depth += int(byte | _CURLY == _OPENING) - int(byte | _CURLY == _CLOSING)
            deepest = max(deepest, depth)
    return deepest


def parse_json(text: bytes, settings: ServeSettings) -> dict[str, Any]:
    """Parses a request's JSON, which must be an object that is not nested too deeply."""
    try:
        content = _decode(text.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep(settings) from None
    except (msgspec.MsgspecError, ValueError) as error:
        has_nan = b"NaN" in text or b"Infinity" in text
        remedy = "JSON has no NaN or Infinity; write null." if has_nan else "Send one JSON object in UTF-8."
        raise RefusedError(400, f"the body can't be read: {error}. {remedy}") from None
    if type(content) is not dict:
        raise RefusedError(
            400, f'the body is {json_type(content)}. Send an object, such as {{"instances": [...]}}.'
        )
    rows = content.get("instances")
    are_nested = type(rows) is list and set(map(type, rows)) <= {dict, list}
    check_nesting(text, count_openings(text), len(content["instances"]) if are_nested else 0, settings)
    return content


def check_nesting(text: bytes, openings: int, rows: int, settings: ServeSettings) -> None:
    """Rows that lie side by side add nothing to the depth, so the usual request needs no closer look."""
    if openings - max(rows - 1, 0) > settings.max_nesting and _depth(text) > settings.max_nesting:
        raise _too_deep(settings)


def _too_deep(settings: ServeSettings) -> RefusedError:
    return RefusedError(
        400, f"the JSON is nested more than {settings.max_nesting} deep, which is --max_nesting."
    )


def check_row_count(count: int, settings: ServeSettings) -> None:
    if count > settings.max_rows:
        limit = f"{settings.max_rows:,}, which is --max_rows"
        raise RefusedError(413, f"the request has {count:,} rows, and the most is {limit}. Divide it.")


def parameters_of(content: dict[str, Any]) -> dict[str, Any]:
    parameters = content.get("parameters")
    if parameters is not None and type(parameters) is not dict:
        raise RefusedError(400, f"parameters is {json_type(parameters)}. Make it an object.")
    return parameters or {}


def context_of(parameters: dict[str, Any]) -> dict[str, Any]:
    context = parameters.get("context")
    if context is not None and type(context) is not dict:
        raise RefusedError(400, f"parameters.context is {json_type(context)}. Make it an object of fields.")
    return context or {}


def request_for(rows: Rows, parameters: dict[str, Any], settings: ServeSettings) -> Request:
    """Checks the rule for bad rows, and that copying the context into each row is not too much work."""
    if parameters.get("context") or rows.columns is not None:
        limit = settings.max_request_bytes
        size = len(encode([rows.shared])) * len(rows)
        # A field that one row overrides is copied into all the others.
        copied = size if size <= limit else len(encode([[rows.shared[n] for n in rows.varying]])) * len(rows)
        if size > _CONTEXT_COPIES * limit or copied > limit:
            raise RefusedError(
                413,
                "the context's size times the rows is too large for --max_request_bytes. Send fewer rows.",
            )
    rule = parameters.get("on_bad_rows", "error")
    if rule not in ("error", "null", None):
        raise RefusedError(400, 'parameters.on_bad_rows must be "error" or "null".')
    return Request(rows, rule != "error")


def outputs_in_order(names: Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    """The outputs that a request names, in the order of the model's `known` ones."""
    try:
        checked_outputs(names, list(known))
    except SettingsError as error:
        raise RefusedError(400, str(error)) from None
    return tuple(name for name in known if name in names)


def describe(row: int, problem: Problem, rows_name: str) -> dict[str, Any]:
    """A bad row as an entry of a reply. `rows_name` is what the request calls its rows."""
    return {"error": problem.describe(f"{rows_name}[{row}]"), "row": row, "field": problem.field}


def refusal_for(problems: Mapping[int, Problem], rows_name: str) -> RefusedError:
    """The error that names a request's first bad row."""
    details = describe(min(problems), problems[min(problems)], rows_name)
    return RefusedError(400, details.pop("error"), **details)
