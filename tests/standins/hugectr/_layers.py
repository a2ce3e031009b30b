"""The dense layers (src/layers/), as functions named after their `Layer_t`.

Each takes the layer's parameters, the current `Pass` and its inputs. It returns its output and a function
from the output's gradient to the inputs' gradients. Slice alone has a list of outputs.

A weight's gradient starts as the regularizer's. Kernels that assign to it, instead of adding, lose that part.

Three backward kernels have no well-defined result for some shapes, and get the true gradient here:
LayerNorm's and WeightMultiply's for their inputs, and that of ReduceSum and ReduceMean on axis 2.
"""

import numpy as np

from ._process import require

_MAX_BLOCK, _MAX_GRID_Z, _SHARED_BYTES = 1024, 65535, 48 * 1024


def _uniform(limit):
    return lambda random, shape: random.uniform(-limit, limit, shape)


def _normal(deviation, cut=2):
    def draw(random, shape):
        values = random.standard_normal(shape)
        while (outside := np.abs(values) > cut).any():
            values[outside] = random.standard_normal(outside.sum())
        return values * deviation

    return draw


def _constant(value):
    return lambda random, shape: np.full(shape, value)


def _initializer(kind, default, fan_sum=None):
    """Layers that give no `fan_sum` use their default for every kind but Zero."""
    if kind == "Zero":
        return _constant(0)
    if kind == "Default" or fan_sum is None:
        return default
    return {
        "Uniform": _uniform(1 / fan_sum),
        "XavierUniform": _uniform((6 / fan_sum) ** 0.5),
        "XavierNorm": _normal((2 / fan_sum) ** 0.5 / 0.8796),
    }[kind]


def _rows(x):
    return x.reshape(-1, x.shape[-1])


def InnerProduct(layer, run, x):
    width, count = x.shape[-1], layer.num_output
    xavier = _initializer("XavierNorm", None, width + count)
    w, dw = run.weight((width, count), _initializer(layer.weight_init_type, xavier, width + count))
    b, db = run.weight((count,), _initializer(layer.bias_init_type, _normal(count**-0.5), count))

    def backward(dy):
        dw[:] += _rows(x).T @ _rows(dy)
        db[:] += _rows(dy).sum(axis=0)
        return [(_rows(dy) @ w.T).reshape(x.shape)]

    # BLAS rounds a matrix-vector product by the row's position, which would break ties between equal rows.
    y = _rows(x) @ w if count > 1 else (_rows(x) * w.T).sum(axis=1, keepdims=True)
    y += b
    return y.reshape(*x.shape[:-1], count), backward


def MLP(layer, run, x):
    count = len(layer.num_outputs)
    activations, biases = (
        layer.activations or [layer.act_type] * count,
        layer.biases or [layer.use_bias] * count,
    )
    require(len(activations) == count, "The number of activations should be equal to the number of layers.")
    require(len(biases) == count, "The number of biases should be equal to the number of layers.")
    run.launch(x.ndim == 2, "MLP takes the first two sizes of its input for all of it")
    steps, y = [], x
    for width, activation, has_bias in zip(layer.num_outputs, activations, biases, strict=True):
        default = _uniform(y.shape[-1] ** -0.5)
        w, dw = run.weight((y.shape[-1], width), _initializer(layer.weight_init_type, default))
        b, db = run.weight((width,), _initializer(layer.bias_init_type, default))
        given, y = y, y @ w + (b if has_bias else 0)
        mask = y > 0 if activation == "Relu" else True
        y = y * mask
        steps.append((given, w, dw, db if has_bias else None, mask))
    is_first = run.position == 0

    def backward(dy):
        for given, w, dw, db, mask in reversed(steps):
            dy = dy * mask
            dw[:] += given.T @ dy
            if db is not None:
                db[:] = dy.sum(axis=0)
            dy = dy @ w.T
        return [x if is_first else dy]  # the network's first layer skips its input's gradient

    return y, backward


def WeightMultiply(layer, run, x):
    require(len(layer.weight_dims) == 2, "Only 2D weights is allowed for weight_multiply layer")
    slots, width = layer.weight_dims
    require(x.shape[1:] == (slots,), "weight_dims[0] must be equal to in_dims.size(1)")
    run.launch(width <= _MAX_BLOCK, "WeightMultiply needs a thread for each element of a vector")
    fan_sum = slots + slots * width
    xavier = _initializer("XavierUniform", None, fan_sum)
    w, dw = run.weight((slots, width), _initializer(layer.weight_init_type, xavier, fan_sum))

    def backward(dy):
        dy = dy.reshape(-1, slots, width)
        dw[:] += np.einsum("bsv,bs->sv", dy, x)
        return [np.einsum("bsv,sv->bs", dy, w)]

    return (x[:, :, None] * w).reshape(len(x), -1), backward


