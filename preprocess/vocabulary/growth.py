"""Gives ids to the values that pass the threshold: first the ids of idle values, and then new ids.

A value is evicted only when another needs its id. So a vocabulary never has gaps, and a value that returns
in time still has its trained embedding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from preprocess.vocabulary.counting import ValueCounts
from preprocess.vocabulary.history import PENDING, USAGE, read_history, write_history
from preprocess.vocabulary.pending import PendingValues
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary, write_counts

DEFAULT_MAX_PENDING = 100_000


@dataclass(frozen=True)
class Retention:
    """The values of --max_pending and --evict_after, which a fitted workflow keeps for later extensions."""

    max_pending: int = DEFAULT_MAX_PENDING
    evict_after: int = 0


def grown(
    known: Vocabulary | None,
    counts: ValueCounts,
    min_count: int,
    room: int | None,
    retention: Retention,
    generation: int,
) -> Vocabulary:
    """The vocabulary of the `known` values, if any, and of those that now reach `min_count`.

    `counts` are the new rows', and are consumed. At most `room` values are appended. `generation` counts the
    workflows that the new one descends from.
    """
    pending = PendingValues(retention.max_pending)
    idle = reused_at = None
    free = np.empty(0, np.int64)
    if known is not None:
        # After eviction is turned off, older models and datasets must still learn which ids were reused.
        if retention.evict_after or USAGE in known.history:
            idle, reused_at = _usage(known, counts)
            free = np.flatnonzero(idle >= (retention.evict_after or np.inf))
            free = free[np.argsort(-idle[free], kind="stable")]
        pending.carry_over(read_history(known.history, PENDING), counts, retention.evict_after)
    max_values = None if room is None else room + len(free)
    new = counts.most_frequent(min_count, max_values, known, pending.add if retention.max_pending else None)

    parts = new.parts if known is None else known.parts + new.parts
    tables = {PENDING: pending.table()}
    if known is not None and idle is not None and reused_at is not None:
        evicted = np.sort(free[: len(new)])
        if len(evicted):
            parts = (_with_replaced(known, evicted, new, counts.folder),)
        idle[evicted] = 0
        reused_at[evicted] = generation
        appended = (0, len(new) - len(evicted))
        tables[USAGE] = pa.table({"idle": np.pad(idle, appended), "reused_at": np.pad(reused_at, appended)})
    return Vocabulary(parts, write_history(tables, counts.folder))


def _usage(known: Vocabulary, counts: ValueCounts) -> tuple[np.ndarray, np.ndarray]:
    """Each known value's idle time after the new rows, and the generation in which its id was last reused."""
    idle, reused_at = np.zeros((2, len(known)), np.int32)
    if stored := read_history(known.history, USAGE):
        idle[:] = stored["idle"].to_numpy()
        reused_at[:] = stored["reused_at"].to_numpy()
    idle += 1
    idle[counts.contains(known)] = 0
    return idle, reused_at


def _with_replaced(known: Vocabulary, positions: np.ndarray, new: Vocabulary, folder: Path) -> Path:
    """Writes `known` with the first `new` values at the ascending `positions`, and the others at its end."""

    def chunks() -> Iterator[pa.Table]:
        incoming = new.chunks()
        waiting = FIELDS.empty_table()
        start = 0
        for chunk in known.chunks():
            low, high = np.searchsorted(positions, [start, start + len(chunk)])
            count = high - low
            while len(waiting) < count:
                waiting = pa.concat_tables([waiting, next(incoming)])
            rows = np.arange(len(chunk))
            rows[positions[low:high] - start] = len(chunk) + np.arange(count)
            yield pa.concat_tables([chunk, waiting.slice(0, count)]).take(rows)
            waiting = waiting.slice(count)
            start += len(chunk)
        yield waiting
        yield from incoming

    folder.mkdir(exist_ok=True)
    write_counts(folder / "replaced.parquet", chunks())
    return folder / "replaced.parquet"
