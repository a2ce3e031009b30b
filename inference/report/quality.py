"""The charts of one label's scores."""

from xml.etree.ElementTree import Element

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.metrics.assessment import Assessment
from inference.report.charts import Series, chart


def quality_charts(found: Assessment, schema: Schema) -> list[Element]:
    drawing = _Drawing(found)
    if schema.task == "regression":
        return [
            drawing.calibration("label"),
            drawing.histogram("Scores and labels", "labels", "scores"),
            drawing.errors(),
        ]
    if schema.task == "ranking":
        return [drawing.hit_rate(), drawing.roc(), drawing.histogram("Scores", "rivals", "held-out items")]
    return [
        drawing.roc(),
        drawing.precision_recall(),
        drawing.calibration("share of positives"),
        drawing.histogram("Scores", "negatives", "positives"),
    ]


def _guide(name: str, *points: tuple[float, float]) -> Series:
    return Series(name, np.array(points), "guide")


class _Drawing:
    def __init__(self, found: Assessment) -> None:
        self._metrics, self._curves = found.metrics, found.curves

    def _models(self, curve: str, has_dots: bool = False) -> list[Series]:
        own, *others = (curves[curve][:, :2] for curves in self._curves)
        return [
            Series("model", own, "own", "dots" if has_dots else "line"),
            *(Series("baseline", other, "other", "dots" if has_dots else "line") for other in others),
        ]

    def roc(self) -> Element:
        series = [*self._models("roc"), _guide("chance", (0, 0), (1, 1))]
        return chart(
            "ROC", "The area under it is the AUC.", ("false positive rate", "true positive rate"), series
        )

    def precision_recall(self) -> Element:
        rate = self._metrics["mean_label"]
        series = [*self._models("precision_recall"), _guide("chance", (0, rate), (1, rate))]
        return chart("Precision and recall", "From the highest scores down.", ("recall", "precision"), series)

    def hit_rate(self) -> Element:
        axes = "length of the list", "hit rate"
        return chart(
            "Hit rate", "By how far down its list an item counts.", axes, self._models("hit_rate"), True
        )

    def calibration(self, observed: str) -> Element:
        series = self._models("calibration", has_dots=True)
        values = np.concatenate([own.points.ravel() for own in series])
        ideal = _guide("ideal", (values.min(), values.min()), (values.max(), values.max()))
        axes = "mean score", "mean label" if observed == "label" else observed
        return chart("Calibration", "Each dot is a tenth of the rows, by score.", axes, [*series, ideal])

    def histogram(self, title: str, first: str, second: str) -> Element:
        bars = self._curves[0]["histogram"] * [1, 1, 100, 100]
        series = [
            Series(second, bars[:, [0, 1, 3]], "own", "bars"),
            Series(first, bars[:, :3], "other", "bars"),
        ]
        axes = "score" if title == "Scores" else "value", "% of each"
        return chart(title, "The outermost bars take in the outliers.", axes, series)

    def errors(self) -> Element:
        series = [Series("", self._curves[0]["errors"] * [1, 1, 100], "own", "bars")]
        return chart("Errors", "Above 0, the score is too high.", ("score minus label", "% of rows"), series)
