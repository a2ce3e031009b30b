"""Draws a model's graph as boxes in rows, from its inputs down to its losses."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.base import Shape
from ctrforge.graph.layers.elementwise import Dropout
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.layers.losses import Loss
from ctrforge.graph.layers.routing import Slice
from inference.report.markup import el

# Sizes in pixels.
_LETTER_WIDTH = 6.7
_LINE_HEIGHT = 17
_PADDING = 9
_BOX_GAP = 16
_ROW_GAP = 34
# How many times the layout goes over the rows.
_SWEEPS = 8


@dataclass(eq=False)
class _Box:
    """A box of the diagram, which lists consecutive layers, one on each line.

    A box without lines is invisible, and keeps room where an edge crosses a row.
    """

    # Each layer's name and detail.
    lines: list[tuple[str, str]]
    # The boxes whose outputs this box reads. `below` are those that read this one.
    above: list["_Box"]
    # A class of the style sheet.
    kind: str = "layers"
    below: list["_Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0.0

    @property
    def width(self) -> float:
        return max((_LETTER_WIDTH * (len(a + b) + 2) + 2 * _PADDING for a, b in self.lines), default=0.0)

    @property
    def height(self) -> float:
        return _LINE_HEIGHT * len(self.lines) + _PADDING


def _format_shape(shape: Shape) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(map(str, shape[1:] if shape[0] == 1 else shape))


def _make_boxes(graph: Graph, schema: Schema) -> list[_Box]:
    """Makes the boxes of a graph's inputs and layers, each after the boxes that it reads."""
    counts = {"continuous": len(schema.dense), "lengths": len(schema.lengths)}
    lines = [(kind, str(count)) for kind, count in counts.items() if count]
    producers = {graph.data.dense: _Box(lines or [("continuous", "0")], [], "data")}
    for source, slots in zip(graph.data.sparse, schema.sparse, strict=True):
        columns = {slot.name for slot in slots}  # the positions of a sequence are one column
        producers[source.name] = _Box([("categorical", str(len(columns)))], [], "data")
    boxes = list(producers.values())
    for node in [*graph.tables, *graph.nodes]:
        layer = node.layer
        above = list(dict.fromkeys(producers[name] for name in node.bottoms if name in producers))
        shapes = [graph.shapes[top] for top in node.tops]
        if isinstance(layer, Slice) and all(shape == graph.shapes[node.bottoms[0]] for shape in shapes):
            producers.update(dict.fromkeys(node.tops, above[0]))  # a mere copy, which is not drawn
            continue
        if isinstance(layer, Loss):
            box = _Box([(layer.type, "")], above, "data")
        elif isinstance(layer, Embedding):
            box = _Box([("Embedding", _format_shape(shapes[0]))], above, "table")
        elif node.output:
            box = _Box([(f"output {node.output}", _format_shape(shapes[0]))], above, "data")
        elif isinstance(layer, Dropout):
            box = _Box([(layer.type, f"{layer.dropout_rate:.0%}")], above)
        else:
            box = _Box([(layer.type, ", ".join(map(_format_shape, shapes)))], above)
        boxes.append(box)
        producers.update(dict.fromkeys(node.tops, box))
    return _merge_chains(boxes)


def _merge_chains(boxes: list[_Box]) -> list[_Box]:
    """Merges each chain of layers without a branch into one box, and drops inputs that nothing reads."""
    readers = Counter(other for box in boxes for other in box.above)
    joined: dict[_Box, _Box] = {}
    for box in boxes:
        is_only_reader = len(box.above) == 1 and readers[box.above[0]] == 1
        box.above = [joined[other] for other in box.above]
        if is_only_reader and box.kind == box.above[0].kind == "layers":
            box.above[0].lines += box.lines
            joined[box] = box.above[0]
        elif box.above or readers[box]:
            joined[box] = box
    return list(dict.fromkeys(joined.values()))


