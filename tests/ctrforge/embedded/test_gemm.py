"""The CPU backend's GEMM and transposition kernels, against numpy."""

import numpy as np
import pytest
import torch

from ctrforge.engines.embedded.cpu.kernels import gemm
from ctrforge.engines.embedded.cpu.program import Program

SIZES = [1, 5, 17, 63, 64, 65, 80, 128, 131, 400, 601]


def call(kernel, *arguments):
    """Runs a kernel once. A tensor among the arguments is passed as its address and its row stride."""
    program = Program(1, 1, training=False)
    words = [word for a in arguments for word in ((a, a.stride(0)) if torch.is_tensor(a) else (int(a),))]
    program.add_prologue(kernel, [words])
    program.finish()
    program.run()


def framed_matrix(random, rows, columns, density=1.0):
    """Returns a random matrix inside a frame of NaN, which reveals reads and writes out of bounds."""
    view = torch.full((rows + 2, columns + 35), torch.nan)[1:-1, 17:-18]
    values = random.normal(size=(rows, columns)) * (random.random((rows, columns)) < density)
    return view.copy_(torch.from_numpy(values))


def check(out, expected):
    """Asserts that a framed matrix holds the expected values, and that its frame is untouched."""
    np.testing.assert_allclose(out, expected, atol=2e-4, equal_nan=False)
    assert (~out._base.isnan()).sum() == out.numel()


@pytest.mark.parametrize("seed", range(24))
def test_gemm_equals_numpy_for_any_shape_and_density(seed):
    random = np.random.default_rng(seed)
    rows, inner, columns = random.choice(SIZES, 3)
    add = seed % 2
    x = framed_matrix(random, rows, inner, seed / 23)
    w = framed_matrix(random, inner, columns)
    out = framed_matrix(random, rows, columns)
    expected = x.numpy().astype(float) @ w.numpy() + add * out.numpy()
    call(gemm.gemm, rows, inner, columns, x, w, out, add)
    check(out, expected)


@pytest.mark.parametrize("densities", [(1, 1), (0.2, 1), (1, 0.2), (0.4, 0.1), (0, 0)])
@pytest.mark.parametrize("seed", range(8))
def test_gemm_with_a_transposed_left_side_equals_numpy(seed, densities):
    random = np.random.default_rng(seed)
    rows, inner, columns = random.choice(SIZES[seed:], 3)
    x = framed_matrix(random, inner, rows, densities[0])
    y = framed_matrix(random, inner, columns, densities[1])
    out = framed_matrix(random, rows, columns)
    call(gemm.gemm_transposed_left, rows, inner, columns, x, y, out)
    check(out, x.numpy().T.astype(float) @ y.numpy())


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 40), (8, 8), (9, 23), (131, 64)])
def test_transpose_equals_numpy(rows, columns):
    random = np.random.default_rng(0)
    x = framed_matrix(random, rows, columns)
    out = framed_matrix(random, columns, rows)
    call(gemm.transpose, rows, columns, x, out)
    check(out, x.T)


def test_zeros_are_skipped_and_no_bit_changes():
    """A wide result skips zeros, so a NaN that meets only zeros vanishes. Narrow strips skip none."""
    random = np.random.default_rng(0)
    x = framed_matrix(random, 300, 200, 0.3)
    w = framed_matrix(random, 200, 160)
    x[:, 9] = 0
    w[9, 0] = torch.nan
    whole = torch.ones(300, 160)
    strips = torch.ones(300, 160)
    call(gemm.gemm, 300, 200, 160, x, w, whole, False)
    for w_strip, strip in zip(w.split(40, dim=1), strips.split(40, dim=1), strict=True):
        call(gemm.gemm, 300, 200, 40, x, w_strip, strip, False)
    assert torch.equal(whole[:, 1:], strips[:, 1:])
    assert strips[:, 0].isnan().all()
    assert not whole.isnan().any()
