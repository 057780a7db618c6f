from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.checkpoint import Weight
from serving.hardware import have_kernels

if not have_kernels():
    pytest.skip("the native kernels need a C compiler and AVX2", allow_module_level=True)

from serving import _kernels
from serving.embedded.matrix import ABSENT, Matrix

_kernels.use_threads(2)


def weight(random, kind, rows, columns):
    values = random.normal(size=(rows, columns)).astype(np.float32)
    if kind in ("F32", "F16"):
        return Weight(values.astype(np.float32 if kind == "F32" else np.float16), kind)
    scales = random.uniform(0.001, 0.01, (rows, {"I8/16": columns // 16, "I8/8": columns // 8}.get(kind, 1)))
    if kind == "BF16":
        return Weight((values.view(np.uint32) >> 16).astype(np.uint16), kind, scales.astype(np.float32))
    return Weight(random.integers(-128, 128, (rows, columns), np.int8), "I8", scales.astype(np.float32))


def product(matrix, tokens):
    output = np.empty((len(tokens), matrix.rows), np.float32)
    _kernels.linear(matrix, tokens, output, False)
    return output


@given(
    st.lists(st.sampled_from(["I8", "I8/16", "I8/8", "BF16", "F16", "F32"]), min_size=1, max_size=2),
    st.sampled_from([1, 2, 3, 4, 7, 64, 131]),
    st.sampled_from([16, 21, 160]),
    st.sampled_from([16, 256, 592]),
)
def test_a_product_is_numpys(kinds, count, rows, columns):
    random = np.random.default_rng(0)
    weights = [weight(random, kinds[0], 32, columns), weight(random, kinds[-1], rows, columns)]
    tokens = random.normal(size=(count, columns)).astype(np.float32)
    expected = tokens @ np.concatenate([part.floats() for part in weights]).T
    found = product(Matrix.stack(weights), tokens)[:, : 32 + rows]
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def test_the_largest_integers_do_not_overflow():
    matrix = Matrix.stack([Weight(np.full((16, 4096), -128, np.int8), "I8", np.ones((16, 1), np.float32))])
    np.testing.assert_allclose(product(matrix, np.full((1, 4096), -1, np.float32)), 128 * 4096, rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rounding_hides_no_broken_number_and_spreads_none(value):
    tokens = np.zeros((2, 64), np.float32)
    tokens[0, 37] = value
    found = product(Matrix.stack([weight(np.random.default_rng(0), "I8", 16, 64)]), tokens)
    assert np.isnan(found[0]).all()
    assert not found[1].any()


def test_swiglu_holds_over_the_whole_range():
    gates = np.linspace(-200, 200, 4096, dtype=np.float32)
    found = np.empty_like(gates)
    _kernels.swiglu(np.concatenate([gates, np.full_like(gates, 2)]), len(gates), found)
    np.testing.assert_allclose(found, 2 * gates / (1 + np.exp(-gates.astype(float))), rtol=2e-6, atol=1e-20)


def test_callers_at_once_each_get_their_own_product():
    random = np.random.default_rng(0)
    matrix = Matrix.stack([weight(random, "I8", 1024, 256)])
    inputs = random.normal(size=(4, 8, 256)).astype(np.float32)
    expected = [product(matrix, tokens) for tokens in inputs]
    with ThreadPoolExecutor(4) as pool:
        right = pool.map(lambda n: np.array_equal(product(matrix, inputs[n % 4]), expected[n % 4]), range(2000))
        assert all(right)


def test_arrays_of_the_wrong_size_are_refused():
    def floats(*shape):
        return np.zeros(shape, np.float32)

    matrix, cache = Matrix.stack([Weight(floats(16, 16), "F32")]), floats(2, 16, 16)
    layer, prompt = (1, 1, 16, floats(32, 16), ABSENT, ABSENT, 0.0), (0, 0, np.empty(0, np.int32), 0)
    _kernels.attention(layer, prompt, floats(16, 48), cache, cache, floats(16, 16))
    for call in (
        lambda: _kernels.linear(matrix, floats(2, 16), floats(1, 16), False),
        lambda: _kernels.linear(matrix._replace(rows=32), floats(1, 16), floats(1, 32), False),
        lambda: _kernels.rms_norm(floats(2, 16), floats(16), 0.0, floats(1, 16)),
        lambda: _kernels.swiglu(floats(16), 16, floats(16)),
        lambda: _kernels.pack(floats(16, 2), 16, 4, floats(16, 1)),
        lambda: _kernels.attention(layer, prompt, floats(17, 48), cache, cache, floats(17, 16)),
        lambda: _kernels.attention(layer, (1, 0, np.int32([1]), 1), floats(1, 48), cache, cache, floats(1, 16)),
        lambda: _kernels.attention(layer, (17, 16, np.int32([0]), 1), floats(1, 48), cache, cache, floats(1, 16)),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            call()
