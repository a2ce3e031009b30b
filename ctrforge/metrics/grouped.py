"""Group AUC: the AUC within groups of rows, such as each user's. It takes eight bytes a row."""

from collections.abc import Iterable

import numpy as np

from ctrforge.jit.decorators import serial


@serial
def _weighted_auc_sum(packed: np.ndarray) -> tuple[float, int]:
    """Sums AUC times rows over the groups that have both classes, and counts those groups' rows.

    `packed` is sorted, and each element holds a row's group, score and label, from the high bits to the low.
    """
    total = 0.0
    counted_rows = 0
    i = 0
    while i < len(packed):
        group = packed[i] >> 32
        negatives = 0
        positives = 0
        wins = 0.0
        while i < len(packed) and packed[i] >> 32 == group:
            group_and_score = packed[i] >> 1
            start = i
            tied_positives = 0
            while i < len(packed) and packed[i] >> 1 == group_and_score:
                tied_positives += packed[i] & 1
                i += 1
            tied_negatives = i - start - tied_positives
            wins += tied_positives * (negatives + tied_negatives / 2)
            negatives += tied_negatives
            positives += tied_positives
        if negatives and positives:
            total += wins / negatives / positives * (negatives + positives)
            counted_rows += negatives + positives
    return total, counted_rows


def group_auc(stream: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], rows: int) -> tuple[float, int]:
    """Returns the mean of the groups' AUCs, weighted by their rows, and the count of those rows.

    Each chunk has labels, float32 probabilities and group numbers. A negative number means no group.
    """
    packed = np.empty(rows, np.int64)
    used = 0
    for labels, scores, groups in stream:
        # Floats without a sign sort as their bits do, and the sign's bit is free for the label.
        bits = np.abs(scores).view(np.uint32).astype(np.int64)
        chunk = (groups.astype(np.int64) << 32 | bits << 1 | (labels > 0.5))[groups >= 0]
        packed[used : used + len(chunk)] = chunk
        used += len(chunk)
    packed[:used].sort()
    total, counted_rows = _weighted_auc_sum(packed[:used])
    return total / max(counted_rows, 1), counted_rows
