"""Refuses, before HugeCTR starts, what it would abort on or silently get wrong."""

import math
import re

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines.hugectr.lowering import reports_log_loss
from ctrforge.engines.hugectr.rewriting import learned_tensors, pruned
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import DataError, GraphError, ModelError, SettingsError, listing
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers.attention import MultiHeadAttention, SequenceMask
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.crossing import Interaction
from ctrforge.graph.layers.elementwise import ReduceMean, ReduceSum, Softmax
from ctrforge.graph.sizing import rows_on_fullest_gpu
from ctrforge.graph.summary import activation_bytes, bytes_text, dense_bytes
from ctrforge.log import log
from ctrforge.optimizer import Optimizer
from ctrforge.store.model import Model

_OTHER_ENGINE = "Use --engine embedded."
# Interaction and the masked softmax have a block for each row on a CUDA grid's third axis, which ends here.
_MAX_GRID_ROWS = 65_535
# The backward kernel of a sum or mean over the last of three axes has no bounds check.
_THREADS_PER_BLOCK = 256


def _cant_run(node: Node[Layer], reason: str) -> GraphError:
    return GraphError(f"HugeCTR can't run {node.layer.type} ({node.name}): {reason}. {_OTHER_ENGINE}")


def check_graph(graph: Graph) -> None:
    """Refuses a graph with a layer that HugeCTR can't run, unless only a named output needs that layer."""
    graph = pruned(graph)
    for node in graph.nodes:
        if node.weights_of:
            raise _cant_run(
                node, f"it shares the weights of {node.weights_of}, and there each layer has its own"
            )
        if objection := node.layer.hugectr_objection(*graph.input_shapes(node)):
            raise _cant_run(node, objection)
    if not graph.tables or not graph.dense_parameter_count:
        raise GraphError(f"HugeCTR needs an embedding and a dense layer with weights. {_OTHER_ENGINE}")


def check_whole_attention(graph: Graph) -> None:
    """Refuses the steps into which release 23.08 cuts attention, which later releases lack."""
    for node in pruned(graph).nodes:
        if isinstance(node.layer, MultiHeadAttention) and node.layer.form(len(node.bottoms)) != "whole":
            raise _cant_run(node, "this form of it ended with release 23.08")


def check_settings(settings: EngineSettings) -> None:
    """Refuses engine flags that only the embedded engine has."""
    is_given = {
        "--device cpu": settings.device == "cpu",
        "--kernels": settings.kernels != "auto",
        "--threads": settings.threads,
    }
    flags = [flag for flag in is_given if is_given[flag]]
    if flags:
        raise SettingsError(f"{flags[0]} applies to the embedded engine only.", _OTHER_ENGINE)


def check_choices(shuffle: bool | None, precision: str, compression: str) -> None:
    """Refuses the shuffling, precisions and gradient compression that HugeCTR lacks."""
    if shuffle:
        raise SettingsError(
            "HugeCTR's reader can't shuffle. Leave --shuffle out; preprocessing mixes the rows."
        )
    if precision not in ("fp32", "tf32"):
        raise SettingsError(
            f"the HugeCTR engine has no --precision {precision}. Use tf32, or --engine embedded."
        )
    if compression != "none":
        raise SettingsError(f"HugeCTR has no --compression. {_OTHER_ENGINE}")


def check_optimizer(optimizer: Optimizer) -> None:
    """Refuses optimizer settings that would give NaN on HugeCTR."""
    divisor = {"adam": "beta1", "momentum": "momentum"}.get(optimizer.kind)
    if divisor and optimizer.update_type == "global" and getattr(optimizer, divisor) == 0:
        raise SettingsError(
            f"HugeCTR's global update divides by --{divisor}, so 0 would turn the embeddings into NaN. "
            f"Raise --{divisor}, or add --update_type local."
        )


def _masks_and_lengths(node: Node[Layer]) -> tuple[str, ...]:
    """The inputs for which the node's backward pass writes no gradient."""
    first = {SequenceMask: 0, Softmax: 1, MultiHeadAttention: 3}.get(type(node.layer))
    return () if first is None else node.bottoms[first:]


