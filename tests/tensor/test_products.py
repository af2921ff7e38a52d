import hashlib
import multiprocessing
import os
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from tensor import reference

from bitwright import InputError, NdArrayQTensor, QParams, QuantScheme
from bitwright.tensor.kernels import gemm, gemv

quantize = NdArrayQTensor.quantize
DIRECT = [
    "q8f",
    "q8s,block=32",
    "q8f,block=64,mode=affine",
    "q4f,block=32,store=u32",
    "q4f,block=3x96,store=u32,mode=affine",
    "mxfp4",
    "e2m1,block=16,store=u32",
    "q2f,block=32,store=u32",
    "nf4,block=64,store=u32",
    "nf4,block=48",
    "mxfp8",
    "e5m2,block=row",
]
OTHERS = ["q2f,block=5x7,store=u32", "q8f,block=-1x1,mode=affine"]


def assert_product(result, a, b):
    """Within float32's error on the operands' scale. A constant affine block costs seven bits more."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    assert np.shape(result) == np.shape(a @ b)
    assert result.dtype == np.float32
    assert (
        np.abs(result - a @ b)
        <= (2e-5 if a.size == 1 or b.size == 1 else 2e-6)
        * ((np.abs(a) + np.abs(a).max(initial=0)) @ np.abs(b))
    ).all()


@pytest.mark.parametrize("scheme", DIRECT + OTHERS)
@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (50, 256), (101, 1100)])
def test_products_match_float64(scheme, shape):
    rng = np.random.default_rng(0)
    q = quantize(rng.standard_normal(shape), scheme)
    w = q.dequantize()
    for count in (1, 3, 17, 270):
        x, y = (rng.standard_normal((n, count), np.float32) for n in shape[::-1])
        rounded = reference.round_trip(x[:, :3], QuantScheme("q8s", block=(32, 1)), None)[0]
        assert_product(q @ x, w, x)
        assert_product(x.T.copy() @ q.T, x.T, w.T)
        assert_product(q.T @ y, w.T, y)
        assert_product(y.T.copy() @ q, y.T, w)
        assert_product(q.matmul(x, activations="int8")[:, :3], w, rounded)
        assert_product(q.T.rmatmul(x.T, activations="int8")[:3], rounded.T, w.T)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40,), (40,)),
        ((40,), (40, 3)),
        ((5, 40), (40,)),
        ((40,), (2, 40, 3)),
        ((2, 5, 40), (40,)),
        ((2, 5, 40), (40, 3)),
        ((5, 40), (4, 2, 40, 3)),
        ((2, 1, 5, 40), (3, 40, 6)),
        ((0, 4), (4, 3)),
        ((2, 0), (0, 3)),
        ((0, 2, 4), (4, 3)),
    ],
)
@reference.MAY_CLAMP
def test_shapes_follow_numpy(left, right):
    rng = np.random.default_rng(0)
    for _ in range(8):
        a, b = (quantize(rng.standard_normal(s), reference.random_scheme(rng, len(s))) for s in (left, right))
        for result in (a @ np.asarray(b), np.asarray(a) @ b, a @ b, np.matmul(a, b)):
            assert_product(result, a, b)
        if b.rank > 1:
            assert_product(np.asarray(a) @ b.mT.copy().mT, a, b)


@pytest.mark.parametrize("scheme", DIRECT)
def test_extreme_operands(scheme):
    q = quantize(np.repeat([[-1.0], [1], [0]], 512, axis=1), scheme)
    for size in (1, -1e-30, 1e30):
        x = np.full(512, size, np.float32)
        assert_product(q @ x, q, x)
        assert_product(q.matmul(x, "int8"), q, x)
    zeros = quantize(np.zeros((3, 512)), scheme)
    assert not (zeros @ np.random.default_rng(0).standard_normal(512)).any()
    x[7] = np.nan
    assert np.isnan(q @ x).all()
    with pytest.raises(InputError, match=r"index \(7,\)"):
        q.matmul(x, "int8")
    with pytest.raises(InputError, match=r"\(3, 512\) and \(3,\)"):
        q @ np.ones(3)


@pytest.mark.parametrize(
    ("name", "dtype", "stall"), [("f16", np.float16, 2048), ("bf16", ml_dtypes.bfloat16, 256)]
)
def test_narrow_accumulators_round_after_each_addition(name, dtype, stall):
    scheme, rng = QuantScheme("q4s", block=32, acc_precision=name), np.random.default_rng(0)
    ones = quantize(np.ones(5000), scheme)
    assert ones.sum() == np.sum(ones) == np.add.reduce(ones) == ones @ np.ones(5000) == stall
    q, x = quantize(rng.standard_normal((9, 300)), scheme), rng.standard_normal((300, 20), np.float32)
    product, total = np.zeros((9, 20), np.float32), np.zeros(9, np.float32)
    for column, row in zip(q.dequantize().T, x, strict=True):
        product = (product + np.outer(column, row)).astype(dtype).astype(np.float32)
        total = (total + column).astype(dtype).astype(np.float32)
    assert np.array_equal(q @ x, product)
    assert np.array_equal(x.T @ q.T.copy(), product.T)
    assert np.array_equal(q.sum(-1), total)
    assert np.array_equal(q.mean(1, keepdims=True), total[:, None] / 300)
    assert np.isinf(quantize([6e4, 6e4], scheme).sum()) == (name == "f16")


def test_products_and_lookups_never_build_the_float_matrix():
    q = quantize(np.ones((2048, 2048), np.float32), "q4f,block=32,store=u32")
    x = np.ones((2048, 16), np.float32)
    for use in (
        lambda: q @ x,
        lambda: x.T @ q,
        lambda: x.T @ q.T,
        lambda: q @ x[:, 0],
        lambda: q[[1, 5], 3:],
    ):
        use()
        tracemalloc.start()
        use()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < q.size * 4 / 8


def digest():
    rng, total = np.random.default_rng(0), hashlib.sha256()
    w, x = rng.standard_normal((1500, 3100), np.float32), rng.standard_normal((3100, 20), np.float32)
    for scheme in ("q4f,block=32,store=u32", "nf4,block=64x64"):
        q = quantize(w, scheme)
        for result in (q.qtensor, q.dequantize(), q @ x, q @ x[:, 0], q.matmul(x, "int8"), x[:1500, 0] @ q):
            total.update(result.tobytes())
    return total.hexdigest()


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    digests = set()
    for threads in (1, 2, 5):
        for module in ("kernels.threads", "encoding", "products.matrix"):
            monkeypatch.setattr(f"bitwright.tensor.{module}.thread_count", lambda n=threads: n)
        digests.add(digest())
    with ThreadPoolExecutor(2) as pool:
        digests.update(pool.map(lambda _: digest(), range(2)))
    assert len(digests) == 1


def check_the_largest_sums(scheme):
    for weight in (-1, 1):
        q = quantize(np.full((5, 512), 1.99 * weight), scheme)
        for bits in (0x3FFFFFFF, 0x3FFDFE00, 0x3F820200, 0x3FFFF000, 0x3F800FFC):  # digits at their limits
            x = np.full(512, bits, np.uint32).view(np.float32)
            assert_product(q @ x, q, x)
            assert_product(q @ -x, q, -x)


@pytest.mark.parametrize("scheme", DIRECT)
def test_the_largest_sums_do_not_overflow_the_integer_kernels(scheme):
    check_the_largest_sums(scheme.removesuffix(",mode=affine"))


@pytest.mark.parametrize("scheme", DIRECT)
def test_these_formats_are_multiplied_without_decoding(scheme, monkeypatch):
    q = quantize(np.random.default_rng(0).standard_normal((9, 300)), scheme)
    monkeypatch.delattr(gemv, "multiply_few")
    assert_product(q @ np.ones(300), q, np.ones(300))


def check_every_code(value):
    """Each finite code alone, against `ml_dtypes`."""
    levels = np.arange(256, dtype=np.uint8).view(reference.FLOATS[value])
    levels = levels[np.isfinite(levels.astype(np.float32))]
    q = NdArrayQTensor(np.diag(levels), value, [QParams(1.0)])
    assert np.array_equal(q @ np.ones(levels.size), levels.astype(np.float32))


@pytest.mark.parametrize("value", ["e4m3", "e5m2"])
def test_every_fp8_code_is_multiplied_exactly(value):
    check_every_code(value)


def check_each_instruction():
    """Reaches all of `kernels.instructions`. Returns a digest of what every processor must give alike."""
    rng, total = np.random.default_rng(0), hashlib.sha256()
    w, x = rng.standard_normal((30, 1100), np.float32), rng.standard_normal((1100, 2), np.float32)
    for scheme in ("q8f,block=64,mode=affine", "mxfp4", "nf4,block=64,store=u32"):
        q = quantize(w, scheme)
        assert_product(q @ x, q, x)
        total.update(q.qtensor.tobytes() + q.dequantize().tobytes())
    check_the_largest_sums("q8f")
    check_the_largest_sums("mxfp4")
    check_every_code("e4m3")
    return total.hexdigest()


def check_the_matrix_product_keeps_its_sums_in_registers(register):
    """Left to itself, LLVM spills them on Zen 3, which halves the speed."""
    rng = np.random.default_rng(0)
    q, x = quantize(rng.standard_normal((30, 300))), rng.standard_normal((300, 40), np.float32)
    assert_product(q @ x, q, x)
    assembly = "".join(gemm.multiply.inspect_asm().values())
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", assembly, re.MULTILINE)
    inner = [body for _, body in loops if body.count("vfmadd") >= 12]
    assert len(inner) == 2
    assert all(register in body and "(%rsp)" not in body for body in inner)


AVX2 = ["avx2", "fma", "f16c"]
PROCESSORS = {"generic": [], "znver3": AVX2, "skylake-avx512": [*AVX2, "avx512f", "avx512bw", "avx512vl"]}


def run_as(processor, cache, *arguments):
    """Python, with kernels compiled for another processor. Other tests take this one's path, such as VNNI."""
    if not all(map(get_host_cpu_features().get, PROCESSORS[processor])):
        pytest.skip(f"needs {PROCESSORS[processor]}")
    settings = {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in PROCESSORS[processor]),
        "NUMBA_CACHE_DIR": str(cache),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    child = subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout.strip()


