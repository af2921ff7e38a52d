import copy
import math
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bitwright import CalibStats, InputError, Observer, QuantizationParams
from bitwright.calibration.ranges import aciq_widths

FIXTURE = Path(__file__).parent / "fixtures" / "observer-v1.safetensors"
METHODS = ["minmax", "percentile", "mse", "kl", "aciq"]


def observe(*batches, **options):
    observer = Observer(**options)
    for batch in batches:
        observer.update(batch)
    return observer


def true_p99(x):
    return float(np.sort(np.abs(x.ravel()))[math.ceil(0.99 * x.size) - 1])


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        (
            [[1, 2, 3], [-1, 0, 4]],
            {"min": -1, "max": 4, "mean": 1.5, "std_dev": 1.707825, "p99": 4, "suggested_scale": 0.03149606},
        ),
        (range(1, 101), {"mean": 50.5, "std_dev": 28.86607, "p99": 99, "suggested_scale": 0.7795276}),
        ([np.zeros(199, np.float32), [5]], {"p99": 0, "suggested_scale": 0.03937008}),
        ([[0, 0]], {"suggested_scale": 0.007874016}),
        ([[[1, 2], [3]], [], np.float16([[6]])], {"mean": 3, "max": 6}),
    ],
)
def test_worked_examples(batches, expected):
    stats = CalibStats.collect(batch for batch in batches)
    assert {name: getattr(stats, name) for name in expected} == pytest.approx(expected, rel=1e-6)
    assert pickle.loads(pickle.dumps(stats)) == stats


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batch"),
        ([[], []], "batch 1"),
        ([[1], np.float32([1, np.nan])], r"Batch 1 holds nan at index \(1,\)"),
        ([[1], [2], [-np.inf]], "Batch 2"),
        ([["a"]], "Batch 0"),
        ([[1, None]], "Batch 0"),
        (3, "iterable"),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises(InputError, match=message):
        CalibStats.collect(batches)


def test_a_refused_batch_leaves_no_trace():
    observer, good = Observer(), np.float32([1, 0, -2])
    with pytest.raises(InputError):
        observer.update(np.float32([1, np.inf, 0]))
    observer.update(good)
    assert observer == observe(good)
    assert observer.count == observer.state()["counts"].sum() == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_deviation_is_stable_beside_a_large_mean(dtype):
    x = np.random.default_rng(0).normal(1e6, 1, 300_000).astype(dtype)
    assert CalibStats.collect(np.split(x, 3)).std_dev == pytest.approx(x.astype(np.float64).std(), rel=1e-9)


def test_p99_is_exact_up_to_a_million_values_and_memory_then_stops_growing():
    x = np.random.default_rng(0).standard_normal(2**20, np.float32)
    observer = observe(*np.split(x, 4))
    assert observer.stats().p99 == true_p99(x)
    observer.update(x)
    assert observer.stats().p99 == pytest.approx(true_p99(x), rel=0.005)
    assert len(pickle.dumps(observer)) < 80_000


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float32, s) for s in (1e-42, 1e-38, 1, 1e36)]
    + [(np.float64, s) for s in (1e-320, 1e-200, 1e306)]
    + [(ml_dtypes.bfloat16, 1), (np.int32, 1e6)],
)
def test_the_histogram_serves_any_magnitude(dtype, size):
    x = (np.random.default_rng(0).laplace(size=20_000) * size).astype(dtype)
    observer = observe(*np.split(x, 4), exact_values=0)
    stats, wide = observer.stats(), x.astype(np.float64)
    assert stats.p99 == pytest.approx(true_p99(wide), rel=0.005, abs=0)
    assert stats.std_dev == pytest.approx((wide / size).std() * size, rel=1e-3, abs=0)
    assert Observer.from_state(observer.state()) == observer
    for method in METHODS:
        low, high = observer.range(method)
        assert wide.min() <= low < 0 < high <= wide.max()


def test_the_kernel_counts_as_a_naive_histogram_does():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2**32, 30_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([x[np.isfinite(x)], np.float32([0, -0.0] * 99)])
    bins = [math.copysign(math.floor(abs(m) * 256) * 2.0**e, m) for m, e in map(math.frexp, x.tolist())]
    fast, wide = observe(x).state(), observe(x.astype(np.float64)).state()
    assert np.array_equal(fast["counts"], np.unique(bins, return_counts=True)[1])
    assert np.array_equal(fast["keys"], wide["keys"])


@pytest.mark.parametrize("exact_values", [0, 4000, 2**20])
@pytest.mark.parametrize("axis", [None, -1])
def test_merging_does_not_depend_on_the_split(exact_values, axis):
    x = np.random.default_rng(0).standard_normal((2000, 3), np.float32)
    whole, a, b = (
        observe(*parts, axis=axis, exact_values=exact_values) for parts in ([x], [x[:7], x[7:900]], [x[900:]])
    )
    before = copy.copy(a)
    merged = b.merge(a).merge(Observer(axis))
    assert a == before
    assert (merged.count, merged.stats().p99) == (6000, whole.stats().p99)
    assert merged.stats().std_dev == pytest.approx(x.astype(np.float64).std())
    assert np.array_equal(merged.state()["counts"], whole.state()["counts"])
    assert np.array_equal(merged.range("mse"), whole.range("mse"))


