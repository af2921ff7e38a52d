import copy
import pickle

import numpy as np
import pytest
from tensor import reference

from bitwright import BitwrightWarning, InputError, NdArrayQTensor, QParams, QuantScheme
from bitwright.tensor.formats import NF4_TABLE

quantize = NdArrayQTensor.quantize
X = [-1.8, -1, 0, 0.5]


@pytest.mark.parametrize(
    ("x", "scheme", "scales", "codes"),
    [
        (X, "q8s", [0.01417323], [-127, -71, 0, 35]),
        (X, "q8f", [0.01411765], [-128, -71, 0, 35]),
        (X, "q4s", [0.2571428], [-7, -4, 0, 2]),
        ([1, -0.25, 10, 4], "q8s,block=2", [1 / 127, 10 / 127], [127, -32, 127, 51]),
    ],
)
def test_worked_examples(x, scheme, scales, codes):
    q = quantize(x, scheme)
    assert [each.scale for each in q.qparams] == pytest.approx(scales, rel=1e-6)
    assert q.qtensor.tolist()[1:] == codes[1:]
    assert q.qtensor[0] in (codes[0], max(codes[0], -127))  # -127.5 is a near tie


def test_defaults_and_properties():
    q = quantize(np.ones((3, 40)))
    assert q.scheme == q.default_scheme() == QuantScheme("q8f", "f32", "native", None, "symmetric")
    assert (q.acc_precision().name, q.propagation().name, q.strategy().level) == ("F32", "INHIBIT", "tensor")
    assert (q.dtype, q.shape, q.rank, q.nbytes, len(q)) == (np.float32, (3, 40), 2, 124, 3)
    packed = quantize(np.arange(-7, 2), QuantScheme(value="q4s", block=(1, 32), store="u32"))
    assert packed.qtensor.tolist() == [0x0FEDCBA9, 1]
    assert repr(packed.scheme) == "QuantScheme(value='q4s', store='u32', block=(1, 32))"


@pytest.mark.parametrize("rank", range(5))
@reference.MAY_CLAMP
def test_every_scheme_matches_its_reference_implementation(rank):
    rng = np.random.default_rng(rank)
    for _ in range(150):
        x, scheme = reference.random_array(rng, rank), reference.random_scheme(rng, rank)
        q, (expected, qparams) = quantize(x, scheme), reference.round_trip(x, scheme, NF4_TABLE)
        assert QuantScheme.parse(str(scheme)) == scheme
        assert q.dequantize().dtype == np.float32
        assert np.array_equal(q.dequantize(), expected), scheme
        assert not x.size or [(p.scale, p.zero_point) for p in q.qparams] == qparams
        assert np.array_equal(q.strategy().dequantize(q.strategy().quantize(x)), expected)
        assert pickle.loads(pickle.dumps(q)) == copy.deepcopy(q) == q.copy() == q


@pytest.mark.parametrize(
    "block", [None, (1, -1), (-1, 1), (2, -1), (2, 48), (1, 5000), (1, 140_000), (1, 1000)]
)
@pytest.mark.parametrize("mode", ["symmetric", "affine"])
def test_tensors_that_span_many_tasks(block, mode):
    shape = (700, 600) if block == (-1, 1) else (3, 150_001 if block != (2, 48) else 9001)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    scheme = QuantScheme("q4f", store="u32", block=block, mode=mode)
    assert np.array_equal(quantize(x, scheme).dequantize(), reference.round_trip(x, scheme, None)[0])


@pytest.mark.parametrize("value", reference.FLOATS)
def test_every_half_precision_value_rounds_as_ml_dtypes_does(value):
    x = np.arange(65536, dtype=np.uint16).view(np.float16)
    finite = x[np.isfinite(x)].astype(np.float32)
    expected = np.clip(finite, -reference.LARGEST[value], reference.LARGEST[value]).astype(
        reference.FLOATS[value]
    )
    strategy = NdArrayQTensor(np.zeros(finite.size), value, [QParams(1)]).strategy()
    codes = strategy.quantize(finite)
    assert codes.dtype == expected.dtype
    assert codes.tobytes() == expected.tobytes()
    assert strategy.dequantize(codes).tobytes() == expected.astype(np.float32).tobytes()
    for bad in x[~np.isfinite(x)]:
        with pytest.raises(InputError):
            quantize(bad, value)


def test_nf4_is_the_published_table_and_ties_go_to_the_even_code():
    np.testing.assert_allclose(NF4_TABLE, reference.normal_float_table(), atol=3e-7)
    assert quantize([1, NF4_TABLE[8] / 2, NF4_TABLE[6] / 2], "nf4").qtensor.tolist() == [15, 8, 6]


