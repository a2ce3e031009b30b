"""What a run starts from: a model function, the weights of `--init_from`, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema, Slot
from ctrforge.errors import SettingsError
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.store.bare_model import BareModel
from ctrforge.store.key_layout import share_of_keys_found
from ctrforge.store.model import SavedModel
from ctrforge.store.weights import Weights
from trainer.planning.model_source import ModelSource
from trainer.planning.targets import with_scaled_targets, with_targets_of
from trainer.settings import TrainSettings

# Enough rows for a share to two digits.
_BATCHES_SAMPLED = 50


@dataclass(frozen=True)
class InitialModel:
    name: str
    graph: Graph
    schema: Schema
    # The model function's, if there is one.
    arguments: Mapping[str, Any]
    weights: Weights | None = None


def initial_model(
    settings: TrainSettings, source: ModelSource, given: Mapping[str, Any], data: Dataset, schema: Schema
) -> InitialModel:
    """`given` are the model arguments that the user set, and `schema` has all the data's columns."""
    if settings.init_from is None:
        start = _declared(source, given, schema)
        if schema.task != "regression":
            return start
        return replace(start, graph=with_scaled_targets(start.graph, start.schema, data, settings.log_target))
    root = local_path(settings.init_from)
    model = SavedModel.find(root) or BareModel(root, data, [slot.size for slot in schema.slots])
    is_ancestor = model.provenance.fingerprint in data.provenance.ancestors
    if not is_ancestor:
        model.provenance.check_same(data.provenance, f"the model in {root}", str(data.source))
    if model.schema.task != schema.task:
        raise SettingsError(
            f"the model in {root} is for a {model.schema.task} task, and this run for a {schema.task} one. "
            "Give the data and the flags that it was trained with."
        )
    if settings.log_target and not all(getattr(node.layer, "log", False) for node in model.graph.losses):
        raise SettingsError(f"the model in {root} was trained without --log_target. Leave it out.")
    if isinstance(model, BareModel):
        if settings.continues_in_place:
            raise SettingsError(
                f"the new model would overwrite HugeCTR's files in {root}. Use another --model_dir."
            )
        fed = model.graph.data.bind_columns(schema, str(data.source))
        weights = model.weights_with_offsets(
            [[slot.size for slot in group] for group in fed.sparse], fed.offsets
        )
    else:
        schema, fed = _with_saved_sizes(schema, model.schema, bool(settings.slot_size_array), is_ancestor)
        weights = _with_shifted_keys(model.weights(mapped=True), model.schema, fed)
    tables = map(_resized, model.graph.tables, fed.sparse) if is_ancestor else model.graph.tables
    graph = Graph(model.graph.data.with_list_lengths(fed), [*tables, *model.graph.nodes])
    start = InitialModel(model.files.name, graph.with_explicit_reuse(), fed, {}, weights)

    if settings.model is not None or given:
        declared = _declared(source, given, schema)
        if _layout(declared) != _layout(start):
            raise SettingsError(
                f"{source.name} has other weights or columns than the model in {root}. "
                "Give the arguments that it "
                "was trained with, or leave --model and its arguments out."
            )
        start = replace(declared, graph=with_targets_of(declared.graph, model.graph), weights=weights)
    found = share_of_keys_found(weights, data, fed, _BATCHES_SAMPLED)
    log.info(f"starting from {root}, which knows {found:.1%} of the keys in the first training rows")
    return start


def _declared(source: ModelSource, given: Mapping[str, Any], schema: Schema) -> InitialModel:
    arguments = source.arguments(given)
    declared = source.declare(schema, arguments)
    return InitialModel(source.name, declared.graph, declared.schema, arguments)


def _with_saved_sizes(
    schema: Schema, saved: Schema, sizes_were_given: bool, may_grow: bool
) -> tuple[Schema, Schema]:
    """The data's schema and the model's, both with the model's slot sizes and the data's list lengths."""
    sizes = {slot.name: slot.size for slot in saved.slots}
    if may_grow:
        sizes = {slot.name: max(slot.size, sizes.get(slot.name, 0)) for slot in schema.slots}
    slots = {slot.name: replace(slot, size=sizes.get(slot.name, slot.size)) for slot in schema.slots}
    if sizes_were_given and tuple(slots.values()) != schema.slots:
        raise SettingsError("--slot_size_array differs from the sizes of --init_from's model. Leave it out.")
    groups = tuple(tuple(slots.get(slot.name, slot) for slot in group) for group in saved.sparse)
    fed = replace(saved, sparse=groups, key_limit=schema.key_limit, topk=schema.topk)
    return replace(schema, sparse=(tuple(slots.values()),)), fed


def _with_shifted_keys(weights: Weights, old: Schema, new: Schema) -> Weights:
    """A slot that has grown moves the keys of all later ones."""
    tables = []
    for rows, before, after in zip(weights.tables, old.offsets, new.offsets, strict=True):
        if before != after:
            slots = np.searchsorted(before, rows.keys, "right") - 1
            rows = replace(rows, keys=rows.keys + np.subtract(after, before)[slots])
        tables.append(rows)
    return replace(weights, tables=tables)


def _resized(table: Node[Embedding], slots: Sequence[Slot]) -> Node[Embedding]:
    sizes = tuple(slot.size for slot in slots) if table.layer.slot_sizes else ()
    return replace(table, layer=replace(table.layer, slot_sizes=sizes))


def _layout(start: InitialModel) -> list[object]:
    graph = start.graph
    shapes = [(node.layer.type, weight.shape) for node in graph.nodes for weight in graph.weights(node)]
    tables = [(node.layer.width, node.layer.shard_by) for node in graph.tables]
    return [shapes, tables, start.schema]