def _assign_rows(boxes: list[_Box]) -> list[list[_Box]]:
    """Puts each box in the row below all that it reads, with invisible boxes where edges cross rows."""
    for box in boxes:
        box.row = max((other.row + 1 for other in box.above), default=0)
    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    for box in boxes:
        for position, other in enumerate(box.above):
            for row in range(other.row + 1, box.row):
                # Edges from one box share their way down.
                crossing = next((lower for lower in other.below if not lower.lines), None)
                if crossing is None:
                    crossing = _Box([], [other], row=row)
                    other.below.append(crossing)
                    rows[row].append(crossing)
                other = crossing
            box.above[position] = other
            other.below.append(box)
        rows[box.row].append(box)
    return [rows[row] for row in sorted(rows)]


def _assign_x(rows: list[list[_Box]]) -> None:
    """Sets each box's x near the mean of its neighbours', going down and up the rows in turn."""
    for sweep in range(_SWEEPS + 1):
        is_upward = sweep % 2 == 1
        for row in reversed(rows) if is_upward else rows:
            for box in row:
                neighbours = box.below if is_upward else box.above
                if sweep == _SWEEPS:
                    neighbours = box.above + box.below
                if neighbours:
                    box.x = _mean([other.x for other in neighbours])
            row.sort(key=lambda box: box.x)
            _remove_overlaps(row)


def _remove_overlaps(row: list[_Box]) -> None:
    """Moves overlapping boxes of a row apart, keeping the mean x of each cluster of them."""
    starts = []
    left = 0.0
    for box in row:
        starts.append(left + box.width / 2)
        left += box.width + _BOX_GAP
    clusters: list[list[float]] = []
    for box, start in zip(row, starts, strict=True):
        clusters.append([box.x - start])
        while len(clusters) > 1 and _mean(clusters[-2]) > _mean(clusters[-1]):
            clusters[-2:] = [clusters[-2] + clusters[-1]]
    shifts = (_mean(cluster) for cluster in clusters for _ in cluster)
    for box, start, shift in zip(row, starts, shifts, strict=True):
        box.x = start + shift


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def diagram(graph: Graph, schema: Schema) -> Element:
    """Draws a model's graph as SVG."""
    rows = _assign_rows(_make_boxes(graph, schema))
    _assign_x(rows)
    boxes = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in boxes) - 2
    width = max(box.x + box.width / 2 for box in boxes) - left + 2
    edges, shapes = [], []
    top = 2.0
    for row in rows:
        height = max(box.height for box in row)
        for box in row:
            middle = top - _ROW_GAP / 2
            for x in (other.x for other in box.above):
                edges.append(
                    f"M{x:.1f} {top - _ROW_GAP}C{x:.1f} {middle} {box.x:.1f} {middle} {box.x:.1f} {top}"
                )
            start = top + (0 if box.above else height / 2)
            end = top + (height if box.below else height / 2)
            edges.append(f"M{box.x:.1f} {start}V{end}")
            if box.lines:
                shapes.append(_draw_box(box, top + (height - box.height) / 2))
        top += height + _ROW_GAP
    return el(
        "svg",
        el("path", d="".join(edges), class_="edge"),
        *shapes,
        viewBox=f"{left:.1f} 0 {width:.1f} {top - _ROW_GAP + 2}",
        style=f"max-width:{width:.0f}px;min-width:{0.7 * width:.0f}px",
        class_="diagram",
        role="img",
        aria_label="The model's graph",
    )


def _draw_box(box: _Box, top: float) -> Element:
    left = box.x - box.width / 2
    parts = [el("rect", x=left, y=top, width=box.width, height=float(box.height), rx=6)]
    for number, (name, detail) in enumerate(box.lines, start=1):
        y = top + _LINE_HEIGHT * number
        parts.append(el("text", name, x=left + _PADDING, y=y, class_="name"))
        parts.append(el("text", detail, x=left + box.width - _PADDING, y=y, text_anchor="end"))
    return el("g", *parts, class_=box.kind)