def MultiCross(layer, run, x):
    require(x.ndim == 2 and layer.num_layers > 0, "MultiCross needs a 2D input and num_layers > 0")
    width, rank = x.shape[1], layer.projection_dim
    draw = _initializer(layer.weight_init_type, _normal((2 / (width + (rank or width))) ** 0.5, cut=10))
    steps, y = [], x
    for _ in range(layer.num_layers):
        factors = [
            run.weight(shape, draw) for shape in ([(width, rank), (rank, width)] if rank else [(width, 1)])
        ]
        b, db = run.weight((width,), _constant(0))
        values = [y]
        for w, _ in factors:
            values.append(values[-1] @ w)
        hidden = values.pop() + (b if rank else 0)
        y = x * hidden + y + (0 if rank else b)
        steps.append((factors, values, hidden, db))

    def backward(dy):
        dx = 0
        for factors, values, hidden, db in reversed(steps):
            dx = dx + dy * hidden
            inner = dy * x if rank else (dy * x).sum(axis=1, keepdims=True)
            db[:] = (inner if rank else dy).sum(axis=0)
            for (w, dw), given in zip(factors[::-1], values[::-1], strict=True):
                dw[:] += given.T @ inner
                inner = inner @ w.T
            dy = dy + inner
        return [dx + dy]

    return y, backward


def _normalise(layer, run, x, mean, variance, axis, trained):
    """The backward pass assigns the gradients of the first `trained` scales and shifts."""
    gamma, dgamma = run.weight(x.shape[-1:], _initializer(layer.gamma_init_type, _constant(1)))
    beta, dbeta = run.weight(x.shape[-1:], _constant(0))
    scale = 1 / np.sqrt(variance + layer.eps)
    unit = (x - mean) * scale

    def backward(dy):
        dgamma[:trained], dbeta[:trained] = (
            _rows(dy * unit).sum(axis=0)[:trained],
            _rows(dy).sum(axis=0)[:trained],
        )
        dy = dy * gamma
        return [scale * (dy - dy.mean(axis, keepdims=True) - unit * (dy * unit).mean(axis, keepdims=True))]

    return unit * gamma + beta, backward


