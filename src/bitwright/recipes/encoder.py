"""Encodes layers' weights, and keeps what is costly to compute again."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from bitwright.recipes.catalog import Recipe, unchanged
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Matrix, Storage
from bitwright.recipes.storage.graded import LEAST_ROWS
from bitwright.recipes.targets import Target
from bitwright.records import Array, Layer
from bitwright.support.cache import Cache
from bitwright.support.scratch import DiskCache
from bitwright.weights.frequency import frequencies
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid
from bitwright.weights.rotation import rotate_hessian, rotate_rows

_CACHED_WEIGHTS = 600_000_000  # a byte each
_COLUMNS, _ESTIMATED = 96, 12_500  # set by hand: enough of a layer to estimate its error from
_Form = tuple[Storage, Form, bool, bool]
"""What tells one encoding of a layer from another: with whether it is unsmoothed, and rotated."""


class Encoder:
    def __init__(self, smoothed: Smoothed, target: Target, cache: Cache) -> None:
        self.smoothed, self.target, self._cache = smoothed, target, cache
        self._solved: DiskCache[tuple[str, bool], tuple[Gptq, Array]] = smoothed.prepared.scratch.cache()
        self._locks = {layer.source: threading.Lock() for layer in smoothed.prepared.layers}
        self._encoded: OrderedDict[tuple[Layer, _Form], Encoded] = OrderedDict()
        self._lock, self._held = threading.Lock(), 0

    def encode(self, layer: Layer, recipe: Recipe) -> Encoded:
        key = layer, self._form(layer, recipe)
        with self._lock:
            if found := self._encoded.get(key):
                self._encoded.move_to_end(key)
                return found
        found = self._cache.kept(key, partial(self._encode, layer, recipe))
        with self._lock:
            self._held += layer.size * (key not in self._encoded)
            self._encoded[key] = found
            while self._held > max(_CACHED_WEIGHTS, layer.size):
                self._held -= self._encoded.popitem(last=False)[1].layer.size
        return found

    def clear(self) -> None:
        """Free the encoded weights."""
        self._encoded.clear()
        self._held = 0

    def weight_errors(self, layer: Layer, recipes: Iterable[Recipe]) -> dict[Recipe, float]:
        """The squared error that each recipe's storage leaves in the output, from some of the weights."""
        sample, errors = cache(partial(self._sample, layer)), {}
        known = {(unchanged(self.smoothed.prepared).storage, Form.FLOATS, True, False): 0.0}
        for recipe in recipes:
            if (key := self._form(layer, recipe)) not in known:
                some, factors = sample(recipe.kernel.rotates)
                factors = None if self._factors(layer, recipe) is None else factors
                known[key] = recipe.storage.error(self._for_kernel(some, recipe, factors, 0.0))
            errors[recipe] = known[key]
        return errors

    def _form(self, layer: Layer, recipe: Recipe) -> _Form:
        kernel = recipe.kernel
        return recipe.storage, kernel.reads, self._factors(layer, recipe) is None, kernel.rotates

    def _matrix(self, layer: Layer, weights: Array, rotated: bool) -> tuple[Matrix, Array | None]:
        """With the smoothing factors that are still to be applied. Rotation comes after them."""
        factors, gptq = self.smoothed.factors.get(layer.source), self._gptq(layer, rotated)[0]
        if not rotated:
            return Matrix(layer, weights, gptq), factors
        return Matrix(
            layer, rotate_rows(weights if factors is None else weights * factors[:, None]), gptq
        ), None

    def _sample(self, layer: Layer, rotated: bool) -> tuple[Matrix, Array | None]:
        weights = self.smoothed.prepared.matrix(layer)
        if layer.kind != "table" and layer.sites:
            weights = weights[:, :: max(layer.columns // _COLUMNS, 1)][:, :_COLUMNS]
        matrix, factors = self._matrix(layer, weights, rotated)
        weights, pivots = matrix.values, matrix.gptq.pivots
        power = np.einsum("ij,ij->i", weights, weights, dtype=np.float64) + 1e-100
        power = np.ones_like(power) if layer.kind == "table" else power  # its rows go by frequency alone
        # One row stands for each run of rows that matter about alike.
        order = np.argsort(-pivots * power, kind="stable")
        starts = np.arange(
            0, layer.rows, max(weights.size // _ESTIMATED // (1 + 7 * (layer.kind == "table")), 1)
        )
        rows, stands_for = order[starts], np.add.reduceat((pivots * power)[order], starts)
        some = Matrix(layer, np.ascontiguousarray(weights[rows]), Gptq.none(stands_for / power[rows]))
        return some, None if factors is None else factors[rows]

    def _gptq(self, layer: Layer, rotated: bool = False) -> tuple[Gptq, Array | None]:
        """With the mean input, [groups, rows]. A `rotated` one is for weights that are smoothed already."""
        if layer.kind == "table" and layer.rows >= LEAST_ROWS:
            tensors = self.smoothed.statistics.tensors
            ids = [tensors[site.input].rows for site in layer.lookups if site.input in tensors]
            frequency = frequencies(np.concatenate([np.empty((0, 1)), *ids]), layer.rows)
            return Gptq.none(frequency), None
        if layer.source not in self.smoothed.statistics.sources:
            return Gptq.none(np.ones(layer.rows, np.float32)), None
        with self._locks[layer.source]:
            if (key := (layer.source, rotated)) not in self._solved:
                self._solved[key] = self._cache.kept(key, partial(self._solve, layer, rotated))
        return self._solved[key]

    def _solve(self, layer: Layer, rotated: bool) -> tuple[Gptq, Array]:
        moments = self.smoothed.statistics.moments(layer.source, layer.inputs[0])
        hessian, factors = moments.hessian, self.smoothed.factors.get(layer.source)
        if rotated:
            hessian = rotate_hessian(hessian if factors is None else moments.divided(factors[None]).hessian)
        return Gptq.solve(hessian, int(moments.count), repr(layer.inputs[0])), moments.mean

    def _factors(self, layer: Layer, recipe: Recipe) -> Array | None:
        return self.smoothed.factors.get(layer.source) if recipe.on_grid and recipe.kernel.smooths else None

    def _for_kernel(
        self, matrix: Matrix, recipe: Recipe, factors: Array | None, least: Array | float
    ) -> Matrix:
        """Smoothed and with its grid, if the kernel reads int8."""
        if not recipe.on_grid:
            return matrix
        layer, values, gptq = matrix.layer, matrix.values, matrix.gptq
        if factors is not None:
            values, gptq = values * factors[:, None], gptq.rescaled(factors)
        grid = Grid.around(values, self.target.saturates and not layer.depthwise, least)
        return Matrix(layer, values, gptq, grid)

    def _encode(self, layer: Layer, recipe: Recipe) -> Encoded:
        mean = self._gptq(layer)[1] if recipe.storage.quantized else None
        return self.refitted(layer, recipe, self.smoothed.prepared.matrix(layer), mean, mean)

    def refitted(
        self, layer: Layer, recipe: Recipe, weights: Array, wanted: Array | None, given: Array | None
    ) -> Encoded:
        """With these `weights`, [rows, columns], and a bias that keeps the layer's mean output.

        The mean input, [groups, rows], is `wanted` in the float model, and will be `given`.
        """
        least, factors = recipe.kernel.least_scale(layer, self.smoothed), self._factors(layer, recipe)
        matrix, rotates = Matrix(layer, weights, Gptq.none(np.empty(0))), recipe.kernel.rotates
        if recipe.storage.quantized:
            matrix = self._matrix(layer, weights, rotates)[0]
        matrix = self._for_kernel(matrix, recipe, None if rotates else factors, least)
        encoded = Encoded(layer, recipe.storage.encode(matrix), None, factors, rotates)
        biased = len(layer.sites) == 1 and (layer.kind != "matmul" or layer.sites[0].bias)
        if wanted is None or given is None or not biased:
            return encoded

        def output(mean: Array, matrix: Array) -> Array:
            grouped = matrix.reshape(layer.rows, len(mean), -1)
            return np.asarray(np.einsum("gk,kgn->gn", mean, grouped, dtype=np.float64).reshape(-1))

        exact = weights if wanted is given else self.smoothed.prepared.matrix(layer)
        shift = output(wanted, exact) - output(given, encoded.restore())
        return replace(encoded, shift=shift.astype(np.float32))
