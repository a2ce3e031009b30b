"""Scoring on the embedded engine."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from ctrforge.data.batch import Batch, rebatched
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.building import scoring_state
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.distributed import batches
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.files import load_weights
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.requirements import check_triton
from ctrforge.engines.embedded.self_check.verdict import check_scoring, holds_all_keys
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.direct import SlotRanges
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.metrics.stream import Scored
from ctrforge.store.weights import Weights


def scored_rows(network: Network, reader: Reader, batch_size: int, max_rows: int | None) -> Iterator[Scored]:
    """Yields the labels and predictions of a reader's rows, in order. Only rank 0 gets any."""
    communicator = network.state.communicator
    if isinstance(communicator, ProcessGroup):
        return batches.score_on_all_ranks(communicator, network.scores, reader, batch_size, max_rows)
    return network.score(reader.once(batch_size, max_rows and max_rows // batch_size))


class EmbeddedScorer(Scorer):
    """A `Scorer` that runs a saved model on the embedded engine."""

    def __init__(self, network: Network, schema: Schema) -> None:
        self._network = network
        self.schema = schema

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        return scored_rows(
            self._network, Reader(data, self.schema), batch_size, max_batches and max_batches * batch_size
        )

    def score_tables(self, tables: Iterable[pa.Table], source: str, batch_size: int) -> Iterator[Scored]:
        # Whoever made the tables has refused any label that must not be missing.
        schema = replace(self.schema, allows_missing_labels=True)

        def decoded() -> Iterator[Batch]:
            first = 1
            for table in tables:
                yield decode(table, schema, Origin(source, first))
                first += len(table)

        return self._network.score(rebatched(decoded(), batch_size))


def load_scorer(
    graph: Graph,
    schema: Schema,
    weights: Weights,
    device: torch.device,
    communicator: Communicator,
    kernels: str,
) -> EmbeddedScorer:
    """Builds a scorer from saved weights. `kernels` is the value of --kernels.

    The Triton path loads the tables onto the GPUs, and several ranks each load a shard on any path. Otherwise
    the tables are read from their files as needed.
    """
    # The numba kernels skip products with zero, which could hide a weight that is not a number.
    needs_reference = kernels == "reference" or not np.isfinite(weights.dense).all()
    if not needs_reference and _takes_triton(graph, schema, weights, device, communicator, kernels):
        state = scoring_state(graph, schema, device, communicator, SlotRanges.of(schema))
        load_weights(state, weights)
        if holds_all_keys(state, "scoring", is_asked_for=kernels == "triton"):
            return EmbeddedScorer(Network(state, "triton"), schema)
        del state
    if communicator.size == 1:
        state = State.for_scoring(graph, weights, device)
    else:
        state = scoring_state(graph, schema, device, communicator, None)
        load_weights(state, weights)
    return EmbeddedScorer(Network(state, "reference" if needs_reference else None), schema)


def _takes_triton(
    graph: Graph,
    schema: Schema,
    weights: Weights,
    device: torch.device,
    communicator: Communicator,
    kernels: str,
) -> bool:
    """Tells whether scoring takes the Triton path. Unless that was asked for, it must pass its check."""
    has_slot_sizes = schema.fixed_offsets is None
    if kernels == "triton":
        if not has_slot_sizes:
            raise SettingsError(
                "--kernels triton needs a model with a manifest, which gives the slot sizes.",
                "Leave --kernels out.",
            )
        check_triton(device, is_asked_for=True)
        return True
    if device.type != "cuda" or not has_slot_sizes:
        return False
    return check_scoring(graph, schema, weights, device, communicator).kernels == "triton"
