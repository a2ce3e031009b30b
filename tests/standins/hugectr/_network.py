"""The dense network on each GPU, with its losses and files (src/core23_network.cpp, src/loss.cu)."""

import json

import numpy as np

from . import _files, _layers
from ._process import abort, require

LOSSES = ("BinaryCrossEntropyLoss", "MultiCrossEntropyLoss")


class Pass:
    """One GPU's pass over its share of a batch, as the layers see it.

    A pass without a `gpu` only finds the shapes, draws the first weights and makes the constructors' checks.
    """

    def __init__(self, network, gpu, training=False):
        self._network, self._gpu, self.training = network, gpu, training
        self.gradient = network.gradient.copy() if training else network.gradient
        self.position = self.weights_used = 0

    def weight(self, shape, draw):
        """The next weights in the dense file's order, and their gradient."""
        start, network = self.weights_used, self._network
        self.weights_used += int(np.prod(shape))
        if self._gpu is None:
            network.weights = np.append(network.weights, draw(network.random, shape).astype(np.float32))
        values = network.weights[start : self.weights_used].reshape(shape)
        return values, self.gradient[start : self.weights_used].reshape(shape) if self.training else None

    def memory(self, create):
        """What the current layer keeps on this GPU from pass to pass."""
        kept = self._network.memory.setdefault(self._gpu or 0, {})
        if self.position not in kept:
            kept[self.position] = create()
        return kept[self.position]

    def launch(self, fits, reason):
        if not fits and self._gpu is not None:
            abort(f"invalid kernel launch: {reason}")

    def share_sizes(self, sizes):
        """All 3-D Concats keep their inputs' sizes in one array, which each overwrites when initialised."""
        shared = self._network.concat_sizes
        if self._gpu is None:
            shared[: len(sizes)] = sizes
        self.launch(shared[: len(sizes)] == sizes, "a 3-D Concat would index by a later one's sizes")


def _cross_entropy(layer, logits, labels):
    """The mean loss, and its gradient with respect to the logits."""
    weights = 1
    if layer.layer_type == "MultiCrossEntropyLoss":
        weights = np.array(layer.target_weight_vec, logits.dtype) * (labels >= -0.5)
    losses = weights * (np.logaddexp(0, logits) - logits * labels)
    return losses.mean(), weights * (_layers.sigmoid(logits) - labels) / logits.size


