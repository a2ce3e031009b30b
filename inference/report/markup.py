"""Builds HTML and SVG as a tree of elements, so that no text from the data can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from inference.evaluation.result import printable

Content = Element | str | None


def el(tag: str, *content: Content, **attributes: object) -> Element:
    """Makes an element with the given children, text and attributes, leaving out any that are None.

    The keyword `class_` gives the attribute `class`, and `aria_label` gives `aria-label`.
    """
    element = Element(tag)
    for keyword, value in attributes.items():
        if value is not None:
            name = keyword.rstrip("_").replace("_", "-")
            element.set(name, f"{value:.1f}" if isinstance(value, float) else str(value))
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif item and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(item)
        elif item:
            element.text = (element.text or "") + printable(item)
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """Makes a table that scrolls sideways. The first cell of each row is that row's heading."""
    body = (
        el("tr", el("th", name, scope="row"), *(el("td", cell) for cell in cells)) for name, *cells in rows
    )
    header = el("thead", el("tr", *(el("th", name, scope="col") for name in headings)))
    return el("div", el("table", header, el("tbody", *body)), class_="card scroll", tabindex=0)


def section(title: str, note: str | None, *content: Content) -> Element:
    """Makes a section of the page, with a heading and an optional note under the heading."""
    return el("section", el("h2", title), el("p", note, class_="note") if note else None, *content)
