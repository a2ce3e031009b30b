import numpy as np
import pytest
import torch

from ctrforge.engines.embedded.cpu.kernels import gemm
from ctrforge.engines.embedded.cpu.program import Program

SIZES = [1, 5, 17, 63, 64, 65, 80, 128, 131, 400, 601]


def call(kernel, *arguments):
    """A matrix stands for its address and its stride."""
    program = Program(1, 1, training=False)
    words = [word for a in arguments for word in ((a, a.stride(0)) if torch.is_tensor(a) else (int(a),))]
    program.beforehand(kernel, [words])
    program.finish()
    program.run()


def framed(random, rows, columns, share=1.0):
    """A view inside a frame of NaN, which spoils a result that reads it and shows what writes to it."""
    view = torch.full((rows + 2, columns + 35), torch.nan)[1:-1, 17:-18]
    values = random.normal(size=(rows, columns)) * (random.random((rows, columns)) < share)
    return view.copy_(torch.from_numpy(values))


def check(out, expected):
    np.testing.assert_allclose(out, expected, atol=2e-4, equal_nan=False)
    assert (~out._base.isnan()).sum() == out.numel()


@pytest.mark.parametrize("seed", range(24))
def test_a_product_equals_numpys_whatever_its_shape_and_zeros(seed):
    random = np.random.default_rng(seed)
    (rows, inner, columns), add = random.choice(SIZES, 3), seed % 2
    x, w, out = (
        framed(random, rows, inner, seed / 23),
        framed(random, inner, columns),
        framed(random, rows, columns),
    )
    expected = x.numpy().astype(float) @ w.numpy() + add * out.numpy()
    call(gemm.product, rows, inner, columns, x, w, out, add)
    check(out, expected)


@pytest.mark.parametrize("shares", [(1, 1), (0.2, 1), (1, 0.2), (0.4, 0.1), (0, 0)])
@pytest.mark.parametrize("seed", range(8))
def test_so_does_a_transposed_product(seed, shares):
    random = np.random.default_rng(seed)
    rows, inner, columns = random.choice(SIZES[seed:], 3)
    x, y = framed(random, inner, rows, shares[0]), framed(random, inner, columns, shares[1])
    call(gemm.transposed_product, rows, inner, columns, x, y, out := framed(random, rows, columns))
    check(out, x.numpy().T.astype(float) @ y.numpy())


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 40), (8, 8), (9, 23), (131, 64)])
def test_transposing(rows, columns):
    random = np.random.default_rng(0)
    x, out = framed(random, rows, columns), framed(random, columns, rows)
    call(gemm.transpose, rows, columns, x, out)
    check(out, x.T)


def test_zeros_are_skipped_and_no_bit_changes():
    """Narrow strips of a result skip nothing. Only a skipped zero can meet NaN unharmed."""
    random = np.random.default_rng(0)
    x, w = framed(random, 300, 200, 0.3), framed(random, 200, 160)
    x[:, 9], w[9, 0] = 0, torch.nan
    whole, strips = torch.ones(300, 160), torch.ones(300, 160)
    call(gemm.product, 300, 200, 160, x, w, whole, False)
    for some, strip in zip(w.split(40, dim=1), strips.split(40, dim=1), strict=True):
        call(gemm.product, 300, 200, 40, x, some, strip, False)
    assert torch.equal(whole[:, 1:], strips[:, 1:])
    assert strips[:, 0].isnan().all()
    assert not whole.isnan().any()
