"""A reference implementation of HugeCTR's files and formulae in float64 numpy, independent of ctrforge."""

import json

import numpy as np


class Oracle:
    """A saved model, read from HugeCTR's files and computed with plain formulae.

    `parameters` holds the dense file, and then each table's vectors in the order of their keys. `outputs`
    has the named outputs of the latest `run`.
    """

    def __init__(self, folder, name="m"):
        self.data, *self.layers = json.loads((folder / f"{name}.json").read_text())["layers"]
        parts = [np.fromfile(folder / f"{name}_dense_0.model", "<f4")]
        self.keys = []
        self._stopped = {}
        self.dense_count = len(parts[0])
        for position in range(len(self.data["sparse"])):
            table = folder / f"{name}{position}_sparse_0.model"
            keys = np.fromfile(table / "key", "<i8")
            parts.append(
                np.fromfile(table / "emb_vector", "<f4").reshape(len(keys), -1)[keys.argsort()].ravel()
            )
            self.keys.append(sorted(keys.tolist()))
        statistics = folder / f"{name}_dense_0.model.ntp.json"
        self.statistics = json.loads(statistics.read_text())["layers"] if statistics.exists() else []
        self.parameters = np.concatenate(parts).astype(np.float64)

    def run(self, table, schema, parameters=None, training=False):
        """Returns the scores for each label and the summed loss, for the rows of an Arrow table.

        Other `parameters` may be given, to take the loss's gradient by finite differences.
        """
        if parameters is not None and any(layer["type"] == "StopGradient" for layer in self.layers):
            self.run(table, schema, None, training)
        parameters = self.parameters if parameters is None else parameters
        used = {"dense": 0, "sparse": self.dense_count}

        def take(kind, *shape):
            used[kind] += int(np.prod(shape))
            return parameters[used[kind] - int(np.prod(shape)) : used[kind]].reshape(shape)

        # HugeCTR's backward pass overwrites the penalty's gradient for some weights. So they stay constant in
        # the penalty when `parameters` are nudged.
        weights = parameters[: self.dense_count].copy()
        penalties = []

        by_layer = {}

        def take_dense(*shape, overwritten=False):
            if "weights_of" in layer:
                return next(reused)
            taken = take("dense", *shape)
            by_layer.setdefault(listed(layer["top"])[0], []).append(taken)
            if overwritten:
                taken_range = slice(used["dense"] - taken.size, used["dense"])
                weights[taken_range] = self.parameters[taken_range]
            return taken

        def listed(names):
            return [names] if isinstance(names, str) else names

        labels = listed(self.data["label"]["top"])
        dense = np.array([table[name].to_pylist() for name in schema.dense]).reshape(-1, len(table)).T
        counts = [[np.size(bag) for bag in table[name].to_pylist()] for name in schema.lengths]
        values = {"dense": np.column_stack([dense, *counts])}
        columns = np.array([table[name].to_pylist() for name in schema.labels]).T
        ends = np.cumsum(self.data["label"]["label_dim"])
        values.update(zip(labels, np.split(columns, ends[:-1], axis=1), strict=True))
        statistics = iter(self.statistics)
        tables = iter(zip(self.keys, schema.sparse, strict=True))
        offset = 0
        scores = {}
        loss = 0.0
        for layer in self.layers:
            if "Embedding" in layer["type"]:
                keys, slots = next(tables)
                details = layer["sparse_embedding_hparam"]
                width = details["embedding_vec_size"]
                vectors = dict(zip(keys, take("sparse", len(keys), width), strict=True))
                pooled = np.zeros((len(table), len(slots), width))
                for s, slot in enumerate(slots):
                    for row, bag in enumerate(table[slot.name].to_pylist()):
                        ids = bag if isinstance(bag, list) else [bag]
                        if slot.position is not None:
                            ids = ids[::-1][slot.position : slot.position + 1]
                        for value in ids:
                            pooling_weight = 1 / len(ids) if details["combiner"] == "mean" else 1
                            pooled[row, s] += pooling_weight * vectors.get(value + offset, 0)
                    ids_of = [other.ids_of or other.name for other in slots[s : s + 2]]
                    offset += 0 if ids_of[1:] == ids_of[:1] else slot.size
                values[layer["top"]] = pooled
                continue
            inputs = [values[name] for name in listed(layer["bottom"])]
            reused = iter(by_layer.get(layer.get("weights_of"), ()))
            if layer["type"].endswith("Loss"):
                logit, label = inputs
                if layer["type"] == "CrossEntropyLoss":
                    logit = logit[:, 1:] - logit[:, :1]
                if layer["type"] == "SquaredErrorLoss":
                    value = logit * layer["spread"] + layer["centre"]
                    scores[layer["bottom"][1]] = np.exp(value) - 1 if layer["log"] else value
                    loss += (
                        np.mean((value - (np.log(1 + label) if layer["log"] else label)) ** 2)
                        / layer["spread"] ** 2
                    )
                else:
                    scores[layer["bottom"][1]] = 1 / (1 + np.exp(-logit))
                    loss += np.mean((np.logaddexp(0, logit) - label * logit) * layer.get("target_weight", 1))
                penalties.append((layer.get("regularizer"), layer.get("lambda", 0)))
            elif layer["type"] == "StopGradient":  # nudged parameters leave its values as they were
                if parameters is self.parameters:
                    self._stopped[layer["top"]] = inputs[0]
                values[layer["top"]] = self._stopped[layer["top"]]
            elif layer["type"] == "BatchNorm":
                x = inputs[0]
                saved = next(statistics)
                mean, variance = (
                    (x.mean(0), x.var(0)) if training else (saved["mean"], np.array(saved["var"]))
                )
                scaled = (x - mean) / np.sqrt(variance + layer["bn_param"]["eps"])
                gamma, beta = take_dense(2, x.shape[1], overwritten=True)
                values[layer["top"]] = scaled * gamma + beta
            else:
                outputs = _dense_layer(layer, inputs, take_dense)
                values.update(zip(listed(layer["top"]), outputs, strict=True))
        self.outputs = {layer["output"]: values[layer["top"]] for layer in self.layers if "output" in layer}
        assert used == {"dense": self.dense_count, "sparse": len(parameters)}
        for kind, strength in penalties:
            loss += strength * (np.abs(weights) if kind == "L1" else weights**2 / 2).sum() / len(table)
        return np.hstack([scores[name] for name in labels]), loss


