import numpy as np
import pytest

from bitwright.recipes.nbits import Blocks
from bitwright.recipes.packed import PackedFloats, PackedIntegers
from bitwright.weights.blocks import round_blocks
from bitwright.weights.codebook import round_coded
from bitwright.weights.gptq import Feedback
from bitwright.weights.int8 import Container, round_int8


def problem(rows=150, columns=70, seed=0):
    """Weights with heavy tails, and the XᵀX of strongly correlated inputs."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((4000, rows)) * np.geomspace(3, 0.1, rows) @ rng.standard_normal((rows, rows))
    return rng.standard_t(5, (rows, columns)).astype(np.float32), (x.T @ x / 4000).astype(np.float32)


def plain(weights):
    return Feedback.none(np.ones(len(weights), np.float32))


def restored(kind, weights, bits, feedback):
    if kind == "nbits":
        return Blocks(*round_blocks(weights, bits, feedback), bits).restore()
    if kind == "float":
        return PackedFloats(round_coded(weights, bits, feedback)).restore()
    grid = Container.around(weights, paired=True)
    if bits == 8:
        return round_int8(weights, grid, feedback) * grid.scale
    return PackedIntegers.of(round_coded(weights, bits, feedback, grid), False).restore()


def test_feedback_agrees_with_gptq_written_out():
    weights, gram = problem(rows=80)
    feedback = Feedback.solve(gram, 10**9)
    grid = Container.around(weights, paired=False)
    diagonal = np.diag(gram) + 0.003 * np.median(np.diag(gram))
    damped = gram.astype(np.float64)
    np.fill_diagonal(damped, 1.01 * diagonal)
    left, expected, waiting = weights.astype(np.float64), np.zeros_like(weights), list(feedback.order)
    while waiting:
        row, inverse = waiting[0], np.linalg.inv(damped[np.ix_(waiting, waiting)])
        expected[row] = np.clip(np.rint(left[row] / grid.scale), -127, 127)
        left[waiting] -= np.outer(inverse[0] / inverse[0, 0], left[row] - expected[row] * grid.scale)
        waiting.pop(0)
    assert (round_int8(weights, grid, feedback) == expected).mean() > 0.99


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        ("integer", 8),
        ("nbits", 8),
        ("nbits", 4),
        *((k, b) for k in ("integer", "float") for b in (2, 3, 4, 5, 6)),
    ],
)
def test_feedback_lowers_the_output_error(kind, bits):
    weights, gram = problem()
    errors = [
        restored(kind, weights, bits, f) - weights for f in (Feedback.solve(gram, 4000), plain(weights))
    ]
    fed, nearest = ((error * (gram @ error)).sum() for error in errors)
    assert fed < 0.55 * nearest


@pytest.mark.parametrize(("bits", "lloyd_max"), [(2, 9.3), (3, 14.6), (4, 20.2), (5, 26.0), (6, 31.9)])
def test_searched_scales_beat_the_best_single_scale(bits, lloyd_max):
    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    error = restored("float", weights, bits, plain(weights)) - weights
    assert -10 * np.log10(np.mean(error**2)) > lloyd_max + 0.6


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("seed", range(4))
def test_no_pair_can_saturate(bits, seed):
    weights, gram = problem(rows=61, seed=seed)
    weights = np.abs(weights) if seed % 2 else np.sign(weights) + weights / 20
    grid, feedback = Container.around(weights, paired=True), Feedback.solve(gram, 4000)
    if bits == 8:
        codes = round_int8(weights, grid, feedback)
    else:
        codes = PackedIntegers.of(round_coded(weights, bits, feedback, grid), False).whole()
    assert 90 < np.abs(codes[:-1:2].astype(int) + codes[1::2]).max() <= 128


@pytest.mark.parametrize(("kind", "bits"), [("integer", 8), ("integer", 5), ("float", 5), ("nbits", 8)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_any_magnitude_and_dead_channels(kind, bits, scale):
    weights = problem()[0] * np.float32(scale)
    weights[:, 3], weights[5] = 0, 0
    error = restored(kind, weights, bits, plain(weights)) / scale - weights / scale
    assert np.linalg.norm(error) < 0.08 * np.linalg.norm(weights / scale)
    assert np.abs(restored(kind, 0 * weights, bits, plain(weights))).max() < 1e-20
