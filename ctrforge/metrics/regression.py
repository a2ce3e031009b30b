"""The error of predicted quantities, in their own units and as a share."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ctrforge.metrics.stream import Metrics, Scored, finite, over_labels


def measure(stream: Iterable[Scored], label_names: Sequence[str], source: str) -> Metrics:
    """`rows`, `rmse` and `rmspe`. The last passes over labels of 0, and is absent if all are."""
    rows = 0
    squares, relative_squares, nonzero = np.zeros((3, len(label_names)))
    for labels, scores in finite(stream, source):
        errors = scores.astype(np.float64) - labels
        rows += len(labels)
        squares += np.square(errors).sum(0)
        relative_squares += np.square(
            np.divide(errors, labels, np.zeros_like(errors), where=labels != 0)
        ).sum(0)
        nonzero += (labels != 0).sum(0)
    by_label = {
        name: {"rmse": math.sqrt(total / rows), **({"rmspe": math.sqrt(relative / count)} if count else {})}
        for name, total, relative, count in zip(label_names, squares, relative_squares, nonzero, strict=True)
    }
    return {"rows": rows, **over_labels(by_label)}