def _dense_layer(layer, inputs, take):
    """Returns the outputs of one layer's JSON entry. `take(*shape)` gives the next dense weights."""
    kind = layer["type"]
    x = inputs[0]
    if kind == "InnerProduct":
        width = layer["fc_param"]["num_output"]
        return [x @ take(x.shape[-1], width) + take(width)]
    if kind == "MLP":
        details = layer["mlp_param"]
        for width, activation, has_bias in zip(
            *map(details.get, ["num_outputs", "activations", "biases"]), strict=True
        ):
            x = x @ take(x.shape[1], width) + take(width, overwritten=has_bias) * has_bias
            x = {"Relu": np.maximum(x, 0), "None": x}[activation]
        return [x]
    if kind == "LayerNorm":
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(
            x.var(-1, keepdims=True) + layer["ln_param"]["eps"]
        )
        gamma, beta = take(2, x.shape[-1], overwritten=True)
        return [scaled * gamma + beta]
    if kind == "MultiCross":
        width = x.shape[1]
        rank = layer["mc_param"].get("projection_dim")
        y = x
        for _ in range(layer["mc_param"]["num_layers"]):
            if rank:
                y = x * (y @ take(width, rank) @ take(rank, width) + take(width, overwritten=True)) + y
            else:
                y = x * (y @ take(width, 1)) + take(width, overwritten=True) + y
        return [y]
    if kind == "Reshape" and "selected" in layer:
        return [np.hstack([x[:, slot] for slot in layer["selected"]])]
    if kind == "WeightMultiply":
        return [np.einsum("bs,sv->bsv", x, take(*layer["weight_dims"])).reshape(len(x), -1)]
    if kind == "FmOrder2":
        fields = x.reshape(len(x), -1, layer["out_dim"])
        pairs = (fields[:, i] * fields[:, j] for i in range(fields.shape[1]) for j in range(i))
        return [sum(pairs, np.zeros_like(fields[:, 0]))]
    if kind == "Interaction":
        v = [x, *inputs[1].transpose(1, 0, 2)]
        dots = [(v[i] * v[j]).sum(1) for i in range(1, len(v)) for j in range(i)]
        return [np.column_stack([x, *dots, np.zeros(len(x))])]
    if kind == "Reshape":
        return [x.reshape(-1, *filter(None, [layer["time_step"], layer["leading_dim"]]))]
    if kind == "Slice":
        return [x[..., start:stop] for start, stop in layer["ranges"]]
    if kind == "MultiHeadAttention":
        return _attention(layer, inputs)
    if kind == "Softmax" and len(inputs) == 2:
        return [_masked_softmax(x * layer.get("factor", 1), inputs[1])]
    if kind == "SequenceMask":
        mask = np.zeros((len(x), 1, layer["max_sequence_len_from"], layer["max_sequence_len_to"]))
        for row, (first, second) in enumerate(np.hstack(inputs).astype(int)):
            mask[row, 0, :first, :second] = 1
        return [mask]
    if kind.startswith("FusedReshapeConcat"):
        joined = np.dstack(inputs)
        parts = [joined] if kind.endswith("General") else [joined[:, :-1], joined[:, -1:]]
        return [np.vstack(list(part)) for part in parts]
    if kind == "PReLU_Dice":
        details = layer["prelu_dice_param"]
        p = 1 / (1 + np.exp((x.mean(0) - x) / np.sqrt(x.var(0) + details["eps"])))
        return [p * x + (1 - p) * details["alpha"] * x]
    return [
        {
            "MatrixMultiply": lambda: np.einsum("...ij,...jk->...ik", *inputs),
            "ScaleShift": lambda: layer["scale"] * x + layer["shift"],
            "Power": lambda: np.power(x, layer["exponent"]),
            "Tanh": lambda: np.tanh(x),
            "GELU": lambda: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
            "Softplus": lambda: np.logaddexp(0, x),
            "Exp": lambda: np.exp(x),
            "Log": lambda: np.log(x),
            "Maximum": lambda: np.maximum(*inputs),
            "ReduceMax": lambda: x.max(layer["axis"], keepdims=True),
            "Parameter": lambda: np.stack([take(*layer["shape"])] * len(x)),
            "Broadcast": lambda: np.ones(layer["shape"]) * x,
            "Transpose": lambda: x.swapaxes(*layer["axes"]),
            "Unflatten": lambda: x.reshape(-1, *layer["shape"]),
            "Take": lambda: x[..., layer["indices"]],
            "ReLU": lambda: np.maximum(x, 0),
            "Sigmoid": lambda: 1 / (1 + np.exp(-x)),
            "Softmax": lambda: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
            "ELU": lambda: np.where(x < 0, layer["elu_param"]["alpha"] * (np.exp(x) - 1), x),
            "Scale": lambda: np.repeat(
                x, int(layer["scale_param"]["factor"]), 1 - int(layer["scale_param"]["axis"])
            ),
            "ReduceMean": lambda: x.mean(layer["axis"], keepdims=True),
            "Dropout": lambda: x,
            "Concat": lambda: np.concatenate(inputs, layer["axis"]),
            "ReduceSum": lambda: x.sum(layer["axis"], keepdims=True),
            "Add": lambda: np.sum(inputs, axis=0),
            "Sub": lambda: x - inputs[1],
            "ElementwiseMultiply": lambda: np.prod(inputs, axis=0),
        }[kind]()
    ]


