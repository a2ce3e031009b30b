"""Builds the model that a run starts from: from a model function, from `--init_from`, or from both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reused_ids import ids_reused_since
from ctrforge.data.schema import Schema, Slot
from ctrforge.errors import SettingsError
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.store.bare_model import BareModel
from ctrforge.store.key_layout import share_of_keys_found
from ctrforge.store.model import Model, SavedModel
from ctrforge.store.weights import TableRows, Weights
from trainer.label_weights import parse_loss_weights
from trainer.planning.conversions import check_conversions
from trainer.planning.evicted_rows import without_evicted_rows
from trainer.planning.loss_weights import with_loss_weights
from trainer.planning.model_source import ModelSource
from trainer.planning.targets import with_scaled_targets, with_targets_of
from trainer.planning.warm_start import trained_network
from trainer.settings import TrainSettings

# Enough rows to estimate the share of known keys to two digits.
_BATCHES_SAMPLED = 50


@dataclass(frozen=True)
class InitialModel:
    """The model at a run's first step: its graph, its input columns and any weights to start from."""

    name: str
    graph: Graph
    schema: Schema
    # The model function's arguments. They are empty if the graph comes from a saved model.
    arguments: Mapping[str, Any]
    weights: Weights | None = None
    # By a table's position: the `vectors` that the model function gave it, and the rows that those make.
    vectors: Mapping[int, Any] = field(default_factory=dict)
    given_rows: Mapping[int, TableRows] = field(default_factory=dict)


def initial_model(
    settings: TrainSettings, source: ModelSource, given: Mapping[str, Any], data: Dataset, schema: Schema
) -> InitialModel:
    """Builds the model to train, and checks that a model from --init_from fits the data and settings.

    `given` holds the model arguments that the user set, and `schema` has all the data's columns.
    """
    if settings.init_from is None:
        initial = _declared(source, given, schema)
        if initial.schema.labels_of("regression"):
            graph = with_scaled_targets(initial.graph, initial.schema, data, settings.log_target)
            initial = replace(initial, graph=graph)
        elif settings.log_target:
            raise SettingsError(
                f"--log_target applies to quantities, and {source.name} predicts none. Leave it out."
            )
    else:
        initial = _from_saved(settings, source, given, data, schema)
    check_conversions(initial.graph, initial.schema, data)
    weights = parse_loss_weights(settings.loss_weights)
    return replace(initial, graph=with_loss_weights(initial.graph, initial.schema, weights))


def _from_saved(
    settings: TrainSettings, source: ModelSource, given: Mapping[str, Any], data: Dataset, schema: Schema
) -> InitialModel:
    """Builds the model of --init_from, with its weights."""
    assert settings.init_from is not None
    root = local_path(settings.init_from)
    model = SavedModel.find(root) or BareModel(root, data, [slot.size for slot in schema.slots])
    is_ancestor = model.provenance.fingerprint in data.provenance.lineage
    if not is_ancestor:
        model.provenance.check_same(data.provenance, f"the model in {root}", str(data.source))
    shared = [label for label in model.schema.labels if label in schema.labels]
    ours, theirs = (each.with_labels(shared) if shared else each for each in (schema, model.schema))
    if (ours.task, ours.regression_labels) != (theirs.task, theirs.regression_labels):
        raise SettingsError(
            f"the model in {root} is for a {model.schema.task} task, and this run for a {schema.task} one. "
            "Give the data and the flags that it was trained with."
        )
    if settings.log_target and not any(getattr(node.layer, "log", False) for node in model.graph.losses):
        raise SettingsError(f"the model in {root} was trained without --log_target. Leave it out.")
    if isinstance(model, BareModel):
        if settings.continues_in_place:
            raise SettingsError(
                f"the new model would overwrite HugeCTR's files in {root}. Use another --model_dir."
            )
        model_schema = model.graph.data.bind_columns(schema, str(data.source))
        weights = model.weights_with_offsets(
            [[slot.size for slot in group] for group in model_schema.sparse], model_schema.offsets
        )
    else:
        schema, model_schema = _with_saved_sizes(
            schema, model.schema, bool(settings.slot_size_array), is_ancestor
        )
        weights = _with_shifted_keys(model.weights(mapped=True), model.schema, model_schema)
        reused = ids_reused_since(model.provenance.fingerprint, data)
        weights = without_evicted_rows(weights, model_schema, reused)
    network, weights = trained_network(model, weights, data.negative_rate)
    tables = map(_resized, model.graph.tables, model_schema.sparse) if is_ancestor else model.graph.tables
    graph = Graph(model.graph.data.with_list_lengths(model_schema), [*tables, *network.nodes])
    initial = InitialModel(model.files.name, graph.with_explicit_reuse(), model_schema, {}, weights)

    if settings.model is not None or given:
        declared = _declared(source, given, schema)
        if _layout(declared) != _layout(initial):
            raise SettingsError(
                f"{source.name} has other weights or columns than the model in {root}. "
                "Give the arguments that it was trained with, or leave --model and its arguments out."
            )
        initial = replace(declared, graph=with_targets_of(declared.graph, model.graph), weights=weights)
    elif is_ancestor:
        _warn_of_new_frozen_ids(model, model_schema, data)
    found = share_of_keys_found(weights, data, model_schema, _BATCHES_SAMPLED)
    log.info(f"starting from {root}, which knows {found:.1%} of the keys in the first training rows")
    return initial