def test_channels_are_observed_apart():
    x = np.random.default_rng(0).standard_normal((50, 3, 40), np.float32) * np.float32([[1], [10], [100]])
    observer = observe(x, axis=1)
    assert np.array_equal(observer.max, x.max((0, 2)))
    assert observer.stats(2) == observe(x[:, 2]).stats()
    assert observer.range("mse")[1][1] == observe(x[:, 1]).range("mse")[1]
    for bad, message in [(np.ones((1, 4)), "4 channels"), (np.ones(3), "no axis 1")]:
        with pytest.raises(InputError, match=message):
            observer.update(bad)


def error(x, bounds, qtype, symmetric):
    params = QuantizationParams.from_min_max(*bounds, qtype, symmetric)
    return np.mean((params.dequantize(params.quantize(x)) - x) ** 2)


SHAPES = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "rectified": lambda rng, n: np.maximum(rng.laplace(size=n), 0),
    "skewed": lambda rng, n: rng.gamma(2, size=n) - rng.laplace(1, 0.3, n),
    "saturated": lambda rng, n: np.clip(rng.normal(2, 3, n), 0, 6),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("qtype", "symmetric"), [("uint8", False), ("uint4", False), ("int8", True)])
def test_least_squared_error_matches_a_search_on_the_data(shape, qtype, symmetric):
    x = SHAPES[shape](np.random.default_rng(0), 30_000).astype(np.float32)
    shares = np.linspace(0.3, 1, 12)
    best = min(error(x, (x.min() * a, x.max() * b), qtype, symmetric) for a in shares for b in shares)
    for exact_values in (0, 2**20):
        found = observe(x, exact_values=exact_values).range("mse", qtype, symmetric)
        assert error(x, found, qtype, symmetric) < 1.02 * best


def test_aciq_gives_the_published_clipping_points():
    np.testing.assert_allclose([aciq_widths(bits)[1] for bits in (2, 3, 4)], [2.83, 3.89, 5.03], atol=0.01)
    x = np.random.default_rng(0).laplace(3, 2, 200_000)
    assert observe(x).range("aciq", "int4") == pytest.approx((3 - 10.06, 3 + 10.06), abs=0.15)


def test_percentile_and_divergence_drop_an_outlier_and_keep_the_bulk():
    x = np.append(np.random.default_rng(0).standard_normal(200_000), 60).astype(np.float32)
    observer = observe(x, exact_values=0)
    assert observer.range("percentile", percentile=99) == pytest.approx(np.percentile(x, [1, 99]), rel=0.005)
    assert 3 < observer.range("kl", "int8", symmetric=True)[1] < 20
    assert observe(np.linspace(-1, 1, 50_000)).range("kl") == pytest.approx((-1, 1), abs=0.02)


@pytest.mark.parametrize(
    "values", [[0], [3, 3], [0, 1], [-2, -1], [0] * 99_999 + [5], [1e6, 1e6 + 1], [-1e-45, 1e38]]
)
@pytest.mark.parametrize("exact_values", [0, 2**20])
@pytest.mark.filterwarnings("error")
def test_degenerate_data_gives_usable_ranges(values, exact_values):
    x = np.float32(values)
    observer = observe(x, exact_values=exact_values)
    assert observer.histogram(7)[0].sum() == x.size
    for method in METHODS:
        for qtype in ("uint8", "int4", "int16"):
            low, high = observer.range(method, qtype)
            assert x.min() <= low <= high <= x.max()
            assert (low < high) == (x.min() < x.max())
            low, high = observer.range(method, qtype, symmetric=True)
            assert -low == high <= np.abs(x).max()


def test_the_histogram_follows_numpy():
    x = np.random.default_rng(0).standard_normal(100_000)
    counts, edges = np.histogram(x, 20)
    assert np.array_equal(observe(x).histogram(20)[0], counts)
    estimate, own_edges = observe(x, exact_values=0).histogram(20)
    np.testing.assert_allclose(own_edges, edges)
    np.testing.assert_allclose(estimate, counts, atol=25)


def test_files_round_trip_and_carry_a_version(tmp_path):
    observer = Observer.load(FIXTURE)
    assert (observer.count, observer.max.tolist(), observer.stats().p99) == (6, [3, 4], 4)
    observer.update([[9, -9]])
    observer.save(tmp_path / "saved")
    assert Observer.load(tmp_path / "saved") == pickle.loads(pickle.dumps(observer)) == observer
    assert Observer.from_state(Observer().state()) == Observer()
    state = observer.state()
    state["header"][0] = 2
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        Observer.from_state(state)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_files_raise_only_our_errors(tmp_path):
    rng, seed, refused = np.random.default_rng(0), FIXTURE.read_bytes(), 0
    for trial in range(1500):
        data = bytearray(seed)
        data[rng.integers(len(data))] = rng.choice([0, 255, rng.integers(256), *b"0129"])
        (tmp_path / "damaged").write_bytes(data[: rng.integers(len(data))] if trial % 10 == 0 else data)
        try:
            observer = Observer.load(tmp_path / "damaged")
            observer.stats(), observer.histogram(), observer.range(METHODS[trial % 5])
        except InputError:
            refused += 1
    assert 500 < refused < 1500


def test_statistics_do_not_depend_on_the_thread_count(monkeypatch):
    x = np.maximum(np.random.default_rng(0).standard_normal(3_000_001, np.float32), 0)
    observers = []
    for threads in (1, 4, 2):
        monkeypatch.setattr("bitwright.tensor.kernels.threads.thread_count", lambda n=threads: n)
        observers.append(observe(x))
    assert observers[0] == observers[1] == observers[2]
    assert observers[0].state()["counts"][0] == np.count_nonzero(x == 0)
    assert (observers[0].max, observers[0].stats().mean) == (x.max(), pytest.approx(x.mean(dtype=np.float64)))
