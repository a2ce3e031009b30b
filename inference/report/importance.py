"""The report's section that ranks the columns by permutation importance."""

from xml.etree.ElementTree import Element

from inference.evaluation.importance import Importance
from inference.report.charts import interval_bar
from inference.report.formatting import format_interval, format_number
from inference.report.markup import Content, section, table


def importance_section(importance: Importance, meaning: str) -> Element:
    """A table of the columns' importances. `meaning` says what they measure, such as `drop in AUC`."""
    values = [0.0, *(value for figures in importance.by_column.values() for value in figures.values())]
    span = min(values), max(values)
    rows: list[list[Content]] = []
    for column, figures in importance.by_column.items():
        value = figures["importance"]
        bar = interval_bar(value, min(figures.values()), max(figures.values()), span, 0.0)
        rows.append([column, format_number(value), bar, format_interval(figures, "importance")])
    note = (
        f"How much worse the model gets when one column is shuffled among {importance.rows:,} rows. "
        "The upright line marks no change."
    )
    headings = ["Column", meaning[0].upper() + meaning[1:], "", "Interval"]
    return section("Importance of columns", note, table(headings, rows))