@pytest.mark.parametrize(
    ("processor", "register"),
    [("generic", ""), ("znver3", "%ymm"), pytest.param("skylake-avx512", "%zmm", marks=pytest.mark.heavy)],
)
def test_each_instruction_on_other_processors(processor, register, tmp_path):
    code = "from tensor.test_products import *; print(check_each_instruction())"
    code += f"; check_the_matrix_product_keeps_its_sums_in_registers({register!r})" if register else ""
    assert run_as(processor, tmp_path, "-c", code) == check_each_instruction()


@pytest.mark.heavy
@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_format_on_other_processors(processor, tmp_path):
    run_as(processor, tmp_path, "-m", "pytest", "-q", __file__, "-k", "not other_processors")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_kernels_work_after_a_fork(monkeypatch):
    monkeypatch.setattr("bitwright.tensor.kernels.threads.thread_count", lambda: 2)
    x = np.random.default_rng(0).standard_normal(2**20, np.float32)
    expected = quantize(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(quantize, (x,)).get(60) == expected


def test_leaving_the_integer_kernels_is_logged(caplog):
    q = quantize(np.ones((3, 64)))
    with caplog.at_level("INFO", "bitwright"):
        q @ np.ones(64)
        assert not caplog.text
        q @ np.full(64, 1e30)
    assert "in floats" in caplog.text
