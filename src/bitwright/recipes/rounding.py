"""Rounds a layer's weights for a recipe, and estimates what that costs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bitwright import tuning
from bitwright.recipes.catalog import Recipe, unchanged
from bitwright.recipes.factorizations import Factorizations
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Matrix, Storage
from bitwright.records import Array, Layer
from bitwright.support.cache import Cache
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid
from bitwright.weights.rotation import rotate_rows

_CACHED_WEIGHTS = 600_000_000  # kept in memory between plans, at about a byte each


class _Variant(NamedTuple):
    """What tells one encoding of a layer from another. Several recipes may share one."""

    storage: Storage
    form: Form
    is_smoothed: bool
    is_rotated: bool


class Rounding:
    """Encodes the weights of one model. The search asks for most encodings again, so recent ones are kept."""

    def __init__(self, smoothed: Smoothed, saturates: bool, cache: Cache) -> None:
        """
        Args:
            smoothed: The weights, and the statistics of their inputs.
            saturates: Whether neighbouring int8 weights must be small enough not to overflow 16 bits.
            cache: Keeps encodings between jobs.
        """
        self._smoothed = smoothed
        self._saturates = saturates
        self._cache = cache
        self._factorizations = Factorizations(smoothed, cache)
        self._recent = _Recent()

    def encode(self, layer: Layer, recipe: Recipe) -> Encoded:
        """Round a layer's weights, and find the bias that keeps its mean output."""
        key = (layer, self._variant(layer, recipe))
        encoded = self._recent.get(key)
        if encoded is None:
            encoded = self._cache.kept(key, partial(self._encode_own_weights, layer, recipe))
            self._recent.add(key, encoded)
        return encoded

    def encode_for_inputs(
        self, layer: Layer, recipe: Recipe, weights: Array, float_mean: Array, plan_mean: Array
    ) -> Encoded:
        """Round weights that were fitted to the inputs which a plan really gives the layer.

        Args:
            layer: The layer.
            recipe: Its recipe in that plan.
            weights: [rows, columns], in place of its own.
            float_mean: [groups, rows]: its mean input in the float model.
            plan_mean: The same in the plan.
        """
        encoded = self._round(layer, recipe, weights)
        return _with_bias_correction(encoded, self._smoothed.prepared.matrix(layer), float_mean, plan_mean)

    def errors(self, layer: Layer, recipes: Iterable[Recipe]) -> dict[Recipe, float]:
        """Estimate the squared error that each recipe's storage leaves in the output, from a few weights."""
        sample = cache(partial(self._sample, layer))
        lossless = _Variant(unchanged(self._smoothed.prepared).storage, Form.FLOATS, False, False)
        known = {lossless: 0.0}
        errors = {}
        for recipe in recipes:
            variant = self._variant(layer, recipe)
            if variant not in known:
                matrix, factors = sample(variant.is_rotated)
                on_grid = self._on_grid(matrix, recipe, factors if variant.is_smoothed else None, 0.0)
                known[variant] = recipe.storage.error(on_grid)
            errors[recipe] = known[variant]
        return errors

    def forget(self) -> None:
        """Free the encodings that are kept in memory."""
        self._recent = _Recent()

    def _variant(self, layer: Layer, recipe: Recipe) -> _Variant:
        is_smoothed = self._smoothing(layer, recipe) is not None
        return _Variant(recipe.storage, recipe.kernel.reads, is_smoothed, recipe.kernel.rotates)

    def _smoothing(self, layer: Layer, recipe: Recipe) -> Array | None:
        """[rows]: the factors that the recipe's kernel divides its input by, if any."""
        if recipe.on_grid and recipe.kernel.smooths:
            return self._smoothed.factors.get(layer.source)
        return None

    def _encode_own_weights(self, layer: Layer, recipe: Recipe) -> Encoded:
        mean = self._factorizations.mean_input(layer) if recipe.storage.quantized else None
        weights = self._smoothed.prepared.matrix(layer)
        encoded = self._round(layer, recipe, weights)
        if mean is None:
            return encoded
        return _with_bias_correction(encoded, weights, mean, mean)

    def _round(self, layer: Layer, recipe: Recipe, weights: Array) -> Encoded:
        rotates = recipe.kernel.rotates
        factors = self._smoothing(layer, recipe)
        if recipe.storage.quantized:
            matrix = self._matrix(layer, weights, rotates)
        else:
            matrix = Matrix(layer, weights, Gptq.none(np.empty(0)))
        least_scale = recipe.kernel.least_scale(layer, self._smoothed)
        matrix = self._on_grid(matrix, recipe, None if rotates else factors, least_scale)
        return Encoded(layer, recipe.storage.encode(matrix), None, factors, rotates)

    def _matrix(self, layer: Layer, weights: Array, rotated: bool) -> Matrix:
        """Rotation comes after smoothing, so a rotated matrix is smoothed already. Another is not yet."""
        gptq = self._factorizations.gptq(layer, rotated)
        if not rotated:
            return Matrix(layer, weights, gptq)
        factors = self._smoothed.factors.get(layer.source)
        if factors is not None:
            weights = weights * factors[:, None]
        return Matrix(layer, rotate_rows(weights), gptq)

    def _on_grid(
        self, matrix: Matrix, recipe: Recipe, factors: Array | None, least_scale: Array | float
    ) -> Matrix:
        """Smooth a matrix and give it its int8 grid, if the recipe's kernel reads int8."""
        if recipe.kernel.reads is Form.SCALED:
            return replace(matrix, grid=Grid.around(matrix.values, paired=False))
        if not recipe.on_grid:
            return matrix
        values = matrix.values
        gptq = matrix.gptq
        if factors is not None:
            values = values * factors[:, None]
            gptq = gptq.rescaled(factors)
        may_saturate = self._saturates and not matrix.layer.depthwise
        return Matrix(matrix.layer, values, gptq, Grid.around(values, may_saturate, least_scale))

    def _sample(self, layer: Layer, rotated: bool) -> tuple[Matrix, Array | None]:
        """A few rows and columns that stand for the layer, and the smoothing factors still due on them."""
        is_table = layer.kind == "table"
        weights = self._smoothed.prepared.matrix(layer)
        if layer.sites and not is_table:
            stride = max(layer.columns // tuning.SAMPLED_COLUMNS, 1)
            weights = weights[:, ::stride][:, : tuning.SAMPLED_COLUMNS]
        matrix = self._matrix(layer, weights, rotated)
        weights = matrix.values

        power = np.einsum("ij,ij->i", weights, weights, dtype=np.float64) + 1e-100
        if is_table:  # its rows go by frequency alone
            power = np.ones_like(power)
        importance = matrix.gptq.pivots * power

        # One row stands for each run of rows that matter about alike.
        run_length = weights.size // tuning.SAMPLED_WEIGHTS
        if is_table:
            run_length //= tuning.MORE_OF_A_TABLE
        order = np.argsort(-importance, kind="stable")
        starts = np.arange(0, layer.rows, max(run_length, 1))
        rows = order[starts]
        run_importance = np.add.reduceat(importance[order], starts)
        sample = Matrix(layer, np.ascontiguousarray(weights[rows]), Gptq.none(run_importance / power[rows]))

        factors = None if rotated else self._smoothed.factors.get(layer.source)
        return sample, None if factors is None else factors[rows]


def _with_bias_correction(encoded: Encoded, exact: Array, float_mean: Array, plan_mean: Array) -> Encoded:
    """Add the mean output that rounding took away, where the layer has one bias to take it."""
    layer = encoded.layer
    if len(layer.sites) != 1 or (layer.kind == "matmul" and not layer.sites[0].bias):
        return encoded

    def mean_output(mean: Array, weights: Array) -> Array:
        grouped = weights.reshape(layer.rows, len(mean), -1)
        return np.asarray(np.einsum("gk,kgn->gn", mean, grouped, dtype=np.float64).reshape(-1))

    shift = mean_output(float_mean, exact) - mean_output(plan_mean, encoded.restore())
    return replace(encoded, shift=shift.astype(np.float32))


class _Recent:
    """The encodings that were used last, up to a number of weights."""

    def __init__(self) -> None:
        self._encodings: OrderedDict[tuple[Layer, _Variant], Encoded] = OrderedDict()
        self._weights = 0
        self._lock = threading.Lock()

    def get(self, key: tuple[Layer, _Variant]) -> Encoded | None:
        with self._lock:
            if key in self._encodings:
                self._encodings.move_to_end(key)
            return self._encodings.get(key)

    def add(self, key: tuple[Layer, _Variant], encoded: Encoded) -> None:
        with self._lock:
            if key not in self._encodings:
                self._weights += encoded.layer.size
            self._encodings[key] = encoded
            while self._weights > max(_CACHED_WEIGHTS, encoded.layer.size):
                _, oldest = self._encodings.popitem(last=False)
                self._weights -= oldest.layer.size