def _warn_of_new_frozen_ids(model: Model, schema: Schema, data: Dataset) -> None:
    """Warns of the ids that a frozen table has gained in `schema`, for which the model has no vectors."""
    frozen = {
        new.vocabulary: (old, new)
        for table, before, after in zip(model.graph.tables, model.schema.sparse, schema.sparse, strict=True)
        for old, new in zip(before, after, strict=True)
        if not table.layer.trainable
    }
    reused = ids_reused_since(model.provenance.fingerprint, data) if frozen else {}
    for name, (old, new) in frozen.items():
        if count := new.size - old.size + np.count_nonzero(reused.get(new.name, np.empty(0)) < old.size):
            log.warning(
                f"the table of {name} is frozen, so its new ids get random vectors and never learn: "
                f"{count:,} of {new.size:,} ids. To give them theirs, pass --model again with its arguments, "
                "such as --vectors."
            )


def _declared(source: ModelSource, given: Mapping[str, Any], schema: Schema) -> InitialModel:
    """Calls the model function, and returns its model without weights."""
    arguments = source.arguments(given)
    declared = source.declare(schema, arguments)
    return InitialModel(source.name, declared.graph, declared.schema, arguments, vectors=declared.vectors)


def _with_saved_sizes(
    schema: Schema, saved: Schema, sizes_were_given: bool, may_grow: bool
) -> tuple[Schema, Schema]:
    """Returns the data's schema and the saved model's, with the model's slot sizes and the data's lists.

    With `may_grow`, a slot takes the data's size where that is the larger.
    """
    sizes = {slot.name: slot.size for slot in saved.slots}
    if may_grow:
        sizes = {slot.name: max(slot.size, sizes.get(slot.name, 0)) for slot in schema.slots}
    slots = {slot.name: replace(slot, size=sizes.get(slot.name, slot.size)) for slot in schema.slots}
    if sizes_were_given and tuple(slots.values()) != schema.slots:
        raise SettingsError("--slot_size_array differs from the sizes of --init_from's model. Leave it out.")
    groups = tuple(tuple(_as_in_data(slot, slots.get(slot.name, slot)) for slot in g) for g in saved.sparse)
    model_schema = replace(saved, sparse=groups, key_limit=schema.key_limit, topk=schema.topk)
    return replace(schema, sparse=(tuple(slots.values()),)), model_schema


def _as_in_data(saved: Slot, column: Slot) -> Slot:
    """Returns a saved model's slot with the size of the data's column and, if it pools, its longest list."""
    if saved.position is not None:
        return replace(saved, size=column.size)
    return replace(column, ids_of=saved.ids_of)


def _with_shifted_keys(weights: Weights, old: Schema, new: Schema) -> Weights:
    """Renumbers the embedding keys from the `old` schema's slot offsets to the `new` one's.

    A slot that has grown moves the keys of all later ones.
    """
    tables = []
    for rows, before, after in zip(weights.tables, old.offsets, new.offsets, strict=True):
        if before != after:
            slots = np.searchsorted(before, rows.keys, "right") - 1
            rows = replace(rows, keys=rows.keys + np.subtract(after, before)[slots])
        tables.append(rows)
    return replace(weights, tables=tables)


def _resized(table: Node[Embedding], slots: Sequence[Slot]) -> Node[Embedding]:
    """Returns an embedding table with the sizes of `slots`, if the table states its slot sizes."""
    sizes = tuple(slot.size for slot in slots) if table.layer.slot_sizes else ()
    return replace(table, layer=replace(table.layer, slot_sizes=sizes))


def _layout(initial: InitialModel) -> list[object]:
    """The weight shapes and columns that must be equal for two models to share weights."""
    graph = initial.graph
    shapes = [(node.layer.type, weight.shape) for node in graph.nodes for weight in graph.weights(node)]
    tables = [(node.layer.width, node.layer.shard_by) for node in graph.tables]
    return [shapes, tables, initial.schema]
