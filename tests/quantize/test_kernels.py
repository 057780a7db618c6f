"""The C kernels, with and without AVX2, give the same bits as the numpy kernels."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantize.build import build
from quantize.kernels import BF16, CODES, DTYPES, F16, F32, FP8, PACKED4, TILE, numpy_kernels

BITS = {BF16: np.uint16, F16: np.uint16, F32: np.uint32}
INFINITY = {BF16: 0x7F80, F16: 0x7C00, F32: 0x7F800000}


@pytest.fixture(scope="module")
def native():
    if not shutil.which("cc"):
        return pytest.importorskip("quantize._kernels", reason="this machine has no C compiler")
    from quantize import _kernels

    return _kernels


def run_kernel(quantize, weights, dtype, code, group, *more):
    values = memoryview(bytearray(weights.size // (2 if code == PACKED4 else 1)))
    scales = memoryview(bytearray(weights.nbytes // group))
    sums = quantize(weights.data.cast("B"), dtype, code, group, values, scales, *more)
    return sums and (sums, bytes(values), bytes(scales))


def assert_same(native, *job):
    expected = run_kernel(numpy_kernels.quantize, *job)
    assert run_kernel(native.quantize, *job) == expected
    assert run_kernel(native.quantize, *job, True) == expected
    return expected


@pytest.mark.parametrize("code", CODES.values())
@pytest.mark.parametrize("dtype", DTYPES.values())
@given(seed=st.integers(0, 2**32), group=st.sampled_from([2, 30, 32, 64, 100, 128, 576]), spread=st.floats(0.001, 1))
def test_any_finite_bits(native, dtype, code, seed, group, spread):
    """Each group draws from its own band of magnitudes, from subnormal up to the largest."""
    rng = np.random.default_rng(seed)
    top = rng.integers(0, INFINITY[dtype], (20, 1))
    sizes = np.maximum(top - rng.integers(0, spread * INFINITY[dtype], (20, group)), 0)
    signs = rng.integers(0, 2, sizes.shape) << (31 if dtype == F32 else 15)
    (error, norm), *_ = assert_same(native, (sizes | signs).astype(BITS[dtype]), dtype, code, group)
    assert 0 <= error <= norm < float("inf")


@pytest.mark.parametrize("code", CODES.values())
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_16_bit_number_as_the_largest_of_its_group(native, dtype, code):
    sizes = np.arange(INFINITY[dtype], dtype=np.uint16)
    assert assert_same(native, np.stack([sizes, sizes // 2, sizes | 0x8000, sizes * 0], 1), dtype, code, 2)


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("place", [0, 33, 99])
@pytest.mark.parametrize("mantissa", [0, 1])
def test_what_is_not_finite_is_found_anywhere(native, dtype, place, mantissa):
    weights = np.full(100, INFINITY[dtype] - 1, BITS[dtype])
    assert native.all_finite(weights.data.cast("B"), dtype) and numpy_kernels.all_finite(weights.data.cast("B"), dtype)
    weights[place] = INFINITY[dtype] + mantissa
    assert not native.all_finite(weights.data.cast("B"), dtype) and not numpy_kernels.all_finite(
        weights.data.cast("B"), dtype
    )
    assert all(assert_same(native, weights, dtype, code, 100) is None for code in CODES.values())


def test_fp8_rounds_as_torch_does():
    every = (torch.arange(2**16, dtype=torch.int32) << 16).view(torch.float32)
    weights = every[every.abs() <= 448]
    _, values, scales = run_kernel(numpy_kernels.quantize, weights.numpy(), F32, FP8, len(weights))
    assert np.frombuffer(scales, np.float32) == 1
    assert values == weights.to(torch.float8_e4m3fn).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(("group", "values", "scales"), [(0, 64, 2), (48, 64, 2), (64, 63, 2), (64, 64, 1)])
def test_buffers_that_do_not_fit_are_not_written(native, group, values, scales):
    with pytest.raises(ValueError, match="do not fit"):
        native.quantize(bytes(128), BF16, FP8, group, bytearray(values), bytearray(scales))


@pytest.mark.parametrize("profile", ["w8a16", "w8a8", "fp8", "w4a16"])
def test_a_machine_without_a_compiler_builds_the_same_artifact(native, profile, pristine, tmp_path, monkeypatch):
    source = str(pristine("llama", hidden_size=256, intermediate_size=1056))
    manifests = []
    for implementation in (native, numpy_kernels):
        monkeypatch.setattr("quantize.artifact.shard_writer.load_kernels", lambda chosen=implementation: chosen)
        manifests.append(build(source, str(tmp_path / implementation.__name__), profile).manifest)
    assert manifests[0] == manifests[1]


@pytest.mark.parametrize("dtype", DTYPES.values())
@given(seed=st.integers(0, 2**32), rows=st.integers(1, 5), columns=st.integers(1, 100), rank=st.integers(0, 9))
def test_an_adapters_product_is_added_to_the_same_bits(native, dtype, seed, rows, columns, rank):
    rng = np.random.default_rng(seed)
    size = np.float32(10.0 ** rng.integers(-9, 5))
    block = bytes(numpy_kernels.to_bytes(rng.standard_normal((rows, columns), np.float32) * size, dtype))
    left = rng.standard_normal((rows, rank), np.float32) * size
    right = rng.standard_normal((-(-columns // TILE), rank, TILE), np.float32)

    def merged(add_product, *more):
        add_product(memoryview(result := bytearray(block)), dtype, columns, left, right, *more)
        return result

    assert merged(native.add_product) == merged(native.add_product, True) == merged(numpy_kernels.add_product)


def test_a_wrong_type_or_shape_is_refused(native):
    block, left, right = bytearray(4 * TILE), np.ones((2, 4), np.float32), np.ones((1, 4, TILE), np.float32)
    native.add_product(block, BF16, TILE, left, right)
    for call in (
        lambda: native.add_product(block, BF16, TILE, left.view(np.int32), right),
        lambda: native.add_product(block, BF16, TILE, left, right.view(np.float64)),
        lambda: native.add_product(block, BF16, TILE, left.reshape(4, 2), right),
        lambda: native.add_product(block, BF16, TILE, left, right.reshape(1, TILE, 4)),
        lambda: native.add_product(block, 3, TILE, left, right),
        lambda: native.all_finite(np.ones(4), F32),
        lambda: native.all_finite(bytes(6), F32),
        lambda: native.quantize(bytes(128), BF16, 4, 64, bytearray(64), bytearray(2)),
        lambda: native.quantize(bytes(128), -1, FP8, 64, bytearray(64), bytearray(2)),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
