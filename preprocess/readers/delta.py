"""Finds the current files of a Delta Lake table, whose folder also keeps those of earlier versions."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ctrforge.data.parquet import open_parquet
from ctrforge.errors import DataError
from ctrforge.io.paths import read_text

LOG_FOLDER = "_delta_log"
_ACTIONS = ("add", "remove", "metaData", "sidecar")


def current_files(table: Path) -> set[Path]:
    """Replays the table's transaction log, and returns the data files of its latest version."""
    files: dict[str, Any] = {}
    try:
        for action in _actions(table):
            if added := action.get("add"):
                files[added["path"]] = added.get("deletionVector")
            # A commit may remove a file and add it again with deleted rows, in either order.
            elif (removed := action.get("remove")) and files.get(removed["path"]) == removed.get(
                "deletionVector"
            ):
                files.pop(removed["path"], None)
            elif action.get("sidecar"):
                raise _refusal(table, "has checkpoints with sidecar files")
            elif metadata := action.get("metaData"):
                mapping = dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none")
                if mapping != "none":
                    raise _refusal(table, "stores its columns under other names")
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise _refusal(table, f"has a log that can't be read ({error})") from None
    if any(files.values()):
        raise _refusal(table, "marks deleted rows with deletion vectors")
    paths = {table / unquote(name) for name in files}
    for path in sorted(paths):
        if not os.path.isfile(path):
            raise _refusal(table, f"lacks its file {path}")
    return paths


def _actions(table: Path) -> Iterator[dict[str, Any]]:
    """Yields the actions of the log's latest checkpoint, and then those of each later commit."""
    log = table / LOG_FOLDER
    commits = {}
    checkpoints: dict[int, list[Path]] = {}
    for name in os.listdir(log):
        if match := re.fullmatch(r"(\d{20})\.json", name):
            commits[int(match[1])] = log / name
        elif match := re.fullmatch(r"(\d{20})\.checkpoint(\.\d+\.(\d+))?\.parquet", name):
            parts = (
                list(log.glob(f"{match[1]}.checkpoint.*.{match[3]}.parquet")) if match[2] else [log / name]
            )
            if len(parts) == int(match[3] or 1):
                checkpoints[int(match[1])] = parts
    checkpointed = max(checkpoints, default=-1)
    for part in checkpoints.get(checkpointed, ()):
        with open_parquet(part) as file:
            rows = file.read([name for name in _ACTIONS if name in file.schema_arrow.names]).to_pylist()
        # A checkpoint's removals are history, and its additions are the table's files.
        yield from (row for row in rows if not row.get("remove"))
    for version in range(checkpointed + 1, max(commits, default=checkpointed) + 1):
        if version not in commits:
            raise _refusal(table, f"lacks version {version} of its log")
        yield from map(json.loads, filter(str.strip, read_text(commits[version], DataError).split("\n")))


def _refusal(table: Path, reason: str) -> DataError:
    return DataError(f"{table} is a Delta Lake table that {reason}.", "Export its rows to plain Parquet.")
