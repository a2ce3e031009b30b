"""The charts of how good one label's scores are: ROC, calibration, histograms and others."""

from xml.etree.ElementTree import Element

import numpy as np

from ctrforge.data.schema import Task
from ctrforge.metrics.assessment import Assessment
from inference.report.charts import Series, SeriesKind, chart


def quality_charts(assessment: Assessment, task: Task) -> list[Element]:
    """Draws the charts that suit a label's task, from its curves."""
    if task == "regression":
        return [
            _calibration(assessment, "mean label"),
            _histogram(assessment, "Scores and labels", "value", ("labels", "scores")),
            _errors(assessment),
        ]
    if task == "ranking":
        return [
            _hit_rate(assessment),
            _roc(assessment),
            _histogram(assessment, "Scores", "score", ("negatives", "held-out items")),
        ]
    return [
        _roc(assessment),
        _precision_recall(assessment),
        _calibration(assessment, "share of positives"),
        _histogram(assessment, "Scores", "score", ("negatives", "positives")),
    ]


def _guide(name: str, *points: tuple[float, float]) -> Series:
    """A dashed line to compare the curves with."""
    return Series(name, np.array(points), "guide")


def _model_series(assessment: Assessment, curve: str, kind: SeriesKind = "line") -> list[Series]:
    """The named curve of the model, and of any baseline."""
    model, *baselines = (curves[curve][:, :2] for curves in assessment.curves)
    return [
        Series("model", model, "primary", kind),
        *(Series("baseline", baseline, "secondary", kind) for baseline in baselines),
    ]


def _roc(assessment: Assessment) -> Element:
    series = [*_model_series(assessment, "roc"), _guide("chance", (0, 0), (1, 1))]
    axes = "false positive rate", "true positive rate"
    return chart("ROC", "The area under the curve is the AUC.", axes, series)


def _precision_recall(assessment: Assessment) -> Element:
    rate = assessment.metrics["mean_label"]
    series = [*_model_series(assessment, "precision_recall"), _guide("chance", (0, rate), (1, rate))]
    return chart("Precision and recall", "From the highest scores down.", ("recall", "precision"), series)


def _hit_rate(assessment: Assessment) -> Element:
    note = "The share of held-out items in the top K."
    return chart("Hit rate", note, ("K", "hit rate"), _model_series(assessment, "hit_rate"), integer_x=True)


def _calibration(assessment: Assessment, y_title: str) -> Element:
    series = _model_series(assessment, "calibration", "dots")
    values = np.concatenate([line.points.ravel() for line in series])
    ideal = _guide("ideal", (values.min(), values.min()), (values.max(), values.max()))
    note = "Each dot is a tenth of the rows, by score."
    return chart("Calibration", note, ("mean score", y_title), [*series, ideal])


def _histogram(assessment: Assessment, title: str, x_title: str, names: tuple[str, str]) -> Element:
    """Draws the two distributions in the model's histogram over each other, under the given names."""
    bars = assessment.curves[0]["histogram"] * [1, 1, 100, 100]
    series = [
        Series(names[1], bars[:, [0, 1, 3]], "primary", "bars"),
        Series(names[0], bars[:, :3], "secondary", "bars"),
    ]
    return chart(title, "The outermost bars take in the outliers.", (x_title, "% of each"), series)


def _errors(assessment: Assessment) -> Element:
    series = [Series("", assessment.curves[0]["errors"] * [1, 1, 100], "primary", "bars")]
    return chart("Errors", "Above 0, the score is too high.", ("score minus label", "% of rows"), series)
