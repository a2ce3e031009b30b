"""Gives a script the values that a batch has inside its model."""

from pathlib import Path

import numpy as np

from ctrforge.compat.errors import ScriptError
from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.forward import scores
from ctrforge.engines.embedded.reference.backend import ReferenceBackend
from ctrforge.engines.embedded.reference.embedder import ReferenceEmbedder
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import StepOptions
from ctrforge.errors import suggestion
from ctrforge.io import mirror
from ctrforge.io.paths import writing


def tensor_values(state: State, batch: Batch, name: str, as_scores: bool) -> np.ndarray:
    """Computes one tensor for a batch, in evaluation mode.

    With `as_scores`, a logit becomes its probability, because HugeCTR's binary loss overwrites it so.
    """
    # The tuned path fuses layers and reuses their buffers, so the reference path runs the batch again.
    backend = ReferenceBackend(state, StepOptions())
    embedded = backend.embedding_buffers(len(batch), training=False)
    for node, table, keys, pooled in zip(
        state.graph.tables, state.tables, batch.sparse, embedded, strict=True
    ):
        ReferenceEmbedder(state, table, node.layer).read(keys, pooled.view(-1, node.layer.width), False)
    values = backend.tensors(backend.stage(batch), embedded)
    if name not in values:
        raise ScriptError(f"the model has no dense tensor {name!r}.{suggestion(name, values)}")
    tensor = values[name]
    for loss in state.graph.losses:
        if name == loss.name:
            tensor = tensor.mean().reshape(1, 1)
        elif as_scores and name == loss.bottoms[0] and loss.layer.type == "BinaryCrossEntropyLoss":
            tensor = scores(loss.layer, tensor)
    return np.array(tensor.cpu().numpy(), np.float32)


def append_values(file: Path, values: np.ndarray) -> None:
    """Appends numbers to a text file as HugeCTR does: to six digits, and with a space after each."""
    with writing(file):
        with open(mirror.fetch(file), "a", encoding="ascii") as stream:
            stream.write("".join(f"{value:g} " for value in values.reshape(-1).tolist()))
        mirror.publish(file)