def _check_gradients(graph: Graph, rows_per_gpu: int) -> None:
    """Refuses, or warns of, layers whose backward pass would go wrong on HugeCTR."""
    read = {name for node in graph.nodes for name in node.bottoms} | {node.name for node in graph.losses}
    learned = learned_tensors(graph)
    for node in [*graph.tables, *graph.nodes]:
        if unread := [top for top in node.tops if top not in read]:
            raise GraphError(
                f"no loss depends on {unread[0]}, and HugeCTR would take its values for its gradient. "
                "Remove that layer, or use --engine embedded."
            )
        if constants := [name for name in _masks_and_lengths(node) if name in learned]:
            raise _cant_run(node, f"it would leave the values of {constants[0]} in place of their gradient")
        is_masked = isinstance(node.layer, Softmax | MultiHeadAttention) and _masks_and_lengths(node)
        if (is_masked or isinstance(node.layer, Interaction)) and rows_per_gpu > _MAX_GRID_ROWS:
            raise SettingsError(
                f"HugeCTR's {node.layer.type} layer trains on at most {_MAX_GRID_ROWS:,} rows on each GPU, "
                f"not {rows_per_gpu:,}. Lower the batch size, or use --engine embedded."
            )
        is_over_vectors = isinstance(node.layer, ReduceSum | ReduceMean) and node.layer.axis == 2
        if is_over_vectors and rows_per_gpu * math.prod(graph.input_shapes(node)[0]) % _THREADS_PER_BLOCK:
            log.warning(
                f"at this batch size, HugeCTR's {node.layer.type} ({node.name}) writes past the end of its "
                f"gradient. Make the rows on each GPU a multiple of {_THREADS_PER_BLOCK}."
            )


