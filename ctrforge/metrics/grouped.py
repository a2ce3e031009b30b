"""AUC within groups of rows, such as each user's, in eight bytes a row."""

from collections.abc import Iterable

import numpy as np

from ctrforge.jit.decorators import serial


@serial
def _weigh(packed: np.ndarray) -> tuple[float, int]:
    """The sum of AUC times rows over the groups that have both classes, and their rows."""
    total, counted, i = 0.0, 0, 0
    while i < len(packed):
        group, negatives, positives, wins = packed[i] >> 32, 0, 0, 0.0
        while i < len(packed) and packed[i] >> 32 == group:
            score, start, clicks = packed[i] >> 1, i, 0
            while i < len(packed) and packed[i] >> 1 == score:
                clicks += packed[i] & 1
                i += 1
            wins += clicks * (negatives + (i - start - clicks) / 2)
            negatives, positives = negatives + i - start - clicks, positives + clicks
        if negatives and positives:
            total += wins / negatives / positives * (negatives + positives)
            counted += negatives + positives
    return total, counted


def group_auc(stream: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], rows: int) -> tuple[float, int]:
    """The mean of the groups' AUCs, weighted by their rows, and the count of those rows.

    The stream has labels, float32 probabilities and group numbers. A negative number is no group.
    """
    packed, used = np.empty(rows, np.int64), 0
    for labels, scores, groups in stream:
        # Floats without a sign sort as their bits do, and the sign's bit is free for the label.
        bits = np.abs(scores).view(np.uint32).astype(np.int64)
        own = (groups.astype(np.int64) << 32 | bits << 1 | (labels > 0.5))[groups >= 0]
        packed[used : used + len(own)] = own
        used += len(own)
    packed[:used].sort()
    total, counted = _weigh(packed[:used])
    return total / max(counted, 1), counted
