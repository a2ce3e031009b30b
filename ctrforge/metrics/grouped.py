"""Group AUC: the AUC within groups of rows, such as each user's.

It takes eight bytes a row, or 24 with weights.
"""

from collections.abc import Iterable

import numpy as np

from ctrforge.jit.decorators import serial
from ctrforge.metrics.stream import RowWeights, with_weights


@serial
def _weighted_auc_sum(packed: np.ndarray, weights: np.ndarray) -> tuple[float, float, int]:
    """Sums AUC times weight, the weight, and the rows, over the groups that have both classes.

    `packed` is sorted, and each element holds a row's group, score and label, from the high bits to the low.
    If `weights` is empty, every row weighs 1.
    """
    total = 0.0
    counted_weight = 0.0
    counted_rows = 0
    i = 0
    while i < len(packed):
        group = packed[i] >> 32
        start = i
        negatives = 0.0
        positives = 0.0
        wins = 0.0
        while i < len(packed) and packed[i] >> 32 == group:
            group_and_score = packed[i] >> 1
            tied_negatives = 0.0
            tied_positives = 0.0
            while i < len(packed) and packed[i] >> 1 == group_and_score:
                weight = weights[i] if len(weights) else 1.0
                tied_positives += weight * (packed[i] & 1)
                tied_negatives += weight * (1 - (packed[i] & 1))
                i += 1
            wins += tied_positives * (negatives + tied_negatives / 2)
            negatives += tied_negatives
            positives += tied_positives
        if negatives and positives:
            total += wins / negatives / positives * (negatives + positives)
            counted_weight += negatives + positives
            counted_rows += i - start
    return total, counted_weight, counted_rows


def group_auc(
    stream: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], rows: int, weights: RowWeights = None
) -> tuple[float, int]:
    """Returns the mean of the groups' AUCs, weighted by their rows' weight, and the count of those rows.

    Each chunk has labels, float32 probabilities and group numbers. A negative number means no group.
    Rows without the label are left out.
    """
    packed = np.empty(rows, np.int64)
    used_weights = np.empty(0 if weights is None else rows, np.float32)
    used = 0
    for (labels, scores, groups), row_weights in with_weights(stream, weights):
        # Floats without a sign sort as their bits do, and the sign's bit is free for the label.
        bits = np.abs(scores).view(np.uint32).astype(np.int64)
        counts = (groups >= 0) & ~np.isnan(labels)
        chunk = (groups.astype(np.int64) << 32 | bits << 1 | (labels > 0.5))[counts]
        packed[used : used + len(chunk)] = chunk
        if row_weights is not None:
            used_weights[used : used + len(chunk)] = row_weights[counts]
        used += len(chunk)
    if weights is not None:
        used_weights = used_weights[packed[:used].argsort()]
    packed[:used].sort()
    total, weight, counted_rows = _weighted_auc_sum(packed[:used], used_weights)
    return total / (weight or 1), counted_rows
