"""Encodes layers' weights, and keeps what is costly to compute again."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bitwright.recipes.catalog import Recipe, unchanged
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Matrix, Storage
from bitwright.recipes.targets import Target
from bitwright.records import Array, Layer
from bitwright.scratch import DiskCache
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid

_CACHED_WEIGHTS = 600_000_000  # a byte each
_COLUMNS, _TABLE_ROWS = 96, 1024  # set by hand: enough of a layer to estimate its error from


class Encoder:
    def __init__(self, smoothed: Smoothed, target: Target) -> None:
        self.smoothed, self.target = smoothed, target
        self._solved: DiskCache[str, tuple[Gptq, Array]] = smoothed.prepared.scratch.cache()
        self._locks = {layer.source: threading.Lock() for layer in smoothed.prepared.layers}
        self._encoded: OrderedDict[tuple[Layer, Storage, Form], Encoded] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, layer: Layer, recipe: Recipe) -> Encoded:
        key = layer, recipe.storage, recipe.kernel.reads
        with self._lock:
            found = self._encoded.pop(key, None)
        found = found or self._encode(layer, recipe)
        with self._lock:
            self._encoded[key] = found
            while sum(kept.size for kept, _, _ in self._encoded) > max(_CACHED_WEIGHTS, layer.size):
                self._encoded.popitem(last=False)
        return found

    def clear(self) -> None:
        """Free the encoded weights."""
        self._encoded.clear()

    def weight_errors(self, layer: Layer, recipes: Iterable[Recipe]) -> dict[Recipe, float]:
        """The squared error that each recipe's storage leaves in the output, from some of the weights."""
        weights, pivots = self.smoothed.prepared.matrix(layer), self._gptq(layer)[0].pivots
        if layer.sites:
            weights = weights[:, :: max(layer.columns // _COLUMNS, 1)][:, :_COLUMNS]
        else:
            weights, pivots = (x[:: max(layer.rows // _TABLE_ROWS, 1)] for x in (weights, pivots))
        some = Matrix(layer, np.ascontiguousarray(weights), Gptq.none(pivots))
        known = {(unchanged(self.smoothed.prepared).storage, Form.FLOATS): 0.0}
        errors = {}
        for recipe in recipes:
            if (key := (recipe.storage, recipe.kernel.reads)) not in known:
                known[key] = recipe.storage.error(self._for_kernel(some, recipe, 0.0))
            errors[recipe] = known[key]
        return errors

    def _gptq(self, layer: Layer) -> tuple[Gptq, Array | None]:
        """With the mean input, [groups, rows]."""
        if layer.source not in self.smoothed.statistics.sources:
            return Gptq.none(np.ones(layer.rows, np.float32)), None
        with self._locks[layer.source]:
            if layer.source not in self._solved:
                moments = self.smoothed.statistics.moments(layer.source, layer.inputs[0])
                solved = Gptq.solve(moments.hessian, int(moments.count), repr(layer.inputs[0]))
                self._solved[layer.source] = solved, moments.mean
        return self._solved[layer.source]

    def _for_kernel(self, matrix: Matrix, recipe: Recipe, least: Array | float) -> Matrix:
        """Smoothed and with its grid, if the kernel reads int8."""
        if not recipe.on_grid:
            return matrix
        layer, values, gptq = matrix.layer, matrix.values, matrix.gptq
        if (factors := self.smoothed.factors.get(layer.source)) is not None:
            values, gptq = values * factors[:, None], gptq.rescaled(factors)
        grid = Grid.around(values, self.target.saturates and not layer.depthwise, least)
        return Matrix(layer, values, gptq, grid)

    def _encode(self, layer: Layer, recipe: Recipe) -> Encoded:
        gptq, mean = self._gptq(layer) if recipe.storage.quantized else (Gptq.none(np.empty(0)), None)
        least = recipe.kernel.least_scale(layer, self.smoothed)
        matrix = self._for_kernel(Matrix(layer, self.smoothed.prepared.matrix(layer), gptq), recipe, least)
        factors = self.smoothed.factors.get(layer.source) if recipe.on_grid else None
        encoded = Encoded(layer, recipe.storage.encode(matrix), factors=factors)
        if mean is None or len(layer.sites) != 1 or (layer.kind == "matmul" and not layer.sites[0].bias):
            return encoded
        error = (matrix.values - encoded.weights.restore()).reshape(layer.rows, len(mean), -1)
        shift = np.einsum("gk,kgn->gn", mean if factors is None else mean / factors, error)
        return replace(encoded, shift=shift.reshape(-1))
