"""The dense layers (src/layers/), as functions named after their `Layer_t`.

Each takes the layer's parameters, the current `Pass` and its inputs. It returns its output and a function
from the output's gradient to the inputs' gradients. A layer that can have several outputs returns a list of
them, and its function takes a list. An input that a kernel does not write keeps its values as its "gradient".

A weight's gradient starts as the regularizer's. Kernels that assign to it, instead of adding, lose that part.

Three backward kernels have no well-defined result for some shapes, and get the true gradient here:
LayerNorm's and WeightMultiply's for their inputs, and that of ReduceSum and ReduceMean on axis 2.
"""

import numpy as np

from ._process import RELEASE, require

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
    run.launch(x.ndim == 2, "Dropout takes the first two sizes of its input for all of it")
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


def _softmax(run, x, mask=None, factor=1):
    """softmax_layer.cu or, with a mask, masked_softmax_layer.cu."""
    if mask is None:
        y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)  # no maximum is subtracted, so large inputs overflow
        return y, lambda dy: [y * (dy - (dy * y).sum(-1, keepdims=True))]
    require(x.ndim == mask.ndim, "All the input tensors must have the same num of dims")
    require(x.shape[-1] == mask.shape[-1], "The last dimension of the input tensors should be the same")
    run.launch(x.ndim == 4 and mask.shape == (len(x), 1, *x.shape[2:]), "the mask is read as [B, 1, m, n]")
    run.launch(len(x) <= _MAX_GRID_Z, "the masked softmax has the batch size as gridDim.z")
    lowered = x * np.float32(factor) - (1 - mask) * np.float32(10000)
    powers = np.exp(lowered - lowered.max(-1, keepdims=True))
    y = powers / (powers.sum(-1, keepdims=True) + np.float32(1e-6))
    return y, lambda dy: [y * (dy - (dy * y).sum(-1, keepdims=True)) * factor, mask]


def Softmax(layer, run, x, mask=None):
    return _softmax(run, x, mask, layer.factor)


def SequenceMask(layer, run, first, second):
    """The backward pass does nothing."""
    rows = np.arange(layer.max_sequence_len_from) < first.reshape(-1, 1)[: len(first)].astype(int)
    columns = np.arange(layer.max_sequence_len_to) < second.reshape(-1, 1)[: len(first)].astype(int)
    mask = rows[:, None, :, None] & columns[:, None, None, :]
    return mask.astype(np.float32), lambda dy: [first, second]


def _product(a, b):
    return a @ b, lambda dy: [dy @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ dy]


def MatrixMultiply(layer, run, a, b):
    if a.ndim == 2:
        raise NotImplementedError("the stand-in multiplies only batches of matrices")
    require(a.ndim == b.ndim <= 4, "MatrixMultiplyLayer invalid input shape")
    require(a.shape[:-2] == b.shape[:-2], "input tensors must have the same batch size")
    require(a.shape[-1] == b.shape[-2], "The last two dimension of the input tensors should be m x n, n x k")
    return _product(a, b)


def _by_head(run, x, heads):
    """[B, m, heads * d] as [B, heads, m, d]."""
    run.launch(x.shape[2] <= _MAX_BLOCK, "MultiHeadAttention needs a thread for each element of a vector")
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _heads_joined(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def _scores(q, k):
    alpha = np.float32(q.shape[3] ** -0.5)
    return alpha * (q @ k.swapaxes(2, 3)), lambda dy: [alpha * (dy @ k), alpha * (dy.swapaxes(2, 3) @ q)]


def _mixed(run, weights, v):
    y, backward = _product(weights, v)
    return _heads_joined(y), lambda dy: backward(_by_head(run, dy, v.shape[1]))


def _attention_step(layer, run, inputs):
    """Release 23.08's layer, which is either the step before the softmax or the one after it."""
    if inputs[0].ndim == 4:
        require(inputs[1].ndim == 4, "All the input tensors must have the same num of dims")
        return _scores(*inputs[:2]) if layer.transpose_b else _mixed(run, *inputs[:2])
    require(len(inputs) >= 3, "MultiHeadAttentionLayer needs 3 input tensors: query, key and value")
    require(len({x.shape for x in inputs[:3]}) == 1, "3D input tensors must have the same seq_len")
    q, k, v = (_by_head(run, x, layer.num_attention_heads) for x in inputs[:3])
    scores, backward = _scores(q, k)
    return [scores, v], lambda dys: [*map(_heads_joined, [*backward(dys[0]), dys[1]]), *inputs[3:]]


def MultiHeadAttention(layer, run, *inputs):
    if RELEASE == "v23.08.00":
        return _attention_step(layer, run, inputs)
    require(len(inputs) >= 3, "MultiHeadAttentionLayer needs at lease 3 input tensors")
    require({x.ndim for x in inputs[:3]} == {3}, "MultiHeadAttentionLayer needs 3D Q,K,V input tensors")
    q, k, v = (_by_head(run, x, layer.num_attention_heads) for x in inputs[:3])
    scores, to_q_and_k = _scores(q, k)
    weights, to_scores = _softmax(run, scores, *inputs[3:])
    y, to_weights_and_v = _mixed(run, weights, v)

    def backward(dy):
        dweights, dv = to_weights_and_v(dy)
        dscores, *mask = to_scores(dweights)
        return [*map(_heads_joined, [*to_q_and_k(dscores), dv]), *mask]

    return y, backward


def PReLU_Dice(layer, run, x):
    """It uses the batch's own statistics in evaluation too."""
    rows, alpha = len(x), layer.elu_alpha
    below = x.mean(0) - x
    inverse = 1 / np.sqrt((x * x).mean(0) - x.mean(0) ** 2 + layer.eps)
    p = 1 / (1 + np.exp(below * inverse))

    def backward(dy):
        slope = (1 / rows - 1) * inverse + below * below * inverse**3 / rows
        return [((p - p * (1 - p) * slope * x) * (1 - alpha) + alpha) * dy]

    return p * x + (1 - p) * alpha * x, backward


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
    if inputs[0].ndim == 3:
        run.share_sizes([x.shape[axis] for x in inputs])
    return _joined(inputs, axis)


def _joined(inputs, axis):
    ends = np.cumsum([x.shape[axis] for x in inputs])
    return np.concatenate(inputs, axis), lambda dy: np.split(dy, ends[:-1], axis)


def FusedReshapeConcatGeneral(layer, run, *inputs):
    require({x.ndim for x in inputs} == {3}, "All the input tensors must be 3D")
    y, backward = _joined(inputs, 2)
    return _rows(y), lambda dy: backward(dy.reshape(y.shape))


def FusedReshapeConcat(layer, run, *inputs):
    require({x.ndim for x in inputs} == {3}, "All the input tensors must be 3D")
    y, backward = _joined(inputs, 2)
    rows, _, width = y.shape
    return [_rows(y[:, :-1]), y[:, -1]], lambda dys: backward(
        np.concatenate([dy.reshape(rows, -1, width) for dy in dys], axis=1)
    )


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