class Network:
    """The GPUs' copies of the weights are always equal, so there is one here. `zeros` are sample inputs."""

    def __init__(self, layers, zeros, seed):
        self._layers, self.random = layers, np.random.default_rng(seed)
        self.weights = self.gradient = np.zeros(0, np.float32)
        self.memory, self.concat_sizes = {}, []
        # Each loss's regularizer covers the weights of the layers before it.
        self._covered = {}
        self.losses = [layer for layer in layers if layer.layer_type in LOSSES]
        tensors, _ = self._forward(Pass(self, None), zeros)
        self.gradient = np.zeros_like(self.weights)
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def check_losses(self):
        for loss in self.losses:
            logits, labels = (self._shapes[name] for name in loss.bottom_names)
            require(logits == labels, "predition tensor and label tensor should have the same shape")
            if loss.layer_type == "BinaryCrossEntropyLoss":
                require(logits[1] == 1, "The feature dimension of BCE loss input should be 1")
            else:
                require(
                    len(loss.target_weight_vec) == logits[1], "target_weight.size() != input_tensor.size(1)"
                )

    @property
    def first_loss(self):
        """The losses are in a map by their labels' names, and only the first one's regularizer counts."""
        return min(self.losses, key=lambda loss: loss.bottom_names[1])

    def _forward(self, run, inputs):
        tensors, tape = dict(inputs), []
        for layer in self._layers:
            if layer.layer_type in LOSSES:
                self._covered[layer.bottom_names[1]] = run.weights_used
                continue
            if not hasattr(_layers, layer.layer_type):
                raise NotImplementedError(f"the stand-in does not simulate {layer.layer_type}")
            bottoms = [tensors[name] for name in layer.bottom_names]
            tops, backward = getattr(_layers, layer.layer_type)(layer, run, *bottoms)
            is_list = isinstance(tops, list)
            tensors.update(zip(layer.top_names, tops if is_list else [tops], strict=True))
            tape.append((layer, backward, is_list))
            run.position += 1
        return tensors, tape

    def _regularizer(self, rows):
        """The penalty and its gradient, for a GPU with that many rows (src/regularizers/)."""
        loss = self.first_loss
        weights, rate = self.weights[: self._covered[loss.bottom_names[1]]], getattr(loss, "lambda") / rows
        if not loss.use_regularizer:
            return 0, np.zeros_like(weights)
        if loss.regularizer_type == "L1":
            return rate * np.abs(weights).sum(), np.where(weights > 0, rate, -rate)
        return rate / 2 * (weights @ weights), rate * weights

    def predict(self, inputs):
        """The probabilities of every loss, in the graph's order."""
        tensors, _ = self._forward(Pass(self, 0), inputs)
        return np.hstack([_layers.sigmoid(tensors[loss.bottom_names[0]]) for loss in self.losses])

    def evaluate(self, gpu, inputs):
        """One GPU's loss, probabilities and labels."""
        if len(self.losses) > 1:
            abort("with several losses, the AUC reads past the end of the first one's predictions")
        tensors, _ = self._forward(Pass(self, gpu), inputs)
        logits, labels = (tensors[name] for name in self.first_loss.bottom_names)
        loss = _cross_entropy(self.first_loss, logits, labels)[0] + self._regularizer(len(logits))[0]
        return loss, _layers.sigmoid(logits), labels

    def train(self, gpu, gpus, inputs):
        """One GPU's loss, its gradient of the weights, and that of each tensor by name."""
        run = Pass(self, gpu, training=True)
        tensors, tape = self._forward(run, inputs)
        penalty, start = self._regularizer(len(tensors[self.first_loss.bottom_names[0]]))
        run.gradient[: len(start)] = start
        # A gradient overwrites its tensor. A tensor that nothing reads thus passes back its own value.
        total = 0
        for layer in self.losses:
            logits, labels = layer.bottom_names
            loss, gradient = _cross_entropy(layer, tensors[logits], tensors[labels])
            total, tensors[logits] = total + loss + penalty, gradient / gpus
        for layer, backward, is_list in reversed(tape):
            tops = [tensors[name] for name in layer.top_names]
            gradients = backward(tops if is_list else tops[0])
            tensors.update(zip(layer.bottom_names, gradients, strict=True))
        return total, run.gradient, tensors

    def _statistics(self):
        """The first GPU's running mean and variance, for each BatchNorm."""
        layers = [layer for layer in self._layers if layer.layer_type not in LOSSES]
        return [self.memory[0][i] for i, layer in enumerate(layers) if layer.layer_type == "BatchNorm"]

    def save_statistics(self, path):
        def numbers(values):  # as std::to_string writes them, so NaN is not valid JSON
            return ", ".join(f"{value:.6f}" for value in values)

        entries = [
            f'{{"type": "BatchNorm", "mean": [{numbers(mean)}], "var": [{numbers(variance)}]}}'
            for mean, variance in self._statistics()
        ]
        if entries:
            _files.write(path, {0: f'{{"layers": [{", ".join(entries)}]}}\n'.encode()})

    def load_statistics(self, path):
        for running, entry in zip(self._statistics(), read_json(path)["layers"], strict=False):
            running[:] = entry["mean"], entry["var"]


def read_json(path):
    try:
        with open(path) as file:
            return json.load(file)
    except (OSError, ValueError) as error:
        raise RuntimeError(f"Runtime error: can't read {path}: {error}") from None
