"""The AUC (src/metrics.cu)."""

import numpy as np


def auc(scores, labels):
    """The exact area under the ROC curve, as the mean over the columns of two [rows, labels] arrays."""
    areas = []
    for column, truth in zip(scores.T, labels.T, strict=True):
        _, ranks = np.unique(column, return_inverse=True)
        positives, negatives = np.bincount(ranks, truth), np.bincount(ranks, 1 - truth)
        below = np.cumsum(negatives) - negatives / 2
        areas.append(positives @ below / (positives.sum() * negatives.sum()))
    return float(np.float32(np.mean(areas)))
