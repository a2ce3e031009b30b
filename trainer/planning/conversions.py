"""Warns if the gaps in a conversion label don't suit ESMM's loss."""

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.losses import EntireSpaceLoss
from ctrforge.log import log


def check_conversions(graph: Graph, schema: Schema, data: Dataset) -> None:
    """Warns unless the conversion of each `entire_space_loss` is known on just the clicked rows."""
    labels = iter(schema.labels)
    for node in graph.losses:
        own = [next(labels) for _ in node.layer.label_weights]
        if not isinstance(node.layer, EntireSpaceLoss):
            continue
        click, conversion = own
        gaps = data.missing_labels.get(conversion, {})
        if "known_after" not in gaps:
            log.warning(
                f"the model's score for {conversion!r} is a probability given {click!r}, but the data also "
                f"has {conversion!r} where {click!r} is 0, so its metrics will mislead. Leave it blank on "
                "those rows, or pass --model esmm, which suits its scores to the data."
            )
        elif gaps["known_after"] != click or gaps["unexplained"]:
            log.warning(
                f"{conversion!r} is missing in some rows in which {click!r} is 1. ESMM's loss leaves those "
                f"out but counts all other blanks as 0, so the scores for {conversion!r} will be too low if "
                "those rows may yet convert. Train only on days whose conversions are complete, or use mmoe."
            )