def _masked_softmax(x, mask):
    z = x - 10000 * (1 - mask)
    powers = np.exp(z - z.max(-1, keepdims=True))
    return powers / (powers.sum(-1, keepdims=True) + 1e-6)


def _attention(layer, inputs):
    """Returns the outputs of any form of MultiHeadAttention."""
    if len(inputs) == 2 and layer["transpose_b"]:
        return [np.einsum("bhmd,bhnd->bhmn", *inputs) / np.sqrt(inputs[0].shape[3])]
    if len(inputs) == 2:
        return [np.concatenate(np.einsum("bhmn,bhnd->hbmd", *inputs), axis=2)]
    q, k, v = (np.stack(np.split(x, layer["num_attention_heads"], axis=2), axis=1) for x in inputs[:3])
    (scores,) = _attention({"transpose_b": True}, [q, k])
    if not isinstance(layer["top"], str):
        return [scores, v]
    weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    return _attention(
        {"transpose_b": False}, [_masked_softmax(scores, *inputs[3:]) if inputs[3:] else weights, v]
    )


def literal_update(kind, w, state, g, lr, t, b1=0.9, b2=0.999, eps=1e-7, mu=0.9):
    """Applies one step of a HugeCTR optimizer to `w`, in place. `state` has two rows shaped like `w`."""
    if kind == "adam":
        state[0] = b1 * state[0] + (1 - b1) * g
        state[1] = b2 * state[1] + (1 - b2) * g**2
        w -= lr * np.sqrt(1 - b2**t) / (1 - b1**t) * state[0] / (np.sqrt(state[1]) + eps)
    elif kind == "adagrad":
        state[0] += g**2
        w -= lr * g / (np.sqrt(state[0]) + eps)
    elif kind == "sgd":
        w -= lr * g
    else:
        new = mu * state[0] - lr * g
        w += new if kind == "momentum" else (1 + mu) * new - mu * state[0]
        state[0] = new
