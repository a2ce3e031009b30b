"""Puts the page together."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element, tostring

from ctrforge import __version__
from ctrforge.errors import as_typed, listing
from ctrforge.metrics.assessment import Assessment
from ctrforge.metrics.monitor import Monitor
from inference.evaluation.findings import Findings
from inference.evaluation.measuring import Measured
from inference.report.charts import whisker
from inference.report.diagram import diagram
from inference.report.learning import learning_charts
from inference.report.markup import Content, el, section, table
from inference.report.quality import quality_charts
from inference.report.style import STYLE
from inference.report.wording import METRICS, interval, number, title_of

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(findings: Findings) -> str:
    title, style = f"Evaluation of {findings.model.files.name}", Element("style")
    style.text = STYLE
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el("link", rel="icon", href="data:,"),
        el("title", title),
        style,
    )
    body = el("body", el("main", _header(title, findings), *_alerts(findings), *_sections(findings)))
    return "<!doctype html>\n" + tostring(el("html", head, body, lang="en"), "unicode", method="html") + "\n"


def _header(title: str, findings: Findings) -> Element:
    metrics, schema = findings.overall.metrics, findings.model.schema
    facts = {
        "Model": as_typed(findings.model.root),
        "Baseline": findings.baseline and as_typed(findings.baseline.root),
        "Data": as_typed(findings.source),
        "Rows": number(metrics["rows"]),
        "Skipped rows": findings.facts.get("skipped_rows") and number(findings.facts["skipped_rows"]),
        "Held-out items": "groups" in metrics and number(metrics["groups"]),
        "Label" if len(schema.labels) == 1 else "Labels": listing(schema.labels),
    }
    if len(schema.labels) == 1 and "mean_label" in metrics:
        mean = metrics["mean_label"]
        facts.update(
            {"Positives": f"{100 * mean:.3g}%"} if schema.task == "binary" else {"Its mean": number(mean)}
        )
    pairs = (el("div", el("dt", name), el("dd", str(value))) for name, value in facts.items() if value)
    return el("header", el("h1", title), el("dl", *pairs))


def _alerts(findings: Findings) -> Iterator[Element]:
    def alert(is_good: bool, lead: str, text: str) -> Element:
        return el(
            "p",
            el("strong", lead),
            el("span", f" {text}"),
            class_=f"card alert {'good' if is_good else 'bad'}",
        )

    for check in findings.checks:
        yield alert(check.passed, "Passed:" if check.passed else "Failed:", check.text)
    if shifted := findings.unseen.shifted:
        yield alert(False, "Unseen values:", f"far more than in validation, in {listing(shifted)}.")


def _sections(findings: Findings) -> Iterator[Content]:
    by_label, model = findings.overall.by_label, findings.model
    learning = learning_charts(model)
    for label, found in by_label.items():
        is_alone = len(by_label) == 1
        charts = [*quality_charts(found, model.schema), *(learning if is_alone else ())]
        yield el(
            "section",
            None if is_alone else el("h2", f"Label: {label}"),
            el("div", *_tiles(found, findings), class_="tiles"),
            _comparison(found.metrics) if findings.baseline else None,
            el("div", *charts, class_="charts four" if len(charts) == 4 else "charts"),
        )
    if learning and len(by_label) > 1:
        yield section("Training", "Over all labels.", el("div", *learning, class_="charts"))
    for column, segments in findings.segments.items():
        for label in by_label:
            title = f"Segments by {column}" + (f", for {label}" if len(by_label) > 1 else "")
            note = "The upright line marks the value of all rows."
            note += " A difference in bold is beyond noise." if findings.baseline else ""
            yield section(title, note, _segments(column, segments, label, findings))
    yield _unseen(findings)
    note = f"{model.graph.dense_parameter_count:,} dense parameters. Each layer has its output's size."
    yield section(
        "Model", note, el("div", diagram(model.graph, model.schema), class_="card scroll", tabindex=0)
    )
    yield el(
        "footer",
        f"Intervals are 95%, and allow for the choice of rows only. Written by ctrforge {__version__}.",
    )


def _shown(metrics: Mapping[str, float]) -> list[str]:
    return [
        name for known in METRICS for name in metrics if name.partition("@")[0] == known and _is_value(name)
    ]


def _is_value(name: str) -> bool:
    return "_" not in name.partition("@")[2]


def _tiles(found: Assessment, findings: Findings) -> Iterator[Element]:
    for name in _shown(found.metrics):
        if name == "accuracy" and findings.model.schema.task == "ranking":
            continue
        note = interval(found.metrics, name) or METRICS[name.partition("@")[0]][1]
        if name == "group_auc":
            note = f"Within each {findings.group_column}"
        value = el("b", number(found.metrics[name]), data_metric=name)
        yield el("div", el("h3", title_of(name)), value, el("p", note, class_="note"), class_="card")


def _verdict(metrics: Mapping[str, float], name: str) -> Content:
    low, high = (metrics.get(f"{name}_difference{bound}") for bound in ("_low", "_high"))
    if low is None or high is None:
        return None
    if low <= 0 <= high:
        return el("span", "within noise", class_="note")
    is_better = (high < 0) == Monitor(name).is_minimised
    return el("strong", "better" if is_better else "worse", class_="good" if is_better else "bad")


def _comparison(metrics: Mapping[str, float]) -> Element:
    rows = [
        [
            title_of(name),
            _verdict(metrics, name),
            number(metrics[name] - metrics[f"baseline_{name}"], signed=True),
            interval(metrics, f"{name}_difference"),
            number(metrics[name]),
            number(metrics[f"baseline_{name}"]),
        ]
        for name in _shown(metrics)
        if f"baseline_{name}" in metrics
    ]
    return table(["Against the baseline", "", "Difference", "Interval", "Model", "Baseline"], rows)


def _segments(column: str, segments: Mapping[str, Measured], label: str, findings: Findings) -> Element:
    leading, others = findings.leading_metric, findings.segment_metrics
    whole = findings.overall.by_label[label].metrics[leading]
    found = {condition: own.by_label[label].metrics for condition, own in segments.items()}
    ends = {
        condition: [own.get(f"{leading}{bound}", own[leading]) for bound in ("", "_low", "_high")]
        for condition, own in found.items()
        if leading in own
    }
    span = min([whole, *map(min, ends.values())]), max([whole, *map(max, ends.values())])

    def cell(metrics: Mapping[str, float], name: str) -> Content:
        if name not in metrics:
            return "\N{EN DASH}"
        is_difference = name.endswith("_difference")
        verdict = _verdict(metrics, leading) if is_difference else None
        colour = verdict.get("class") if isinstance(verdict, Element) and verdict.tag == "strong" else None
        text = number(metrics[name], is_difference)
        return el("strong" if colour else "span", text, class_=colour, title=interval(metrics, name))

    rows = [
        [
            condition[1:] if condition.startswith("=") else el("em", condition.strip().removeprefix("is ")),
            number(segments[condition].rows),
            cell(own, leading),
            whisker(ends[condition][0], ends[condition][1], ends[condition][2], span, whole)
            if condition in ends
            else None,
            *(cell(own, name) for name in others),
        ]
        for condition, own in found.items()
    ]
    return table([column, "Rows", title_of(leading), "Interval", *map(title_of, others)], rows)


def _unseen(findings: Findings) -> Content:
    shares, usual, shifted = findings.unseen.shares, findings.unseen.in_validation, findings.unseen.shifted
    if not shares:
        return None
    items = []
    for name, share in shares.items():
        before = el("span", f" against {usual[name]:.1%}", class_="note") if name in usual else None
        marks = [
            el("i", style=f"width:{share:.1%}"),
            el("u", style=f"left:{usual[name]:.1%}") if name in usual else None,
        ]
        line = el("p", el("span", name), el("span", f"{share:.1%}", before))
        items.append(
            el("div", line, el("div", *marks, class_="bar"), class_="bad" if name in shifted else None)
        )
    note = "The share of each column's values that got no id of their own in training"
    note += ", against the share in validation." if usual else "."
    return section("Unseen values", note, el("div", *items, class_="card shares"))
