"""A model's graph as boxes in rows, from its inputs down to its losses."""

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

_LETTER, _LINE, _PADDING, _GAP, _ROW_GAP = 6.7, 17, 9, 16, 34
_SWEEPS = 8


@dataclass(eq=False)
class _Box:
    """A run of layers, one a line. Without lines, it is the place where an edge crosses a row."""

    lines: list[tuple[str, str]]
    above: list["_Box"]
    kind: str = "layers"
    below: list["_Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0.0

    @property
    def width(self) -> float:
        return max((_LETTER * (len(a + b) + 2) + 2 * _PADDING for a, b in self.lines), default=0.0)

    @property
    def height(self) -> float:
        return _LINE * len(self.lines) + _PADDING


def _size(shape: Shape) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(map(str, shape[1:] if shape[0] == 1 else shape))


def _boxes(graph: Graph, schema: Schema) -> list[_Box]:
    makers = {graph.data.dense: _Box([("continuous", str(len(schema.dense)))], [], "data")}
    for source in graph.data.sparse:
        makers[source.name] = _Box([("categorical", str(len(source.max_keys)))], [], "data")
    boxes = list(makers.values())
    for node in [*graph.tables, *graph.nodes]:
        layer, above = (
            node.layer,
            list(dict.fromkeys(makers[name] for name in node.bottoms if name in makers)),
        )
        shapes = [graph.shapes[top] for top in node.tops]
        if isinstance(layer, Slice) and all(shape == graph.shapes[node.bottoms[0]] for shape in shapes):
            makers.update(dict.fromkeys(node.tops, above[0]))  # only the copies that HugeCTR needs
            continue
        if isinstance(layer, Embedding | Loss):
            is_loss = isinstance(layer, Loss)
            line = (layer.type, "") if is_loss else ("Embedding", _size(shapes[0]))
            box = _Box([line], above, "data" if is_loss else "table")
        else:
            detail = (
                f"{layer.dropout_rate:.0%}" if isinstance(layer, Dropout) else ", ".join(map(_size, shapes))
            )
            box = _Box([(layer.type, detail)], above)
        boxes.append(box)
        makers.update(dict.fromkeys(node.tops, box))
    return _with_runs_joined(boxes)


def _with_runs_joined(boxes: list[_Box]) -> list[_Box]:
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


def _in_rows(boxes: list[_Box]) -> list[list[_Box]]:
    for box in boxes:
        box.row = max((other.row + 1 for other in box.above), default=0)
    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    for box in boxes:
        for position, other in enumerate(box.above):
            for row in range(other.row + 1, box.row):
                # Edges from one box share their way down.
                crossing = next((own for own in other.below if not own.lines), None)
                if crossing is None:
                    other.below.append(crossing := _Box([], [other], row=row))
                    rows[row].append(crossing)
                other = crossing
            box.above[position] = other
            other.below.append(box)
        rows[box.row].append(box)
    return [rows[row] for row in sorted(rows)]


def _place(rows: list[list[_Box]]) -> None:
    """Moves each box towards its neighbours, downwards and upwards in turn."""
    for sweep in range(_SWEEPS + 1):
        for row in rows[:: -1 if sweep % 2 else 1]:
            for box in row:
                if near := (box.below if sweep % 2 else box.above) + (box.below if sweep == _SWEEPS else []):
                    box.x = sum(other.x for other in near) / len(near)
            row.sort(key=lambda box: box.x)
            _spread(row)


def _spread(row: list[_Box]) -> None:
    """Boxes that would overlap move apart, around the middle of where they wanted to be."""
    starts, left = [], 0.0
    for box in row:
        starts.append(left + box.width / 2)
        left += box.width + _GAP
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
    rows = _in_rows(_boxes(graph, schema))
    _place(rows)
    everything = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in everything) - 2
    width = max(box.x + box.width / 2 for box in everything) - left + 2
    edges, shapes, top = [], [], 2.0
    for row in rows:
        height = max(box.height for box in row)
        for box in row:
            start, middle = top + (height - box.height) / 2, top - _ROW_GAP / 2
            for x in (other.x for other in box.above):
                edges.append(
                    f"M{x:.1f} {top - _ROW_GAP}C{x:.1f} {middle} {box.x:.1f} {middle} {box.x:.1f} {top}"
                )
            ends = top + (0 if box.above else height / 2), top + (height if box.below else height / 2)
            edges.append(f"M{box.x:.1f} {ends[0]}V{ends[1]}")
            shapes += [_drawn(box, start)] if box.lines else []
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


def _drawn(box: _Box, top: float) -> Element:
    left = box.x - box.width / 2
    parts = [el("rect", x=left, y=top, width=box.width, height=float(box.height), rx=6)]
    for number, (name, detail) in enumerate(box.lines, start=1):
        y = top + _LINE * number
        parts.append(el("text", name, x=left + _PADDING, y=y, class_="name"))
        parts.append(el("text", detail, x=left + box.width - _PADDING, y=y, text_anchor="end"))
    return el("g", *parts, class_=box.kind)
