"""Lays out the report: its header, alerts, metrics, segments, unseen values and model diagram."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

from ctrforge import __version__
from ctrforge.errors import as_typed, listing
from ctrforge.metrics.definitions import INTERVAL_SUFFIXES, METRICS, definition_of
from inference.evaluation.result import EvaluationResult
from inference.report.charts import interval_bar
from inference.report.diagram import diagram
from inference.report.formatting import format_interval, format_number, metric_title
from inference.report.importance import importance_section
from inference.report.learning import learning_charts
from inference.report.markup import Content, el, section, table
from inference.report.quality import quality_charts
from inference.report.style import STYLE

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_COLOUR_OF_OUTCOME = {"better": "good", "worse": "bad"}


def render_report(result: EvaluationResult, first_sections: Sequence[Element] = ()) -> str:
    """Returns the HTML of an evaluation's report, with any `first_sections` above its own."""
    title = f"Evaluation of {result.model.files.name}"
    style = Element("style")
    style.text = STYLE
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el("link", rel="icon", href="data:,"),
        el("title", title),
        style,
    )
    body = el(
        "body", el("main", _header(title, result), *_alerts(result), *first_sections, *_sections(result))
    )
    return "<!doctype html>\n" + tostring(el("html", head, body, lang="en"), "unicode", method="html") + "\n"


def _header(title: str, result: EvaluationResult) -> Element:
    """The page's title, over a list of what was evaluated."""
    metrics = result.overall.metrics
    schema = result.model.schema
    facts = {"Model": as_typed(result.model.root)}
    if result.baseline:
        facts["Baseline"] = result.baseline
    facts["Data"] = as_typed(result.source)
    facts["Rows"] = format_number(metrics["rows"])
    if "total_weight" in metrics:
        facts["Total weight"] = format_number(metrics["total_weight"])
    if skipped := result.diagnostics.get("skipped_rows"):
        facts["Skipped rows"] = format_number(skipped)
    if "groups" in metrics:
        facts["Held-out items"] = format_number(metrics["groups"])
    has_one_label = len(schema.labels) == 1
    facts["Label" if has_one_label else "Labels"] = listing(schema.labels)
    if has_one_label and schema.task == "binary":
        facts["Positives"] = f"{100 * metrics['mean_label']:.3g}%"
    elif has_one_label and schema.task == "regression":
        facts["Mean label"] = format_number(metrics["mean_label"])
    items = (el("div", el("dt", name), el("dd", value)) for name, value in facts.items())
    return el("header", el("h1", title), el("dl", *items))


def _alerts(result: EvaluationResult) -> Iterator[Element]:
    """Yields a banner for each quality gate, such as --min_auc, and one if the data has drifted.

    The data has drifted if far more of a column's values lack an id than did in the validation data.
    """

    def alert(colour: str, heading: str, text: str) -> Element:
        return el("p", el("strong", heading), el("span", f" {text}"), class_=f"card alert {colour}")

    for gate in result.gates:
        yield alert("good", "Passed:", gate.text) if gate.passed else alert("bad", "Failed:", gate.text)
    if shifted := result.unseen.shifted:
        yield alert("bad", "Unseen values:", f"far more than in validation, in {listing(shifted)}.")


def _sections(result: EvaluationResult) -> Iterator[Content]:
    """Everything on the page below the header and the alerts."""
    model = result.model
    by_label = result.overall.by_label
    has_one_label = len(by_label) == 1
    learning = learning_charts(model)
    for label, assessment in by_label.items():
        charts = quality_charts(assessment, model.schema.task_of(label))
        if has_one_label:
            charts += learning
        yield el(
            "section",
            None if has_one_label else el("h2", f"Label: {label}"),
            _labelled_rows_note(result.overall.rows_with(label), result.overall.rows),
            el("div", *_metric_tiles(assessment.metrics, result), class_="tiles"),
            _baseline_table(assessment.metrics) if result.baseline else None,
            el("div", *charts, class_="charts four" if len(charts) == 4 else "charts"),
        )
    if learning and not has_one_label:
        yield section("Training", "Over all labels.", el("div", *learning, class_="charts"))

    note = "The upright line marks the value of all rows."
    if result.baseline:
        note += " A difference in bold is beyond noise."
    for column in result.segments:
        for label in by_label:
            title = f"Segments by {column}" if has_one_label else f"Segments by {column}, for {label}"
            yield section(title, note, _segment_table(column, label, result))

    if result.importance:
        yield importance_section(result.importance, result.importance_meaning)
    yield _unseen_section(result)
    note = f"{model.graph.dense_parameter_count:,} dense parameters. Each layer shows its output's size."
    drawing = el("div", diagram(model.graph, model.schema), class_="card scroll", tabindex=0)
    yield section("Model", note, drawing)
    footer = f"Intervals are 95%, and allow for the choice of rows only. Written by ctrforge {__version__}."
    yield el("footer", footer)


def _labelled_rows_note(count: int, rows: int) -> Content:
    if count == rows:
        return None
    return el("p", f"Measured on the {count:,} of {rows:,} rows that have this label.", class_="note")


