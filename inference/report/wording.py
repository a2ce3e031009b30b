"""What the page calls each metric, and how it writes numbers."""

from collections.abc import Mapping

from ctrforge.metrics.assessment import BOUNDS

# In the order of the page.
METRICS = {
    "hr": ("Hit rate", "Held-out items that reach the top of their list"),
    "ndcg": ("NDCG", "Hits, weighted by their place"),
    "auc": ("AUC", "0.5 is chance, and 1 is perfect"),
    "group_auc": ("Group AUC", "AUC within each value of the column"),
    "logloss": ("Log loss", "Lower is better"),
    "normalised_entropy": ("Normalised entropy", "1 is no better than a constant"),
    "pr_auc": ("PR-AUC", "Average precision"),
    "rmse": ("RMSE", "In the label's units"),
    "rmspe": ("RMSPE", "Error as a share of the label"),
    "mae": ("MAE", "Mean absolute error"),
    "calibration": ("Calibration", "Predicted over observed"),
    "accuracy": ("Accuracy", "At a threshold of 0.5"),
}
_OTHERS = {"mean_label": "Mean label", "rows": "Rows"}


def title_of(metric: str) -> str:
    if metric.endswith("_difference"):
        return "Against baseline"
    name, _, cutoff = metric.partition("@")
    return (METRICS[name][0] if name in METRICS else _OTHERS[name]) + (f" at {cutoff}" if cutoff else "")


def number(value: float, signed: bool = False) -> str:
    size = abs(value)
    if isinstance(value, int) or 1000 <= size < 1e12:
        form = ",.0f"
    else:
        form = ".4g" if size >= 10 else ".4f" if size >= 5e-4 or not size else ".1e"
    return format(value, "+" * signed + form).replace("-", "\N{MINUS SIGN}")


def interval(metrics: Mapping[str, float], name: str) -> str | None:
    if f"{name}_low" not in metrics:
        return None
    return " to ".join(number(metrics[name + bound], name.endswith("_difference")) for bound in BOUNDS)
