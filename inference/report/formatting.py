"""Formats metrics' names, values and intervals for the report."""

from collections.abc import Mapping

from ctrforge.metrics.definitions import INTERVAL_SUFFIXES, definition_of


def metric_title(key: str) -> str:
    """The heading for a key of the results, such as `Log loss` for `logloss`, or `NDCG at 10`."""
    if key.endswith("_difference"):
        return "Against baseline"
    if key == "mean_label":
        return "Mean label"
    name = definition_of(key).display_name
    cutoff = key.partition("@")[2]
    return name[0].upper() + name[1:] + (f" at {cutoff}" if cutoff else "")


def format_number(value: float, signed: bool = False) -> str:
    """Writes a number with about four significant digits. `signed` gives a positive number a plus sign."""
    size = abs(value)
    if isinstance(value, int) or 1000 <= size < 1e12:
        spec = ",.0f"
    elif size >= 10:
        spec = ".4g"
    elif size >= 5e-4 or not size:
        spec = ".4f"
    else:
        spec = ".1e"
    return format(value, f"+{spec}" if signed else spec).replace("-", "\N{MINUS SIGN}")


def format_interval(metrics: Mapping[str, float], key: str) -> str | None:
    """A metric's interval as `LOW to HIGH`, or None if the metric has no interval."""
    if f"{key}_low" not in metrics:
        return None
    signed = key.endswith("_difference")
    return " to ".join(format_number(metrics[key + suffix], signed) for suffix in INTERVAL_SUFFIXES)
