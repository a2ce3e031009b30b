"""The layers that cross fields: FmOrder2 and Interaction."""

import numpy as np

from ctrforge.jit import parallel, prange


@parallel
def fm_order2(fields: np.ndarray, sums: np.ndarray, outputs: np.ndarray) -> None:
    """`fields` is [rows, fields, width]. `sums` over the fields are kept for the gradient."""
    width = fields.shape[2]
    for i in prange(len(fields)):
        for j in range(width):
            total = squares = np.float32(0)
            for field in range(fields.shape[1]):
                total += fields[i, field, j]
                squares += fields[i, field, j] * fields[i, field, j]
            sums[i, j] = total
            outputs[i, j] = np.float32(0.5) * (total * total - squares)


@parallel
def fm_order2_gradient(
    fields: np.ndarray, sums: np.ndarray, upstream: np.ndarray, gradients: np.ndarray, add: bool
) -> None:
    for i in prange(len(fields)):
        for field in range(fields.shape[1]):
            for j in range(fields.shape[2]):
                gradient = upstream[i, j] * (sums[i, j] - fields[i, field, j])
                gradients[i, field, j] = gradients[i, field, j] + gradient if add else gradient


@parallel
def pack_products(vectors: np.ndarray, products: np.ndarray, outputs: np.ndarray) -> None:
    """Lays out the first vector, the products below the diagonal, and a zero."""
    count, width = vectors.shape[1:]
    for i in prange(len(outputs)):
        for j in range(width):
            outputs[i, j] = vectors[i, 0, j]
        place = np.uintp(width)
        for a in range(np.uintp(count)):
            for b in range(a):
                outputs[i, place + b] = products[i, a, b]
            place += a
        outputs[i, place] = 0


@parallel
def unpack_product_gradients(upstream: np.ndarray, width: int, gradients: np.ndarray) -> None:
    """Spreads the products' gradients over a symmetric matrix with a zero diagonal."""
    for i in prange(len(upstream)):
        place = np.uintp(width)
        for a in range(np.uintp(gradients.shape[1])):
            for b in range(a):
                gradients[i, a, b] = gradients[i, b, a] = upstream[i, place + b]
            gradients[i, a, a] = 0
            place += a
