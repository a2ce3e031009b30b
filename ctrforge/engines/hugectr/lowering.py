"""Translates a graph and its settings into HugeCTR calls, for the engine and for the dry run's script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.engines.hugectr.calls import Attribute, Call, Variable
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.graph import DataLayer, Graph, Node
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.crossing import MultiCross
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import ModelFiles

INITIAL_FILES = ModelFiles("initial")
# The parameter server aborts on a name with a dot or a letter outside ASCII, so it never sees the user's.
_SESSION_NAME = "model"
# The parameter server takes one such page in each of 16 partitions, for each table. Its default is 256 MiB.
_HASH_MAP_PAGE_BYTES = 8 << 20
_PARQUET = {"data_reader_type": Attribute("DataReaderType_t.Parquet"), "check_type": Attribute("Check_t.Non")}
# The enum that an argument's value belongs to, by the ending of the argument's name.
_ENUMS = {
    "init_type": "Initializer_t",
    "activations": "Activation_t",
    "regularizer_type": "Regularizer_t",
    "embedding_type": "Embedding_t",
}


@dataclass(frozen=True)
class StagedData:
    """The file lists that HugeCTR reads, and how it is to read them.

    The validation list holds exactly `eval_batches * eval_batch_size` rows.
    """

    train: Path
    valid: Path
    eval_batches: int
    eval_batch_size: int
    train_workers: int


@dataclass(frozen=True)
class ModelCalls:
    """The calls that build a HugeCTR model.

    `definitions` make the solver, reader, optimizer and model. Each of `layers` goes to `model.add`. After
    `model.compile`, each of `loads` names a method of the model and the files to give it. Each of
    `freezes` has the arguments of one call of `model.freeze_embedding`.
    """

    definitions: dict[str, Call]
    layers: list[Call]
    loads: dict[str, Any]
    freezes: Sequence[tuple[str, ...]] = ()


def lower(
    graph: Graph,
    schema: Schema,
    training: TrainConfig,
    nodes: Sequence[Sequence[int]],
    sources: StagedData,
    initial: Path | None,
) -> ModelCalls:
    """Translates a rewritten graph and its training configuration into the calls that build a HugeCTR model.

    `nodes` lists each machine's GPUs. `initial` is a folder of weights to load, and on resuming of optimizer
    dumps too, named as in `INITIAL_FILES`. A run from random weights has only its `initial_rows` there.
    """
    schedule = training.schedule
    metrics = {Attribute("MetricsType.AUC"): 1.0}
    if reports_log_loss(graph):
        metrics[Attribute("MetricsType.AverageLoss")] = 0.0
    solver = {
        "seed": training.seed + 1,  # HugeCTR takes 0 for a random seed
        "lr": schedule.lr,
        "warmup_steps": max(schedule.warmup_steps, 1),
        "decay_start": schedule.decay_start,
        "decay_steps": schedule.decay_steps,
        "decay_power": schedule.decay_power,
        "end_lr": schedule.end_lr,
        "batchsize": training.batch_size,
        "batchsize_eval": sources.eval_batch_size,
        "max_eval_batches": sources.eval_batches,
        "vvgpu": list(map(list, nodes)),
        "repeat_dataset": True,
        "i64_input_key": True,
        "metrics_spec": metrics,
        **({"enable_tf32_compute": True} if training.precision == "tf32" else {}),
        # A regularizer has cuBLAS return a sum to the host, which aborts the capture of a CUDA graph.
        **({"use_cuda_graph": False} if any(node.layer.lambda_ for node in graph.losses) else {}),
    }
    reader = {
        **_PARQUET,
        "source": [str(sources.train)],
        "eval_source": str(sources.valid),
        "slot_size_array": _slot_sizes(schema),
        "num_workers": sources.train_workers,
    }
    model = {
        "solver": Variable("solver"),
        "reader_params": Variable("reader"),
        "opt_params": Variable("optimizer"),
    }
    definitions = {
        "solver": Call("CreateSolver", solver),
        "reader": Call("DataReaderParams", reader),
        "optimizer": _optimizer(training.optimizer),
        "model": Call("Model", model),
    }
    sizes = training.table_sizes(graph, schema, sum(map(len, nodes)))
    tables = [_table(node, size.workspace_mb) for node, size in zip(graph.tables, sizes, strict=True)]
    loads: dict[str, Any] = {}
    if initial and not (training.initial or training.resume):
        loads["load_sparse_weights"] = {
            graph.tables[n].name: str(initial / INITIAL_FILES.table(n)) for n in training.initial_rows
        }
    elif initial:
        loads["load_dense_weights"] = str(initial / INITIAL_FILES.dense)
        loads["load_sparse_weights"] = [str(initial / INITIAL_FILES.table(n)) for n in range(len(tables))]
    if initial and training.resume and training.optimizer.state_count:
        loads["load_dense_optimizer_states"] = str(initial / INITIAL_FILES.dense_optimizer)
        loads["load_sparse_optimizer_states"] = [
            str(initial / INITIAL_FILES.table_optimizer(n)) for n in range(len(tables))
        ]
    layers = map(_dense_layer, graph.nodes)
    frozen = [(node.name,) for node in graph.tables if not node.layer.trainable]
    freezes = [()] if training.embedding_lr == 0 else frozen
    return ModelCalls(definitions, [_input(graph.data), *tables, *layers], loads, freezes)


def fit_arguments(steps: int | Variable) -> dict[str, Any]:
    """The arguments of a `Model.fit` that only takes steps.

    `fit` has no callback between steps, but its reader and schedule carry on from one call to the next.
    """
    return {"max_iter": steps, "display": 0, "eval_interval": 0, "snapshot": 0}


def reports_log_loss(graph: Graph) -> bool:
    """Whether HugeCTR's AverageLoss is the log loss, which takes one label and no regularizer."""
    return graph.data.label_width == 1 and not graph.losses[0].layer.lambda_


