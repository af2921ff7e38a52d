import numpy as np
import pytest

from bitwright.recipes.storage.base import Matrix
from bitwright.recipes.storage.blocks import Blocks, HostedBlocks
from bitwright.recipes.storage.int8 import Int8
from bitwright.recipes.storage.packed import Packed
from bitwright.records.layer import Layer
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid, round_int8


def problem(rows=150, columns=70, seed=0):
    """Weights with heavy tails, and the XᵀX of strongly correlated inputs."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((4000, rows)) * np.geomspace(3, 0.1, rows) @ rng.standard_normal((rows, rows))
    return rng.standard_t(5, (rows, columns)).astype(np.float32), (x.T @ x / 4000).astype(np.float32)


def nearest_only(weights):
    return Gptq.none(np.ones(len(weights), np.float32))


def encoded(kind, weights, bits, gptq):
    storage = Int8 if bits == 8 else Packed
    if kind == "nbits":
        storage = HostedBlocks if bits == 6 else Blocks
    layer = Layer("w", "MatMul", "matmul", "w", weights.shape, (0, 1), weights.shape[1])
    grid = Grid.around(weights, paired=True) if kind == "integer" else None
    return storage(bits).encode(Matrix(layer, weights, gptq, grid))


def restored(*arguments):
    return encoded(*arguments).restore()


def test_gptq_agrees_with_the_paper_written_out():
    weights, hessian = problem(rows=80)
    gptq = Gptq.solve(hessian, 10**9)
    grid = Grid.around(weights, paired=False)
    diagonal = np.diag(hessian) + 0.003 * np.median(np.diag(hessian))
    damped = hessian.astype(np.float64)
    np.fill_diagonal(damped, 1.01 * diagonal)
    left, expected, waiting = weights.astype(np.float64), np.zeros_like(weights), list(gptq.order)
    while waiting:
        row, inverse = waiting[0], np.linalg.inv(damped[np.ix_(waiting, waiting)])
        expected[row] = np.clip(np.rint(left[row] / grid.scale), -127, 127)
        left[waiting] -= np.outer(inverse[0] / inverse[0, 0], left[row] - expected[row] * grid.scale)
        waiting.pop(0)
    assert (round_int8(weights, grid, gptq).qtensor == expected).mean() > 0.99


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        ("integer", 8),
        ("nbits", 8),
        ("nbits", 6),
        ("nbits", 4),
        *((k, b) for k in ("integer", "float") for b in (2, 3, 4, 5, 6)),
    ],
)
def test_gptq_lowers_the_output_error(kind, bits):
    weights, hessian = problem()
    errors = [
        restored(kind, weights, bits, f) - weights for f in (Gptq.solve(hessian, 4000), nearest_only(weights))
    ]
    fed, nearest = ((error * (hessian @ error)).sum() for error in errors)
    assert fed < 0.55 * nearest


@pytest.mark.parametrize(("bits", "lloyd_max"), [(2, 9.3), (3, 14.6), (4, 20.2), (5, 26.0), (6, 31.9)])
def test_searched_scales_beat_the_best_single_scale(bits, lloyd_max):
    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    error = restored("float", weights, bits, nearest_only(weights)) - weights
    assert -10 * np.log10(np.mean(error**2)) > lloyd_max + 0.6


def test_hosts_and_guests_lose_what_an_even_grid_of_six_bits_does():
    weights = np.random.default_rng(0).standard_normal((64, 2048), np.float32)
    steps = np.abs(weights).max(0) / 32
    error = (restored("nbits", weights, 6, nearest_only(weights)) - weights) / steps
    for quarter in np.hsplit(error, 4):
        assert np.mean(quarter**2) == pytest.approx(1 / 12, rel=0.1)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("seed", range(4))
def test_no_pair_can_saturate(bits, seed):
    weights, hessian = problem(rows=61, seed=seed)
    weights = np.abs(weights) if seed % 2 else np.sign(weights) + weights / 20
    codes = encoded("integer", weights, bits, Gptq.solve(hessian, 4000)).unpacked().tensor.qtensor
    assert 90 < np.abs(codes[:-1:2].astype(int) + codes[1::2]).max() <= 128


@pytest.mark.parametrize(
    ("kind", "bits"), [("integer", 8), ("integer", 5), ("float", 5), ("nbits", 8), ("nbits", 6)]
)
@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_any_magnitude_and_dead_channels(kind, bits, scale):
    weights = problem()[0] * np.float32(scale)
    weights[:, 3], weights[5] = 0, 0
    error = restored(kind, weights, bits, nearest_only(weights)) / scale - weights / scale
    assert np.linalg.norm(error) < 0.08 * np.linalg.norm(weights / scale)
    assert np.abs(restored(kind, 0 * weights, bits, nearest_only(weights))).max() < 1e-20


def test_a_hessian_without_a_cholesky_factor_is_logged(caplog):
    with caplog.at_level("INFO", "bitwright"):
        gptq = Gptq.solve(np.array([[1, 9], [9, 1]], np.float32), 1000, "'hidden'")
    assert not gptq.spread.size
    assert "'hidden' has no Cholesky factor" in caplog.text
