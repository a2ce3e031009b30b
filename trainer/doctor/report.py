"""Formats the doctor's result as text."""

import textwrap
from collections.abc import Mapping
from typing import Any

from ctrforge.errors import listing

_INDENT = " " * 9


def render(result: Mapping[str, Any]) -> str:
    """Formats the doctor's result: a line for each step, with any remedy and log, and then a summary."""
    steps = result["steps"]
    width = max((len(step["name"]) for step in steps), default=0)
    lines = []
    shown_logs = set()
    for step in steps:
        lines.append(f"{step['status']:<8} {step['name']:<{width}}  {step['detail']}")
        if step.get("remedy"):
            lines.append(textwrap.indent(f"Remedy: {step['remedy']}", _INDENT))
        if step.get("log") and step["log"] not in shown_logs:
            shown_logs.add(step["log"])
            lines += [f"{_INDENT}The end of the log:", textwrap.indent(step["log"], f"{_INDENT}| ")]
    failed = [step["name"] for step in steps if step["status"] == "failed"]
    warnings = [step["name"] for step in steps if step["status"] == "warning"]
    summary = f"These steps failed: {listing(failed)}." if failed else "No step failed."
    if warnings:
        summary += f" These gave warnings: {listing(warnings)}."
    return "\n".join([*lines, "", summary])
