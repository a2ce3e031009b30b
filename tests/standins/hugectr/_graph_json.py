"""The graph as JSON: the writer of src/pybind/add_dense_layer.cpp and the reader of src/parsers/."""

from types import SimpleNamespace

from ._bindings import API, default_of
from ._process import RELEASE, require

COMBINED_LABELS = "combined_multi_label"
_INITIALIZERS = {"weight_init": "weight_init_type", "bias_init": "bias_init_type"}
_NORM_INITIALIZERS = {"gamma_init": "gamma_init_type", "beta_init": "beta_init_type"}
_REGULARIZER = {"regularizer": "regularizer_type", "lambda": "lambda"}
# For each type of layer: the object that holds its keys, if any, and the argument behind each key.
_KEYS = {
    "BatchNorm": ("bn_param", {"factor": "factor", "eps": "eps", **_NORM_INITIALIZERS}),
    "LayerNorm": ("ln_param", {"eps": "eps", **_NORM_INITIALIZERS}),
    "Dropout": (None, {"rate": "dropout_rate"}),
    "ELU": ("elu_param", {"alpha": "elu_alpha"}),
    "InnerProduct": ("fc_param", {"num_output": "num_output", **_INITIALIZERS}),
    "MLP": (
        "mlp_param",
        {
            **{key: key for key in ("num_output", "num_outputs", "use_bias", "biases", "activations")},
            "activation": "act_type",
            **_INITIALIZERS,
        },
    ),
    "MultiCross": (
        "mc_param",
        {"num_layers": "num_layers", "projection_dim": "projection_dim", **_INITIALIZERS},
    ),
    "Reshape": (None, {"leading_dim": "leading_dim", "time_step": "time_step"}),
    "Concat": (None, {"axis": "axis"}),
    "Slice": (None, {"ranges": "ranges"}),
    "WeightMultiply": (None, {"weight_dims": "weight_dims", "weight_init": "weight_init_type"}),
    "FmOrder2": (None, {"out_dim": "out_dim"}),
    "ReduceSum": (None, {"axis": "axis"}),
    "ReduceMean": (None, {"axis": "axis"}),
    "Scale": ("scale_param", {"axis": "axis", "factor": "factor"}),
    "Softmax": (None, {"factor": "factor"}),
    "SequenceMask": (None, {key: key for key in ("max_sequence_len_from", "max_sequence_len_to")}),
    "MultiHeadAttention": (None, {key: key for key in ("num_attention_heads", "transpose_b")}),
    "PReLU_Dice": ("prelu_dice_param", {"alpha": "elu_alpha", "eps": "eps"}),
    "BinaryCrossEntropyLoss": (None, _REGULARIZER),
    "MultiCrossEntropyLoss": (None, {"target_weight": "target_weight_vec", **_REGULARIZER}),
}
_NEEDED_KEYS = {"num_output", "num_layers", "rate", "alpha", "eps", "ranges", "weight_dims", "out_dim"}
_NEEDED_KEYS |= {"max_sequence_len_from", "max_sequence_len_to"}
_OPTIMIZER_KEYS = {
    "Adam": ("adam_hparam", ["beta1", "beta2", "epsilon"]),
    "AdaGrad": ("adagrad_hparam", ["initial_accu_value", "epsilon"]),
    "MomentumSGD": ("momentum_sgd_hparam", ["momentum_factor"]),
    "Nesterov": ("nesterov_hparam", ["momentum_factor"]),
    "SGD": ("sgd_hparam", ["atomic_update"]),
}


def _one_or_list(values):
    return values[0] if len(values) == 1 else values


def as_list(value):
    return value if isinstance(value, list) else [value]


def _respell(value, old, new):
    """The activation that Python calls Non is None in JSON."""
    if isinstance(value, list):
        return [_respell(item, old, new) for item in value]
    return new if value == old else value


def write_input(data):
    sparse = [
        {
            "top": source.top_name,
            "nnz_per_slot": source.nnz_per_slot,
            "is_fixed_length": source.is_fixed_length,
            "slot_num": source.slot_num,
            **({"type": "DistributedSlot"} if RELEASE == "v23.08.00" else {}),
        }
        for source in data.sparse
    ]
    return {
        "type": "Data",
        "label": {
            "top": _one_or_list(list(data.labels)),
            "label_dim": _one_or_list(list(data.labels.values())),
        },
        "dense": {"top": data.dense_name, "dense_dim": data.dense_dim},
        "sparse": sparse,
    }


def write_embedding(embedding):
    params, optimizer = embedding.params, embedding.params.optimizer
    group, keys = _OPTIMIZER_KEYS[optimizer.optimizer_type]
    return {
        "type": params.embedding_type,
        "bottom": params.bottom_name,
        "top": params.sparse_embedding_name,
        "sparse_embedding_hparam": {
            "workspace_size_per_gpu_in_mb": params.workspace_size_per_gpu_in_mb,
            "max_vocabulary_size_global": embedding.max_vocabulary_size_global,
            "embedding_vec_size": params.embedding_vec_size,
            "combiner": params.combiner,
            **({"slot_size_array": params.slot_size_array} if params.slot_size_array else {}),
        },
        "optimizer": {
            "type": optimizer.optimizer_type,
            "update_type": optimizer.update_type,
            group: {key: getattr(optimizer, key) for key in keys},
        },
    }


def write_layer(layer):
    group, keys = _KEYS.get(layer.layer_type, (None, {}))
    omitted = {"projection_dim"}  # HugeCTR forgets it
    if layer.layer_type == "MLP":
        omitted |= {
            "use_bias" if layer.biases else "biases",
            "activation" if layer.activations else "activations",
        }
    if "lambda" in keys and not layer.use_regularizer:
        omitted |= set(_REGULARIZER)
    values = {key: _respell(getattr(layer, argument), "Non", "None") for key, argument in keys.items()}
    values = {key: value for key, value in values.items() if key not in omitted and value != "Default"}
    names = {"bottom": _one_or_list(layer.bottom_names), "top": _one_or_list(layer.top_names)}
    return {"type": layer.layer_type, **names, **({group: values} if group else values)}


def read_layer(entry):
    (signature,) = API["classes"]["hugectr.DenseLayer"]["constructors"]
    arguments = {item["name"]: default_of(item) for item in signature["args"] if not item["required"]}
    group, keys = _KEYS.get(entry["type"], (None, {}))
    require(not group or group in entry, f"[Parser] No Such Key: {group}")
    values = entry[group] if group else entry
    is_masked = entry["type"] == "Softmax" and len(as_list(entry["bottom"])) == 2
    require(not is_masked or "factor" in values, "[Parser] No Such Key: factor")
    for key, argument in keys.items():
        if key in values:
            arguments[argument] = _respell(values[key], "None", "Non")
        else:
            require(key not in _NEEDED_KEYS or entry["type"] == "MLP", f"[Parser] No Such Key: {key}")
    names = {"bottom_names": as_list(entry["bottom"]), "top_names": as_list(entry["top"])}
    return SimpleNamespace(layer_type=entry["type"], **names, **arguments)
