from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.artifacts.checkpoint import StoredTensor
from serving.engines.hardware import has_cpu_kernels

if not has_cpu_kernels():
    pytest.skip("the native kernels need a C compiler and AVX2", allow_module_level=True)

from serving import _kernels
from serving.engines.embedded.matrix import EMPTY, PackedMatrix
from serving.engines.embedded.native_adapter import PackedLora
from serving.engines.lora import LoraWeights

_kernels.use_threads(2)


def weight(random, kind, rows, columns):
    values = random.normal(size=(rows, columns)).astype(np.float32)
    if kind in ("F32", "F16"):
        return StoredTensor(values.astype(np.float32 if kind == "F32" else np.float16), kind)
    scales = random.uniform(0.001, 0.01, (rows, {"I8/16": columns // 16, "I8/8": columns // 8}.get(kind, 1)))
    if kind == "BF16":
        return StoredTensor((values.view(np.uint32) >> 16).astype(np.uint16), kind, scales.astype(np.float32))
    if kind == "U8":
        return StoredTensor(random.integers(0, 256, (rows, columns), np.uint8), kind, scales.astype(np.float32))
    return StoredTensor(random.integers(-128, 128, (rows, columns), np.int8), "I8", scales.astype(np.float32))


def product(matrix, tokens, *lora):
    output = np.empty((len(tokens), matrix.rows), np.float32)
    _kernels.linear(matrix, tokens, output, False, *lora)
    return output


MODULES = {"q": 96, "k": 16, "v": 48}


def random_lora(random, kind, rank, modules, columns):
    """Returns a packed LoRA of some of `MODULES`, and what it adds to their stacked weights."""

    def unscaled(*shape):
        return StoredTensor(weight(random, kind, *shape).values, kind)

    pairs = {name: (unscaled(rank, columns), unscaled(MODULES[name], rank)) for name in modules}
    deltas = [
        pairs[name][1].floats() @ pairs[name][0].floats() if name in pairs else np.zeros((rows, columns))
        for name, rows in MODULES.items()
    ]
    return PackedLora.pack(LoraWeights(pairs, rank, b""), MODULES), np.concatenate(deltas)


@given(
    st.lists(st.sampled_from(["I8", "U8", "I8/16", "I8/8", "BF16", "F16", "F32"]), min_size=1, max_size=2),
    st.sampled_from([1, 2, 3, 4, 7, 64, 131]),
    st.sampled_from([16, 21, 160]),
    st.sampled_from([16, 256, 592]),
)
def test_a_product_is_numpys(kinds, count, rows, columns):
    random = np.random.default_rng(0)
    weights = [weight(random, kinds[0], 32, columns), weight(random, kinds[-1], rows, columns)]
    tokens = random.normal(size=(count, columns)).astype(np.float32)
    expected = tokens @ np.concatenate([part.floats() for part in weights]).T
    found = product(PackedMatrix.stack(weights), tokens)[:, : 32 + rows]
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


@given(
    st.sampled_from(["I8", "F32"]),
    st.sampled_from(["BF16", "F16", "F32"]),
    st.sampled_from([1, 5, 16, 40]),
    st.sampled_from(["q", "v", "qv", "kv", "qkv"]),
    st.sampled_from([1, 3, 8, 17, 131]),
)
def test_a_product_with_a_lora_is_numpys(base_kind, kind, rank, modules, count):
    random = np.random.default_rng(0)
    base, (lora, delta) = weight(random, base_kind, 160, 272), random_lora(random, kind, rank, modules, 272)
    tokens = random.normal(size=(count, 272)).astype(np.float32)
    expected = tokens @ (base.floats() + delta).T
    np.testing.assert_allclose(product(PackedMatrix.stack([base]), tokens, lora), expected, atol=1e-4 * expected.max())


def test_the_largest_integers_do_not_overflow():
    matrix = PackedMatrix.stack([StoredTensor(np.full((16, 4096), -128, np.int8), "I8", np.ones((16, 1), np.float32))])
    np.testing.assert_allclose(product(matrix, np.full((1, 4096), -1, np.float32)), 128 * 4096, rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rounding_hides_no_broken_number_and_spreads_none(value):
    tokens = np.zeros((2, 64), np.float32)
    tokens[0, 37] = value
    found = product(PackedMatrix.stack([weight(np.random.default_rng(0), "I8", 16, 64)]), tokens)
    assert np.isnan(found[0]).all()
    assert not found[1].any()


def test_swiglu_holds_over_the_whole_range():
    gates = np.linspace(-200, 200, 4096, dtype=np.float32)
    found = np.empty_like(gates)
    _kernels.swiglu(np.concatenate([gates, np.full_like(gates, 2)]), len(gates), found)
    np.testing.assert_allclose(found, 2 * gates / (1 + np.exp(-gates.astype(float))), rtol=2e-6, atol=1e-20)


def test_callers_at_once_each_get_their_own_product():
    random = np.random.default_rng(0)
    matrix = PackedMatrix.stack([weight(random, "I8", 1024, 256)])
    inputs = random.normal(size=(4, 8, 256)).astype(np.float32)
    expected = [product(matrix, tokens) for tokens in inputs]
    with ThreadPoolExecutor(4) as pool:
        right = pool.map(lambda n: np.array_equal(product(matrix, inputs[n % 4]), expected[n % 4]), range(2000))
        assert all(right)


def test_arrays_of_the_wrong_size_are_refused():
    def floats(*shape):
        return np.zeros(shape, np.float32)

    matrix, cache = PackedMatrix.stack([StoredTensor(floats(16, 16), "F32")]), floats(2, 16, 16)
    layer, prompt = (1, 1, 16, floats(32, 16), EMPTY, EMPTY, 0.0), (0, 0, np.empty(0, np.int32), 0)
    _kernels.attention(layer, prompt, floats(16, 48), cache, cache, floats(16, 16))
    lora = PackedLora(floats(16, 16), floats(16, 4), np.int32([12]))
    product(matrix, floats(1, 16), lora)
    for call in (
        lambda: product(matrix, floats(1, 16), lora._replace(offsets=np.int32([13]))),
        lambda: product(matrix, floats(1, 16), lora._replace(offsets=np.int32([-1]))),
        lambda: product(matrix, floats(1, 16), lora._replace(offsets=np.int32([]))),
        lambda: product(matrix, floats(1, 16), lora._replace(a=floats(16, 32))),
        lambda: product(matrix, floats(1, 16), lora._replace(a=floats(17, 16))),
        lambda: product(matrix, floats(1, 16), lora._replace(b=floats(32, 4))),
        lambda: product(matrix, floats(1, 16), lora._replace(b=np.zeros((16, 4), np.int8))),
        lambda: _kernels.linear(matrix, floats(2, 16), floats(1, 16), False),
        lambda: _kernels.linear(matrix._replace(rows=32), floats(1, 16), floats(1, 32), False),
        lambda: _kernels.rms_norm(floats(2, 16), floats(16), 0.0, floats(1, 16)),
        lambda: _kernels.linear(matrix, floats(16, 2), floats(2, 16), False),
        lambda: _kernels.linear(matrix, floats(32), floats(32), False),
        lambda: _kernels.linear(matrix._replace(panels=np.zeros((16, 32), np.float16)), floats(16), floats(16), False),
        lambda: _kernels.linear(matrix._replace(format=1, columns=32), floats(32), floats(16), False),
        lambda: _kernels.rms_norm(floats(1, 32), floats(2, 16), 0.0, floats(1, 32)),
        lambda: _kernels.log_sum_exp(floats(2, 16)),
        lambda: _kernels.log_sum_exp(floats(0)),
        lambda: _kernels.pack(floats(16, 2), 16, 2, floats(16, 2)),
        lambda: _kernels.attention(layer, prompt, floats(16, 48), cache, cache, floats(3, 5)),
        lambda: _kernels.swiglu(floats(16), 16, floats(16)),
        lambda: _kernels.pack(floats(16, 2), 16, 4, floats(16, 1)),
        lambda: _kernels.attention(layer, prompt, floats(17, 48), cache, cache, floats(17, 16)),
        lambda: _kernels.attention(layer, (1, 0, np.int32([1]), 1), floats(1, 48), cache, cache, floats(1, 16)),
        lambda: _kernels.attention(layer, (17, 16, np.int32([0]), 1), floats(1, 48), cache, cache, floats(1, 16)),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            call()


def wrong_kinds(array):
    """Each has as many bytes as `array`, or as many items."""
    yield from (array.view(kind) for kind in (np.float64, np.uint32, np.uint8, ">f4") if array.size % 2 == 0)
    yield from (array.astype(np.float64), array.tobytes(), array.tolist(), np.repeat(array, 2, -1)[..., ::2])
    yield np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)


def test_every_array_of_another_type_is_refused():
    def floats(*shape):
        return np.ones(shape, np.float32)

    def attention(table, norm, other, candidates, *rest):
        _kernels.attention((1, 1, 16, table, norm, other, 0.0), (1, 0, candidates, 2), *rest)

    heads = [floats(32, 16), floats(16), floats(16), np.int32([0, 1]), floats(2, 48), floats(2, 16, 16)]
    for call, arrays in (
        (
            lambda *given: _kernels.linear((*given[:3], 3, 16, 16, 16), *given[3:], False),
            [floats(16, 16), floats(16), floats(16), floats(2, 16), floats(2, 16)],
        ),
        (lambda x, w, y: _kernels.rms_norm(x, w, 0.0, y), [floats(2, 16), floats(16), floats(2, 16)]),
        (lambda x, y: _kernels.swiglu(x, 16, y), [floats(2, 32), floats(2, 16)]),
        (lambda x, y: _kernels.pack(x, 16, 4, y), [floats(16, 2), floats(16, 2)]),
        (_kernels.log_sum_exp, [floats(10)]),
        (attention, [*heads, floats(2, 2, 16, 16), floats(2, 16)]),
    ):
        call(*arrays)
        for index, array in enumerate(arrays):
            for wrong in wrong_kinds(array):
                with pytest.raises((TypeError, ValueError, BufferError)):
                    call(*arrays[:index], wrong, *arrays[index + 1 :])


def with_and_without_avx512(work):
    if not _kernels.use_avx512(True):
        pytest.skip("this processor has no AVX-512 with VNNI")
    wide = work()
    _kernels.use_avx512(False)
    try:
        return wide, work()
    finally:
        _kernels.use_avx512(True)


@pytest.mark.parametrize("kind", ["I8", "I8/16", "BF16", "F16", "F32"])
def test_avx_512_gives_the_bits_of_avx2_in_a_product(kind):
    random = np.random.default_rng(0)
    matrix = PackedMatrix.stack([weight(random, kind, 176, 592)], random.normal(size=176).astype(np.float32))
    tokens = random.normal(size=(83, 592)).astype(np.float32)
    wide, narrow = with_and_without_avx512(lambda: [product(matrix, tokens[:count]) for count in (*range(1, 17), 83)])
    assert all(map(np.array_equal, wide, narrow))


@pytest.mark.parametrize("rank", [1, 5, 16])
def test_avx_512_gives_the_bits_of_avx2_with_a_lora(rank):
    random = np.random.default_rng(0)
    matrix, (lora, _) = PackedMatrix.stack([weight(random, "I8", 160, 64)]), random_lora(random, "BF16", rank, "qv", 64)
    tokens = random.normal(size=(83, 64)).astype(np.float32)
    wide, narrow = with_and_without_avx512(lambda: [product(matrix, tokens[:count], lora) for count in (1, 7, 83)])
    assert all(map(np.array_equal, wide, narrow))


@given(st.sampled_from([(1, 1), (3, 1), (4, 2)]), st.sampled_from([16, 48, 64]), st.integers(1, 40), st.integers(1, 9))
def test_attention_is_numpys_at_both_widths(shape, width, length, count):
    (heads, kv_heads), random = shape, np.random.default_rng(0)
    table = np.tile(np.repeat(np.float32([1, 0]), width // 2), (48, 1))  # no rotation
    rows = random.normal(size=(length + count, (heads + 2 * kv_heads) * width)).astype(np.float32)

    def attend():
        layer, output = (heads, kv_heads, width, table, EMPTY, EMPTY, 0.0), np.empty((len(rows), heads * width), "f")
        prompt, own = np.zeros((2, 1, kv_heads, 48 * width), "f"), np.zeros((2, count, kv_heads, 16 * width), "f")
        _kernels.attention(layer, (0, 0, np.int32([]), 0), rows[:length].copy(), prompt, prompt, output[:length])
        index = (length, 0, np.arange(count, dtype=np.int32), count)
        _kernels.attention(layer, index, rows[length:].copy(), prompt, own, output[length:])
        return output

    queries, keys, values = np.split(rows.reshape(len(rows), -1, width), [heads, heads + kv_heads], axis=1)
    keys, values = (each.repeat(heads // kv_heads, axis=1) for each in (keys, values))
    seen = (np.tri(len(rows), dtype=bool) & (np.arange(len(rows)) < length)) | np.eye(len(rows), dtype=bool)
    weights = np.exp(np.einsum("qhw,khw->hqk", queries, keys) / width**0.5) * seen
    expected = np.einsum("hqk,khw->qhw", weights / weights.sum(axis=2, keepdims=True), values)
    np.testing.assert_allclose(attend(), expected.reshape(len(rows), -1), atol=1e-4)
    assert not _kernels.use_avx512(True) or np.array_equal(*with_and_without_avx512(attend))
