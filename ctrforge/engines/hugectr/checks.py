"""What HugeCTR would abort on, or get wrong in silence, found before it starts and after it saves."""

import json
from pathlib import Path

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines import EngineSettings
from ctrforge.engines.hugectr.lowering import reports_log_loss, restore_projections
from ctrforge.engines.interface import Training
from ctrforge.errors import DataError, EngineError, GraphError, ModelError, SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.graph.sizing import rows_on_fullest_gpu
from ctrforge.graph.summary import activation_bytes, bytes_text, dense_bytes
from ctrforge.log import log
from ctrforge.store.model import Model, read_graph
from ctrforge.store.paths import read_json
from ctrforge.store.weights import ModelFiles, check_count, read_statistics

_OTHER_ENGINE = "Use --engine embedded."


def check_graph(graph: Graph) -> None:
    for node in graph.nodes:
        if objection := node.layer.hugectr_objection(*graph.input_shapes(node)):
            raise GraphError(
                f"HugeCTR can't run {node.layer.type} ({node.name}): {objection}. {_OTHER_ENGINE}"
            )
    if not graph.tables or not graph.dense_parameter_count:
        raise GraphError(f"HugeCTR needs an embedding and a dense layer with weights. {_OTHER_ENGINE}")


def check_settings(settings: EngineSettings) -> None:
    given = {
        "--device cpu": settings.device == "cpu",
        "--kernels": settings.kernels != "auto",
        "--threads": settings.threads,
    }
    for flag in filter(given.get, given):
        raise SettingsError(f"{flag} applies to the embedded engine only. {_OTHER_ENGINE}")


def check_choices(shuffle: bool | None, precision: str, compression: str) -> None:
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


def check_training(graph: Graph, schema: Schema, training: Training, gpus: int) -> None:
    check_graph(graph)
    check_choices(training.shuffle, training.precision, training.compression)
    lacking = {
        "--negative_samples, as its reader only repeats the files": training.negatives,
        "--accumulate_batches": training.accumulation > 1,
        "--compile": training.compiles,
        "--profile; run the dry run's script under Nsight Systems": training.profiles,
        f"--metric {training.metric} for this model": training.metric
        not in ("auc", "logloss")[: 1 + reports_log_loss(graph)],
    }
    for feature in filter(lacking.get, lacking):
        raise SettingsError(f"HugeCTR has no {feature}. {_OTHER_ENGINE}")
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

    sizes = training.table_sizes(graph, schema, gpus)
    for node, slots, size in zip(graph.tables, schema.sparse, sizes, strict=True):
        rows = size.declared_rows if training.initial else training.train.rows
        reachable = [min(slot.size, rows * slot.max_keys) for slot in slots]
        needed = rows_on_fullest_gpu(node.layer, [slot.size for slot in slots], gpus)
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
    check_graph(model.graph)
    if any(map(any, model.schema.fixed_offsets or ())):
        raise ModelError(
            f"HugeCTR's inference can't tell apart the GPUs' keys in {model.root}. {_OTHER_ENGINE}"
        )
    in_graph_order = [node.name for node in model.graph.nodes if node in model.graph.losses]
    if in_graph_order != [node.name for node in model.graph.losses]:
        raise ModelError(f"the losses in {model.graph_file} are not in their labels' order. {_OTHER_ENGINE}")


def check_list_lengths(graph: Graph, schema: Schema, data: Dataset) -> None:
    allowed = [count for source in graph.data.sparse for count in source.max_keys]
    for slot, limit in zip(schema.slots, allowed, strict=True):
        if (longest := data.max_keys(slot.name)) > limit:
            raise DataError(
                f"{data.source}, column {slot.name!r}: a list has {longest} keys, "
                "but HugeCTR's buffers for this "
                f"model hold {limit}. {_OTHER_ENGINE}"
            )


def memory_per_gpu(graph: Graph, schema: Schema, training: Training, gpus: int) -> dict[str, int]:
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
    shares = ", ".join(f"{name} {bytes_text(size)}" for name, size in parts.items())
    total = bytes_text(sum(parts.values()))
    return f"memory on each GPU: about {total} ({shares}), plus HugeCTR's key index, reader and CUDA context"


def finish_saved_files(folder: Path, files: ModelFiles, graph: Graph, states: int) -> list[str]:
    """HugeCTR logs a failed save and carries on. Returns the model's file names, if all are whole.

    With `states` values beside each weight, the optimizer's dumps are among them.
    """
    try:
        written = read_graph(folder / files.graph)
        content = read_json(folder / files.graph, ModelError)
        if restore_projections(content, graph):
            (folder / files.graph).write_text(json.dumps(content, indent=2, sort_keys=True))
        if written.shapes != graph.shapes:
            raise ModelError(f"{files.graph} is not the graph that was trained.")

        names = [files.graph, files.dense]
        check_count(folder / files.dense, "<f4", graph.dense_parameter_count)
        if states:
            check_count(folder / files.dense_optimizer, "<f4", states * graph.dense_parameter_count)
            names.append(files.dense_optimizer)
        if graph.batch_norms:
            read_statistics(folder / files.statistics, graph)
            names.append(files.statistics)
        for position, node in enumerate(graph.tables):
            table = files.table(position)
            if not (keys := check_count(folder / table / "key", "<i8")):
                raise ModelError(f"{table} has no keys.")
            counts = {"key": ("<i8", keys), "emb_vector": ("<f4", keys * node.layer.width)}
            counts.update({"slot_id": ("<i8", keys)} if node.layer.shard_by == "slot" else {})
            for name, (dtype, count) in counts.items():
                check_count(folder / table / name, dtype, count)
                names.append(f"{table}/{name}")
            if states:
                names.append(files.table_optimizer(position))
                rows, rest = divmod(check_count(folder / names[-1], "<f4"), states * node.layer.width)
                if rest or rows < keys:
                    raise ModelError(f"{names[-1]} is too short.")
    except ModelError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        raise EngineError(
            f"HugeCTR did not save the whole model: {cause}. See its log, and the free space under $TMPDIR."
        ) from None
    return names
