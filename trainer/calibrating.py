"""Fits the scale and the shift of --calibrate on a trained model's validation scores."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.data.weights import read_weights
from ctrforge.engines.interface import Engine, TrainConfig
from ctrforge.errors import SettingsError
from ctrforge.log import log
from ctrforge.metrics.platt import fit_scale_and_shift, logits_of
from ctrforge.metrics.spool import Spool
from ctrforge.metrics.stream import Metrics, Scored, finite, with_weights
from ctrforge.store.calibration import CalibratedModel, Calibration
from ctrforge.store.model import Model


def check_can_calibrate(schema: Schema, valid: Dataset, engine: Engine) -> None:
    """Refuses --calibrate for a task, validation data or an engine with which it can't work."""
    if not schema.labels_of("binary"):
        raise SettingsError(
            f"--calibrate applies to the probabilities of binary labels, not to {schema.task}.",
            "Leave it out.",
        )
    if valid.negative_rate != 1:
        raise SettingsError(
            f"--calibrate would fit the click rate of {valid.source}, which was made with --negative_rate.",
            "Validate on rows that were not downsampled.",
        )
    if not engine.can_score:
        raise SettingsError(
            "--calibrate scores the saved model, which HugeCTR can do only on one machine and up to release "
            "23.08.",
            "Leave --calibrate out, or use --engine embedded.",
        )


def calibrated(
    model: Model, scored: Iterable[Scored], config: TrainConfig, work: Path
) -> tuple[CalibratedModel, Metrics]:
    """Calibrates a model on its own validation scores. The changed files go into a new folder in `work`.

    Returns the new model, and the entries for metrics.json.
    """
    labels = model.schema.labels
    fitted = _fit(scored, config.valid, model.schema)
    # The scores had the correction for downsampling, whose layer is now replaced.
    correction = Calibration(shift=math.log(config.train.negative_rate))
    folder = Path(tempfile.mkdtemp(dir=work))
    entries = {}
    for label, calibration in zip(labels, fitted, strict=True):
        if model.schema.task_of(label) != "binary":
            continue
        suffix = f"/{label}" if len(labels) > 1 else ""
        entries[f"calibration_scale{suffix}"] = calibration.scale
        entries[f"calibration_shift{suffix}"] = calibration.shift
    return CalibratedModel(model, [each.after(correction) for each in fitted], folder), entries


def _fit(scored: Iterable[Scored], valid: Dataset, schema: Schema) -> list[Calibration]:
    """Fits each binary label's calibration on the rows that have the label. A quantity stays as it is.

    The rows are kept on disk, because a fit reads them several times.
    """
    count = len(schema.labels)
    with contextlib.closing(Spool(np.float32, 2 * count + 1)) as spool:
        stream = with_weights(
            finite(scored, str(valid.source)), read_weights(valid) if valid.weight else None
        )
        for (labels, scores), weights in stream:
            spool.add(np.c_[labels, scores, np.ones(len(labels)) if weights is None else weights])
        mean_weight = sum(rows[:, -1].sum(dtype=np.float64) for rows in spool) / len(spool)

        def read(column: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            for chunk in spool:
                rows = chunk[~np.isnan(chunk[:, column])]
                weights = rows[:, -1].astype(np.float64) / mean_weight
                yield rows[:, column], logits_of(rows[:, count + column]), weights

        fitted = []
        for column, label in enumerate(schema.labels):
            if schema.task_of(label) != "binary":
                fitted.append(Calibration())
                continue
            scale, shift = fit_scale_and_shift(partial(read, column))
            if scale <= 0:  # that would reverse the order of the scores
                log.warning(
                    f"the scores for {label} are no better than chance on {valid.source}, so --calibrate "
                    "fits only a shift."
                )
                scale, shift = fit_scale_and_shift(partial(read, column), fits_scale=False)
            fitted.append(Calibration(scale, shift))
    return fitted