@pytest.mark.parametrize("scale", reference.SCALES)
@pytest.mark.parametrize("value", reference.VALUES)
@reference.MAY_CLAMP
def test_scales_stay_positive_and_finite_at_any_magnitude(value, scale):
    top = np.finfo(np.float32).max
    x = np.float32([[0, 0], [1e-45, 0], [1e-39, -1e-40], [1e-12, 0], [-1e12, 5], [-top, top]])
    q = quantize(x, QuantScheme(value, scale, block=2))
    assert all(0 < each.scale < np.inf for each in q.qparams)
    assert np.isfinite(q.dequantize()).all()
    assert not q.dequantize()[0].any()


@pytest.mark.parametrize("more", ["block=row", "block=1x2", "block=row,mode=affine"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_scale_that_its_type_cannot_hold_warns(more, transposed, recwarn):
    def messages(peaks, scale):
        x, scheme = np.outer(peaks, [1, -1]), QuantScheme.parse(f"q8s,scale={scale},{more}")
        quantize(x.T, scheme.with_block((2, 1))) if transposed else quantize(x, scheme)
        found = [recwarn.pop(BitwrightWarning) for _ in list(recwarn)]
        assert all(each.filename == __file__ for each in found)
        return [str(each.message).split(",")[0] for each in found]

    assert not messages([0, 1, 127 * 65504, 127 * 2.0**-24], "f16")
    assert not messages([1e9, 1e-9], "f32")
    assert messages([0, 1, 1e-9, *[1e9] * 9], "f16") == [
        "The tensor has scales too small for f16 in 1 of 12 blocks",
        "The tensor has scales too large for f16 in 9 of 12 blocks",
    ]
    assert messages([1e5], "ue4m3") == ["The tensor has scales too large for ue4m3 in 1 of 1 blocks"]


def test_affine_extremes():
    top = np.finfo(np.float32).max
    assert np.isfinite(quantize([-top, top], "q8f,mode=affine").dequantize()).all()
    assert quantize([5, 5, -3, -3], "q4f,mode=affine,block=2").tolist() == [5, 5, -3, -3]
    far = np.float32([1e6, 1e6 + 0.5, 1e6 + 1])
    assert np.abs(quantize(far, "q8f,mode=affine") - far).max() <= 0.0625
    with pytest.raises(InputError, match=r"Block \(1,\).*32 bits"):
        quantize([0, 1, 2**24 - 1, 2**24], "q8f,mode=affine,block=2")


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("scheme", ["q8f", "q4f,block=32,store=u32", "nf4,block=2x3", "q2f,mode=affine"])
def test_values_that_are_not_finite_are_named(bad, scheme):
    x = np.ones((4, 70))
    x[2, 69] = bad
    with pytest.raises(InputError, match=r"index \(2, 69\)"):
        quantize(x, scheme)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantize(["a"]), "real numbers"),
        (lambda: quantize([1j]), "real numbers"),
        (lambda: quantize([[1], [1, 2]]), "not an array"),
        (lambda: quantize([1], 4), "QuantScheme"),
        (lambda: quantize([1], "q3f"), "q4f"),
        (lambda: quantize([1], "q4f,blok=2"), "blok"),
        (lambda: quantize([1], "q4f,block=big"), "sizes"),
        (lambda: quantize([1], "q4f,block=0"), "above 0"),
        (lambda: quantize([1], "q4f,block=4x4"), "more axes"),
        (lambda: quantize([1], "e4m3,mode=affine"), "zero point"),
        (lambda: quantize([1]).strategy().quantize([1, 2]), "shape"),
        (lambda: NdArrayQTensor([8], "q4f", [QParams(1)]), "code 8"),
        (lambda: NdArrayQTensor([300], "q8f", [QParams(1)]), "code 300"),
        (lambda: NdArrayQTensor([1, 2], "q8f,block=1", [QParams(1)]), "each block"),
        (lambda: NdArrayQTensor([1], "q8f,scale=f16", [QParams(1e9)]), "F16"),
        (lambda: NdArrayQTensor([1], "q8f", [QParams(1, 2)]), "affine"),
        (lambda: NdArrayQTensor([1], "q4f,store=u32", [QParams(1)]), "shape"),
        (lambda: np.add(1, 1, out=quantize(1)), "in place"),
        (lambda: np.copyto(quantize([1]), 2), "in place"),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()


def random_key(rng, shape):
    def part(n):
        ends = [int(i) for i in rng.integers(-n - 1, n + 2, 2)]
        options = [slice(None), slice(*ends, int(rng.choice([1, 2, 3, -1, -2]))), slice(ends[0], None)]
        return (options + ([int(rng.integers(-n, n)), rng.integers(0, n, 3)] if n else []))[
            rng.integers(5 if n else 3)
        ]

    return tuple(part(n) for n in shape[: rng.integers(len(shape) + 1)])


def random_moves(rng, shape):
    rank, size = len(shape), int(np.prod(shape))
    order, key, mask = rng.permutation(rank), random_key(rng, shape), rng.random(shape) < 0.3
    yield from (
        lambda a: a.reshape(shape[::-1]),
        lambda a: np.reshape(a, (1, size), order="F"),
        lambda a: a.ravel(),
        lambda a: a.T,
        lambda a: np.transpose(a, order),
        np.flip,
        np.squeeze,
        lambda a: np.broadcast_to(a[..., None], (2, *shape, 3)),
        lambda a: a[key],
        lambda a: a[mask],
        lambda a: np.tile(a, 2),
        lambda a: np.stack([a, np.flip(a)], axis=-1),
    )
    if rank and size:
        axis = int(rng.integers(rank))
        ids, rows = rng.integers(0, shape[axis], (2, 3)), rng.integers(0, shape[0], (2, 2))
        gather = rng.integers(0, shape[axis], shape)
        yield from (
            lambda a: np.take(a, ids, axis),
            lambda a: np.take_along_axis(a, gather, axis),
            lambda a: a[rows],
            lambda a: a[rows.tolist(), ...],
            lambda a: a[-1],
            lambda a: a[1:],
            lambda a: np.flip(a, axis),
            lambda a: np.roll(a, 3, axis),
            lambda a: a.swapaxes(axis, -1),
            lambda a: np.concatenate([a, np.flip(a), a], axis),
        )


@pytest.mark.parametrize("rank", range(5))
@reference.MAY_CLAMP
def test_the_layout_law(rank):
    rng = np.random.default_rng(10 + rank)
    for _ in range(50 if rank < 4 else 15):
        q = quantize(reference.random_array(rng, rank), reference.random_scheme(rng, rank))
        for move in random_moves(rng, q.shape):
            moved, expected = move(q), np.asarray(move(q.dequantize()))
            assert isinstance(moved, NdArrayQTensor)
            assert moved.shape == expected.shape
            assert moved.dequantize().tobytes() == expected.tobytes(), q.scheme
            assert np.array_equal(pickle.loads(pickle.dumps(moved)).dequantize(), expected)


def test_blocks_get_finer_only_where_they_must():
    q = quantize(np.random.default_rng(0).standard_normal((8, 128)), "q4f,block=32,store=u32")
    assert q[2:5, 32:].scheme == q[np.array([[1, 2]])].scheme == q.reshape(16, 64).scheme == q.scheme
    assert np.concatenate([q, q]).nbytes == 2 * q.nbytes
    assert q[:, 8:].scheme.block == (1, 8)
    assert q.T.scheme.block == (32, 1)
    assert q == q.T.copy().T
    assert q != q[::-1]
    assert len(quantize(np.ones((4, 4))).ravel()[3:].qparams) == 1


def test_arithmetic_and_reductions_see_the_values():
    q = quantize(np.random.default_rng(0).standard_normal((5, 40)), "q4f,block=16,mode=affine")
    x = np.asarray(q)
    for use in (
        lambda a: 2 * a - a / 3 + x,
        lambda a: abs(-a) ** 2,
        lambda a: np.exp(a),
        lambda a: a > 0,
        lambda a: a == x,
        lambda a: a.sum(0),
        lambda a: np.mean(a, axis=1, keepdims=True),
        lambda a: a.argmax(1),
        lambda a: a.max() + a.std() + np.linalg.norm(a) + float(a[1, 2]),
        lambda a: np.where(a > 0, a, 0),
        lambda a: np.concatenate([a, x]),
        lambda a: [row.tolist() for row in a],
        lambda a: a.clip(-1, 0.5) + a.clip(max=0) + a.clip(a[0]),
        lambda a: a.round() + a.round(1) + a.round(decimals=2),
        lambda a: a[:, :3].nonzero(),
        lambda a: f"{a[1, 2]:.3f} {a[1, 2]:>12.2e} {a[1, 2]!s} {int(a[0, 0] * 9)} {int(a[1, 1])}",
        lambda a: round(a[1, 2]),
    ):
        assert type(use(q)) is type(use(x))
        assert np.array_equal(use(q), use(x))
    assert f"{q[1, 2]}" == str(x[1, 2])
    assert f"{q[1]}" == repr(q[1])
    total = q
    total += 1
    assert np.array_equal(total, x + 1)
    assert np.array_equal(q, x)


def test_propagation_quantizes_results_again():
    scheme = QuantScheme("q8s", block=(1, 4), propagation="propagate")
    q = quantize(np.random.default_rng(0).standard_normal((3, 8)), scheme)
    assert q + 1 == quantize(q.dequantize() + 1, scheme)
    assert all(isinstance(r, NdArrayQTensor) for r in (q @ np.ones(8), q.sum(), q.mean(0), q.T * 2))
    assert (q > 0).dtype == bool