def LayerNorm(layer, run, x):
    width = x.shape[-1]
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return _normalise(layer, run, x, mean, variance, -1, trained=max(width // 32, 1) * 32)


def BatchNorm(layer, run, x):
    run.launch(x.ndim == 2, "BatchNorm takes the first two sizes of its input for all of it")
    # HugeCTR never initialises the running mean and variance. Fresh GPU memory is usually zeros.
    running = run.memory(lambda: np.zeros((2, x.shape[-1]), np.float32))
    mean, variance = running
    if run.training:
        mean, variance = x.mean(0), x.var(0)
        unbiased = variance * len(x) / max(len(x) - 1, 1)
        running[:] = (1 - layer.factor) * running + layer.factor * np.array([mean, unbiased])
    return _normalise(layer, run, x, mean, variance, 0, trained=None)


def Dropout(layer, run, x):
    if not run.training:
        return x, None
    random = run.memory(lambda: np.random.default_rng(0))  # cuDNN's seed is 0 in every layer on every GPU
    kept = random.integers(2**16, size=x.shape, dtype=np.uint16) >= round(layer.dropout_rate * 2**16)
    scales = kept.astype(np.float32) / np.float32(1 - layer.dropout_rate)
    return x * scales, lambda dy: [dy * scales]


def ReLU(layer, run, x):
    return np.fmax(x, 0), lambda dy: [dy * (x > 0)]


def ELU(layer, run, x):
    slope = layer.elu_alpha * np.exp(x)
    return np.where(x < 0, slope - layer.elu_alpha, x), lambda dy: [np.where(x < 0, slope * dy, dy)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def Sigmoid(layer, run, x):
    y = sigmoid(x)
    return y, lambda dy: [dy * y * (1 - y)]


def Softmax(layer, run, x):
    y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)  # no maximum is subtracted, so large inputs overflow
    return y, lambda dy: [y * (dy - (dy * y).sum(-1, keepdims=True))]


def _require_alike(inputs):
    require(len(inputs) >= 2, "the layer needs at least 2 input tensors")
    require(len({x.shape for x in inputs}) == 1, "All the input tensors must have the same dims")


def Add(layer, run, *inputs):
    _require_alike(inputs)
    return sum(inputs), lambda dy: [dy] * len(inputs)


def Sub(layer, run, *inputs):
    _require_alike(inputs)
    require(len(inputs) == 2, "SubLayer needs 2 input tensors")
    return inputs[0] - inputs[1], lambda dy: [dy, -dy]


def ElementwiseMultiply(layer, run, *inputs):
    """The kernel divides the product by each input, and gives up where the product is 0."""
    _require_alike(inputs)
    y = np.prod(inputs, axis=0)
    return y, lambda dy: [np.where(y == 0, 0, dy * (y / x)) for x in inputs]


def _reduce(layer, x, is_mean):
    require(0 <= layer.axis < x.ndim, "The axis is overflow")
    count = x.shape[layer.axis] if is_mean else 1
    return x.sum(layer.axis, keepdims=True) / count, lambda dy: [np.broadcast_to(dy / count, x.shape)]


def ReduceSum(layer, run, x):
    return _reduce(layer, x, is_mean=False)


def ReduceMean(layer, run, x):
    return _reduce(layer, x, is_mean=True)


def FmOrder2(layer, run, x):
    require(x.ndim == 2, "only 2D tensors can be used as input for FmOrder2Layer")
    require(x.shape[1] % layer.out_dim == 0, "(in_shape.size(1) % out_shape.size(1)) != 0")
    run.launch(layer.out_dim <= _MAX_BLOCK, "FmOrder2 needs a thread for each element of a vector")
    vectors = x.reshape(len(x), -1, layer.out_dim)
    total = vectors.sum(axis=1)
    y = (total * total - (vectors * vectors).sum(axis=1)) / 2
    return y, lambda dy: [(dy[:, None] * (total[:, None] - vectors)).reshape(x.shape)]


def Interaction(layer, run, dense, sparse):
    require(dense.ndim == 2, "Input Bottom MLP must be a 2D tensor")
    require(sparse.ndim == 3, "Input Embeddings must be a 3D tensor")
    require(dense.shape == sparse.shape[::2], "the input tensors' batch sizes and widths must be the same")
    vectors, (rows, width) = np.concatenate([dense[:, None], sparse], axis=1), dense.shape
    count = vectors.shape[1]
    lower, upper = np.tril_indices(count, -1)
    run.launch(4 * len(lower) <= _SHARED_BYTES, "Interaction keeps a row's products in shared memory")

    def backward(dy):
        run.launch(rows <= _MAX_GRID_Z, "Interaction's backward pass has the batch size as gridDim.z")
        columns = np.full((count, count), len(lower))  # the diagonal takes a column of zeros
        columns[lower, upper] = columns[upper, lower] = np.arange(len(lower))
        gradient = np.pad(dy[:, width:-1], [(0, 0), (0, 1)]).take(columns, axis=1) @ vectors
        return [gradient[:, 0] + dy[:, :width], gradient[:, 1:]]

    products = (vectors @ vectors.transpose(0, 2, 1).copy()).reshape(rows, -1).take(lower * count + upper, 1)
    return np.hstack([dense, products, np.zeros((rows, 1), dense.dtype)]), backward


def Reshape(layer, run, x):
    if layer.selected or not layer.leading_dim:
        raise NotImplementedError("the stand-in simulates Reshape with leading_dim only")
    shape = [layer.time_step, layer.leading_dim] if layer.time_step else [layer.leading_dim]
    require(x.size % np.prod(shape) == 0, "n_in_elems % leading_dim != 0")
    return x.reshape(-1, *shape), lambda dy: [dy.reshape(x.shape)]


def Concat(layer, run, *inputs):
    axis = layer.axis if inputs[0].ndim == 3 else 1
    others = {x.shape[:axis] + x.shape[axis + 1 :] for x in inputs}
    require(len(others) == 1 and axis in (1, 2), "All the input tensors must have the same height")
    ends = np.cumsum([x.shape[axis] for x in inputs])
    return np.concatenate(inputs, axis), lambda dy: np.split(dy, ends[:-1], axis)


def Slice(layer, run, x):
    require(layer.ranges, "Empty slice ranges is not allowed")
    starts, ends = map(list, zip(*layer.ranges, strict=True))
    require(all(0 <= start < end for start, end in layer.ranges), "Reverse range is not allowed")
    require(
        (starts, ends) == (sorted(starts), sorted(ends)),
        "A range cannot be out-order nor included in another",
    )
    require(ends[-1] <= x.shape[-1], "Ranges cannot be bigger than the input width")

    def backward(gradients):
        dx = np.zeros_like(x)
        for (start, end), dy in zip(layer.ranges, gradients, strict=True):
            dx[..., start:end] += dy
        return [dx]

    return [x[..., start:end] for start, end in layer.ranges], backward


def Scale(layer, run, x):
    """Axis 0 repeats each element and axis 1 each row. Only the first copy's gradient flows back."""
    count = int(layer.factor)
    if layer.axis == 0:
        return np.repeat(x, count, axis=1), lambda dy: [dy[:, ::count]]
    return np.repeat(x, count, axis=0), lambda dy: [dy[::count]]