def _declared_keys(metrics: Mapping[str, float]) -> Iterator[str]:
    """The keys that are metrics, rather than intervals, baselines or counts, in the order of `METRICS`."""
    for definition in METRICS:
        for key in metrics:
            name, at, cutoff = key.partition("@")
            if name == definition.name and (not at or cutoff.isdigit()):
                yield key


def _metric_tiles(metrics: Mapping[str, float], result: EvaluationResult) -> Iterator[Element]:
    """A card for each metric, with its value over its interval or its description."""
    for key in _declared_keys(metrics):
        if key == "accuracy" and result.model.schema.task == "ranking":
            continue
        note = format_interval(metrics, key) or definition_of(key).description
        if key == "group_auc":
            note = f"Within each {result.group_column}"
        value = el("b", format_number(metrics[key]), data_metric=key)
        yield el("div", el("h3", metric_title(key)), value, el("p", note, class_="note"), class_="card")


def _outcome_against_baseline(metrics: Mapping[str, float], key: str) -> str | None:
    """Says `better`, `worse` or `within noise` by the interval of a metric's difference, if it has one."""
    low, high = (metrics.get(f"{key}_difference{suffix}") for suffix in INTERVAL_SUFFIXES)
    if low is None or high is None:
        return None
    if low <= 0 <= high:
        return "within noise"
    return "better" if (high < 0) == definition_of(key).lower_is_better else "worse"


def _baseline_table(metrics: Mapping[str, float]) -> Element:
    """The table that compares each of the model's metrics with the baseline's."""
    rows: list[list[Content]] = []
    for key in _declared_keys(metrics):
        baseline = metrics.get(f"baseline_{key}")
        if baseline is None:
            continue
        outcome = _outcome_against_baseline(metrics, key)
        colour = _COLOUR_OF_OUTCOME.get(outcome or "")
        rows.append(
            [
                metric_title(key),
                el("strong" if colour else "span", outcome, class_=colour or "note") if outcome else None,
                format_number(metrics[key] - baseline, signed=True),
                format_interval(metrics, f"{key}_difference"),
                format_number(metrics[key]),
                format_number(baseline),
            ]
        )
    return table(["Against the baseline", "", "Difference", "Interval", "Model", "Baseline"], rows)


def _segment_table(column: str, label: str, result: EvaluationResult) -> Element:
    """The table of one label's metrics in each segment of one column."""
    main, *others = result.segment_columns(label)
    segments = result.segments[column]
    overall = result.overall.by_label[label].metrics[main]
    estimates = {}
    for condition, segment in segments.items():
        metrics = segment.by_label[label].metrics
        if main in metrics:
            value = metrics[main]
            estimates[condition] = (
                value,
                metrics.get(f"{main}_low", value),
                metrics.get(f"{main}_high", value),
            )
    span = min([overall, *map(min, estimates.values())]), max([overall, *map(max, estimates.values())])

    rows: list[list[Content]] = []
    for condition, segment in segments.items():
        metrics = segment.by_label[label].metrics
        is_value = condition.startswith("=")
        rows.append(
            [
                condition[1:] if is_value else el("em", condition.strip().removeprefix("is ")),
                format_number(segment.rows_with(label)),
                _segment_cell(metrics, main),
                interval_bar(*estimates[condition], span, overall) if condition in estimates else None,
                *(_segment_cell(metrics, key) for key in others),
            ]
        )
    return table([column, "Rows", metric_title(main), "Interval", *map(metric_title, others)], rows)


def _segment_cell(metrics: Mapping[str, float], key: str) -> Content:
    """A metric's value in the table of segments. A difference beyond noise is bold and coloured."""
    if key not in metrics:
        return "\N{EN DASH}"
    is_difference = key.endswith("_difference")
    outcome = _outcome_against_baseline(metrics, key.removesuffix("_difference")) if is_difference else None
    colour = _COLOUR_OF_OUTCOME.get(outcome or "")
    text = format_number(metrics[key], signed=is_difference)
    return el("strong" if colour else "span", text, class_=colour, title=format_interval(metrics, key))


def _unseen_section(result: EvaluationResult) -> Content:
    """A bar for each column's share of unseen values, or None if no column has a vocabulary."""
    shares = result.unseen.shares
    if not shares:
        return None
    in_validation = result.unseen.in_validation
    shifted = result.unseen.shifted
    items = []
    for name, share in shares.items():
        figures = el("span", f"{share:.1%}")
        bar = el("div", el("i", style=f"width:{share:.1%}"), class_="bar")
        if name in in_validation:
            figures.append(el("span", f" against {in_validation[name]:.1%}", class_="note"))
            bar.append(el("u", style=f"left:{in_validation[name]:.1%}"))
        line = el("p", el("span", name), figures)
        items.append(el("div", line, bar, class_="bad" if name in shifted else None))
    note = "The share of each column's values that got no id of their own in training"
    note += ", against the share in validation." if in_validation else "."
    return section("Unseen values", note, el("div", *items, class_="card shares"))
