"""The quality gates, such as --min_auc, which fail an evaluation if the model is too poor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ctrforge.errors import DataError
from inference.evaluation.measuring import SegmentMetrics
from inference.evaluation.result import GateResult

# The gates that need a baseline.
COMPARING_GATES = ("max_auc_drop", "max_logloss_rise", "max_rmse_rise")


@dataclass(frozen=True)
class Gates:
    """The limit of each gate, or None for a gate that was not asked for."""

    min_auc: float | None
    max_auc_drop: float | None
    max_logloss_rise: float | None
    max_calibration_error: float | None
    max_rmse: float | None
    max_rmse_rise: float | None

    def apply(self, overall: SegmentMetrics) -> list[GateResult]:
        """Applies each gate to every label that has its metric, as a mean would hide a label that fails."""
        results: list[GateResult] = []
        for label, assessment in overall.by_label.items():
            if self.max_calibration_error is not None and "calibration" not in assessment.metrics:
                raise DataError(
                    f"--max_calibration_error divides by the mean of {label!r}, which is not above 0.",
                    "Leave the flag out.",
                )
            results += self._apply_to_label(assessment.metrics, label if len(overall.by_label) > 1 else None)
        return results

    def _apply_to_label(self, metrics: Mapping[str, float], label: str | None) -> Iterator[GateResult]:
        def result(passed: bool, metric: str, finding: str, gate: str) -> GateResult:
            subject = metric if label is None else f"the {metric} of {label}"
            return GateResult(passed, f"{subject} is {finding}, and --{gate} is {getattr(self, gate):g}.")

        is_quantity = "rmse" in metrics
        if self.min_auc is not None and not is_quantity:
            yield result(metrics["auc"] >= self.min_auc, "AUC", f"{metrics['auc']:.6g}", "min_auc")
        if self.max_auc_drop is not None and not is_quantity:
            gain = metrics["auc_difference"]
            yield result(-gain <= self.max_auc_drop, "AUC", _against_baseline(gain), "max_auc_drop")
        if self.max_logloss_rise is not None and not is_quantity:
            rise = metrics["logloss"] - metrics["baseline_logloss"]
            finding = _against_baseline(rise)
            yield result(rise <= self.max_logloss_rise, "log loss", finding, "max_logloss_rise")
        if self.max_rmse is not None and is_quantity:
            yield result(metrics["rmse"] <= self.max_rmse, "RMSE", f"{metrics['rmse']:.6g}", "max_rmse")
        if self.max_rmse_rise is not None and is_quantity:
            rise = metrics["rmse"] - metrics["baseline_rmse"]
            yield result(rise <= self.max_rmse_rise, "RMSE", _against_baseline(rise), "max_rmse_rise")
        if self.max_calibration_error is not None:
            error = abs(metrics["calibration"] - 1)
            finding = f"{metrics['calibration']:.6g}, which is {error:.6g} from 1"
            yield result(error <= self.max_calibration_error, "calibration", finding, "max_calibration_error")


def _against_baseline(difference: float) -> str:
    return f"{abs(difference):.6g} {'below' if difference < 0 else 'above'} the baseline's"