def projection_dims(graph: Graph) -> dict[str, int]:
    """Each MultiCross layer's `projection_dim`, by the layer's name. `graph_to_json` leaves it out."""
    layers = {node.name: node.layer for node in graph.nodes}
    return {
        n: int(x.projection_dim) for n, x in layers.items() if isinstance(x, MultiCross) and x.projection_dim
    }


def restore_projections(content: dict[str, Any], graph: Graph) -> bool:
    """Adds missing `projection_dim` entries to a graph's JSON, in place. Returns whether any was missing."""
    dims = projection_dims(graph)
    crosses = [layer for layer in content["layers"] if layer["type"] == "MultiCross" and layer["top"] in dims]
    lacking = [layer for layer in crosses if "projection_dim" not in layer["mc_param"]]
    for layer in lacking:
        layer["mc_param"]["projection_dim"] = dims[layer["top"]]
    return bool(lacking)


def session(
    graph: Graph,
    files: ModelFiles,
    locate: Callable[[str], Path],
    batch_size: int,
    gpu: int,
    settings: EngineSettings,
) -> Call:
    """The call that creates an InferenceSession. `locate` gives the path of a model file by its name."""
    parameters = {
        "model_name": _SESSION_NAME,
        "max_batchsize": batch_size,
        "dense_model_file": str(locate(files.dense)),
        "sparse_model_files": [str(locate(f"{files.table(n)}/key").parent) for n in range(len(graph.tables))],
        "default_value_for_each_table": [0.0] * len(graph.tables),
        "device_id": gpu,
        "deployed_devices": [gpu],
        "i64_input_key": True,
        # With a cache and a threshold below 1, trained keys can be read as zeros.
        "use_gpu_embedding_cache": bool(settings.cache_size_percentage),
        "cache_size_percentage": settings.cache_size_percentage or 1.0,
        "hit_rate_threshold": 1.0 if settings.hit_rate_threshold is None else settings.hit_rate_threshold,
        "volatile_db": Call("inference.VolatileDatabaseParams", {"allocation_rate": _HASH_MAP_PAGE_BYTES}),
    }
    if graph.batch_norms:
        parameters["non_trainable_params_file"] = str(locate(files.statistics))
    arguments = {
        "model_config_path": str(locate(files.graph)),
        "inference_params": Call("inference.InferenceParams", parameters),
    }
    return Call("inference.CreateInferenceSession", arguments)


def predict_arguments(file_list: Path, schema: Schema, batches: int) -> dict[str, Any]:
    """The arguments of `InferenceSession.predict` and `evaluate` for a file list."""
    return {
        "num_batches": batches,
        "source": str(file_list),
        **_PARQUET,
        "slot_size_array": _slot_sizes(schema),
    }


def _slot_sizes(schema: Schema) -> list[int]:
    """The reader's `slot_size_array`. It only adds the sizes up, so a 0 gives the next slot the same keys."""
    return [size for sizes in schema.slot_sizes for size in sizes] if schema.fixed_offsets is None else []


def _optimizer(optimizer: Optimizer) -> Call:
    arguments = optimizer.to_arguments()
    kinds = {"optimizer_type": "Optimizer_t", "update_type": "Update_t"}
    return Call(
        "CreateOptimizer",
        {**arguments, **{k: Attribute(f"{enum}.{arguments[k]}") for k, enum in kinds.items()}},
    )


def _input(data: DataLayer) -> Call:
    ((label, width),) = data.labels.items()
    sparse = [
        Call(
            "DataReaderSparseParam",
            {
                "top_name": s.name,
                "nnz_per_slot": list(s.max_keys),
                "is_fixed_length": False,
                "slot_num": len(s.max_keys),
            },
        )
        for s in data.sparse
    ]
    features = {
        "dense_dim": data.dense_width,
        "dense_name": data.dense,
        "data_reader_sparse_param_array": sparse,
    }
    return Call("Input", {"label_dim": width, "label_name": label, **features})


def _table(node: Node[Layer], workspace_mb: int) -> Call:
    names = {"sparse_embedding_name": node.name, "bottom_name": node.bottoms[0]}
    details = {"workspace_size_per_gpu_in_mb": workspace_mb, "optimizer": Variable("optimizer")}
    return Call("SparseEmbedding", {**_layer_arguments(node.layer), **names, **details})


def _dense_layer(node: Node[Layer]) -> Call:
    names = {"bottom_names": list(node.bottoms), "top_names": list(node.tops)}
    return Call(
        "DenseLayer",
        {"layer_type": Attribute(f"Layer_t.{node.layer.type}"), **names, **_layer_arguments(node.layer)},
    )


def _layer_arguments(layer: Layer) -> dict[str, Any]:
    """A layer's fields as HugeCTR's keyword arguments, without those set to the enum member `Default`."""

    def spelled(name: str, value: Any) -> Any:
        enum = next((enum for ending, enum in _ENUMS.items() if name.endswith(ending)), None)
        if isinstance(value, tuple):
            return [spelled(name, item) if enum else item for item in value]
        return Attribute(f"{enum}.{value}") if enum else value

    return {name: spelled(name, value) for name, value in layer.to_arguments().items() if value != "Default"}
