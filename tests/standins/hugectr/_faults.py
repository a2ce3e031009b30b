"""Faults that a test plants through STANDIN_HUGECTR_FAULTS. The package's docstring gives the syntax."""

import fnmatch
import os
from collections import Counter

from . import _files
from ._process import abort, log

_counts = Counter()


def _planted_effect(name):
    _counts[name] += 1
    for fault in filter(None, os.environ.get("STANDIN_HUGECTR_FAULTS", "").split(",")):
        call, occurrences, effect = fault.split(":", 2)
        first, _, last = occurrences.partition("-")
        if call == name and int(first) <= _counts[name] <= float(last or "inf"):
            return effect
    return ""


def run(name, action):
    """Returns `action()`, unless a fault is planted in this occurrence of the call."""
    effect, _, pattern = _planted_effect(name).partition("=")
    message = f"a fault was planted in {name}"
    if effect == "raise":
        raise RuntimeError(f"Runtime error: {message}")
    if effect == "abort":
        abort(message)
    if effect == "skip":
        return log(message, "ERROR")
    if effect not in ("", "short"):
        raise ValueError(f"STANDIN_HUGECTR_FAULTS has the unknown effect {effect!r}")
    _files.written.clear()
    result = action()
    if effect == "short":
        for path in fnmatch.filter(_files.written, f"*{pattern}"):
            os.truncate(path, max(os.path.getsize(path) - 8, 0))
    return result
