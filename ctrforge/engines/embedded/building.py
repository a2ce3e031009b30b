"""Builds the state of a model for training or for scoring, before any weights are drawn or loaded."""

from collections.abc import Sequence

import torch

from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.precision import Precision
from ctrforge.engines.embedded.state import State, TableSpec
from ctrforge.engines.embedded.tables.direct import SlotRanges
from ctrforge.engines.interface import TrainConfig
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.optimizer import Optimizer


def table_optimizer(layer: Embedding, optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer of one table in a job that has this optimizer."""
    # Plain SGD keeps no state or average for a frozen table, and never moves a row without a gradient.
    return optimizer if layer.trainable else Optimizer("sgd")


def training_state(
    graph: Graph,
    schema: Schema,
    training: TrainConfig,
    device: torch.device,
    communicator: Communicator,
    slots: Sequence[SlotRanges] | None,
) -> State:
    """Returns a state for training. With `slots`, its tables reserve a row for every key."""
    sizes = training.table_sizes(graph, schema, communicator.size)
    by_table: Sequence[SlotRanges | None] = slots or [None] * len(sizes)
    tables = [
        TableSpec(
            table_optimizer(node.layer, training.optimizer), size.capacity, ranges, training.embedding_init
        )
        for node, size, ranges in zip(graph.tables, sizes, by_table, strict=True)
    ]
    state = State(graph, training.optimizer, training.seed, device, tables, communicator=communicator)
    state.precision = Precision(training.precision, training.loss_scale, device)
    return state


def scoring_state(
    graph: Graph,
    schema: Schema,
    device: torch.device,
    communicator: Communicator,
    slots: Sequence[SlotRanges] | None,
) -> State:
    """Returns a state for scoring, with its tables in memory. With `slots`, they have a row for every key."""
    optimizer = Optimizer("sgd")  # it keeps nothing beside the weights
    tables = [TableSpec(optimizer, None, ranges, initial_limit=0.0) for ranges in slots or ()]
    # With fixed offsets a key may occur in several slots, so its slot can't decide its rank.
    by_key = schema.fixed_offsets is not None
    return State(graph, optimizer, 0, device, tables, communicator=communicator, by_key=by_key)
