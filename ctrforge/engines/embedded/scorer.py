"""Scoring on the embedded engine."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import torch

from ctrforge.data.batch import Batch, rebatched
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.distributed import batches
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.files import load_weights
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.state import State
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.metrics.stream import Scored
from ctrforge.optimizer import Optimizer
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
    """Builds a scorer from saved weights.

    One rank reads the tables from their files as needed. Several ranks each load a shard into memory.
    """
    if communicator.size == 1:
        state = State.for_scoring(graph, weights, device)
    else:
        # With fixed offsets a key may occur in several slots, so its slot can't decide its rank.
        state = State(
            graph,
            Optimizer("sgd"),
            0,
            device,
            communicator=communicator,
            by_key=schema.fixed_offsets is not None,
        )
        load_weights(state, weights)
    # The numba kernels skip products with zero, which could hide a weight that is not a number.
    needs_reference = kernels == "reference" or not state.dense[0].isfinite().all()
    return EmbeddedScorer(Network(state, "reference" if needs_reference else None), schema)