def check_training(graph: Graph, schema: Schema, training: TrainConfig, gpus: int) -> None:
    """Makes every check for a training run, and warns of layers that HugeCTR trains differently."""
    check_graph(graph)
    graph = pruned(graph)
    check_choices(training.shuffle, training.precision, training.compression)
    check_optimizer(training.optimizer)
    _check_gradients(graph, training.batch_size // gpus)
    metrics = ("auc", "logloss") if reports_log_loss(graph) else ("auc",)
    weight = training.train.weight or training.valid.weight
    missing = [
        name
        for name in schema.labels
        if name in {*training.train.missing_labels, *training.valid.missing_labels}
    ]
    is_asked_for = {
        f"row weights, and the data was preprocessed with --weight {weight}": weight,
        f"missing labels, and some rows lack {listing(missing)}": missing,
        "weight for a loss, only for the labels of multi_cross_entropy": any(
            node.layer.loss_weight != 1 for node in graph.losses
        ),
        "group AUC, which --group_by asks for": training.valid_groups is not None,
        "--metric logloss for data with --negative_rate, as it validates on uncorrected scores": (
            training.metric == "logloss" and training.train.negative_rate != 1
        ),
        "--negative_samples, as its reader only repeats the files": training.negatives,
        "--accumulate_batches": training.accumulation > 1,
        "--embedding_l2, as its regularizers reach only the dense weights": training.optimizer.embedding_l2,
        "--weight_decay, only the penalty of a loss's `l2` argument": training.optimizer.weight_decay,
        "--ema_decay, as it keeps no average of the weights": training.optimizer.ema_decay,
        "--embedding_init, as its tables choose their own initial values": training.embedding_init
        is not None,
        "--embedding_lr but 0, as its tables are either frozen or share the dense layers' rate": (
            training.embedding_lr not in (None, 0, training.schedule.lr)
        ),
        "--compile": training.compiles,
        "--profile; run the dry run's script under Nsight Systems": training.profiles,
        f"--metric {training.metric} for this model": training.metric not in metrics,
    }
    lacking = [feature for feature in is_asked_for if is_asked_for[feature]]
    if lacking:
        raise SettingsError(f"HugeCTR has no {lacking[0]}. {_OTHER_ENGINE}")
    if len(graph.losses) > 1:
        raise GraphError(
            "with several losses, HugeCTR's validation AUC reads only the first, and past its end. "
            "Join them with multi_cross_entropy, or use --engine embedded."
        )
    for node in graph.nodes:
        if caveat := node.layer.hugectr_caveat(*graph.input_shapes(node)):
            log.warning(f"HugeCTR trains {node.layer.type} ({node.name}) differently: {caveat}.")
    if training.initial and graph.batch_norms:
        log.warning("HugeCTR can't load BatchNorm statistics, so it gathers them afresh.")
    _check_capacity(graph, schema, training, gpus)


def _check_capacity(graph: Graph, schema: Schema, training: TrainConfig, gpus: int) -> None:
    """Refuses a table that the data's keys could overflow, because HugeCTR aborts when a table is full."""
    sizes = training.table_sizes(graph, schema, gpus)
    for node, slots, declared, size in zip(
        graph.tables, schema.sparse, schema.slot_sizes, sizes, strict=True
    ):
        rows = size.declared_rows if training.initial or training.initial_rows else training.train.rows
        # The last of the slots that share their keys has the size, and all of them bring keys.
        most_keys = [sum(s.max_keys for s in slots if s.vocabulary == slot.vocabulary) for slot in slots]
        reachable = [min(ids, rows * keys) for ids, keys in zip(declared, most_keys, strict=True)]
        needed = rows_on_fullest_gpu(node.layer, declared, gpus)
        if not node.layer.is_sized_by_slots:  # otherwise HugeCTR allocates for every id, whatever the limit
            by_slot = node.layer.shard_by == "slot"
            needed = min(needed, rows_on_fullest_gpu(node.layer, reachable, gpus if by_slot else 1))
        elif needed > rows_on_fullest_gpu(node.layer, node.layer.slot_sizes, gpus):
            raise GraphError(f"{node.name} was sized for fewer ids than the data has. {_OTHER_ENGINE}")
        if needed > size.capacity:
            raise SettingsError(
                f"{node.name} may need {needed:,} rows on a GPU, but --workspace_size_per_gpu has room for "
                f"{size.capacity:,}, and HugeCTR aborts when a table is full. Raise it, or leave it out."
            )


def check_scoring(model: Model) -> None:
    """Refuses a saved model that HugeCTR's InferenceSession would fail on or score wrongly."""
    check_graph(model.graph)
    if any(map(any, model.schema.fixed_offsets or ())):
        raise ModelError(
            f"HugeCTR's inference can't tell apart the GPUs' keys in {model.root}. {_OTHER_ENGINE}"
        )
    if model.files.table_numbers:
        raise ModelError(
            f"the embeddings in {model.graph_file} are not in their inputs' order. {_OTHER_ENGINE}"
        )
    for node in model.graph.tables:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,120}", node.name):
            raise ModelError(f"HugeCTR's inference aborts on a table called {node.name!r}. {_OTHER_ENGINE}")
    in_graph_order = [node.name for node in model.graph.nodes if node in model.graph.losses]
    if in_graph_order != [node.name for node in model.graph.losses]:
        raise ModelError(f"the losses in {model.graph_file} are not in their labels' order. {_OTHER_ENGINE}")


def check_list_lengths(graph: Graph, schema: Schema, data: Dataset) -> None:
    """Refuses data with a longer list of keys than the model's input buffers hold."""
    allowed = [count for source in graph.data.sparse for count in source.max_keys]
    for slot, limit in zip(schema.slots, allowed, strict=True):
        if slot.position is None and (longest := data.max_keys(slot.name)) > limit:
            raise DataError(
                f"{data.source}, column {slot.name!r}: a list has {longest} keys, "
                f"but HugeCTR's buffers for this model hold {limit}. {_OTHER_ENGINE}"
            )


def memory_per_gpu(graph: Graph, schema: Schema, training: TrainConfig, gpus: int) -> dict[str, int]:
    """Estimates the bytes on each GPU for every table, the dense layers and the activations."""
    tables = training.table_sizes(graph, schema, gpus)
    return {
        **{
            node.name: size.capacity * size.row_bytes for node, size in zip(graph.tables, tables, strict=True)
        },
        "dense layers": dense_bytes(graph, training.optimizer),
        # It builds one network for training and one for evaluation.
        "activations": 2 * activation_bytes(graph, training.batch_size // gpus),
    }


def memory_text(parts: dict[str, int]) -> str:
    """Formats the result of `memory_per_gpu` as one line for the log."""
    sizes = ", ".join(f"{name} {bytes_text(size)}" for name, size in parts.items())
    total = bytes_text(sum(parts.values()))
    return f"memory on each GPU: about {total} ({sizes}), plus HugeCTR's key index, reader and CUDA context"
