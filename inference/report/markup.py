"""The page is built as a tree, so that no text can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from inference.evaluation.findings import printable

Content = Element | str | None


def el(tag: str, *content: Content, **attributes: object) -> Element:
    """`class_="a"` is `class="a"`, and `aria_label` is `aria-label`. None is left out."""
    named = {name.rstrip("_").replace("_", "-"): x for name, x in attributes.items() if x is not None}
    element = Element(tag, {n: f"{x:.1f}" if isinstance(x, float) else str(x) for n, x in named.items()})
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif item and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(item)
        elif item:
            element.text = (element.text or "") + printable(item)
    return element


def table(head: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """Each row's first cell names it."""
    body = (
        el("tr", el("th", name, scope="row"), *(el("td", cell) for cell in cells)) for name, *cells in rows
    )
    header = el("thead", el("tr", *(el("th", name, scope="col") for name in head)))
    return el("div", el("table", header, el("tbody", *body)), class_="card scroll", tabindex=0)


def section(title: str, note: str | None, *content: Content) -> Element:
    return el("section", el("h2", title), el("p", note, class_="note") if note else None, *content)
