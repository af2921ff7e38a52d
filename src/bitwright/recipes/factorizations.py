"""Factors each layer input's Hessian for GPTQ, once for all the layers and recipes that need it."""

import threading

import numpy as np

from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.graded import LEAST_ROWS
from bitwright.records import Array, Layer
from bitwright.support.cache import Cache
from bitwright.support.scratch import DiskCache
from bitwright.weights.frequency import frequencies
from bitwright.weights.gptq import Gptq
from bitwright.weights.rotation import rotate_hessian


class Factorizations:
    """They wait on disk, and threads may ask for them at once."""

    def __init__(self, smoothed: Smoothed, cache: Cache) -> None:
        self._statistics = smoothed.statistics
        self._smoothing = smoothed.factors
        self._cache = cache
        self._solved: DiskCache[tuple[str, bool], tuple[Gptq, Array]] = cache.scratch.cache()
        self._locks = {layer.source: threading.Lock() for layer in smoothed.prepared.layers}

    def gptq(self, layer: Layer, rotated: bool) -> Gptq:
        """How much each row of a layer's weights matters, and how its error passes to the others.

        Args:
            layer: Any layer. A vocabulary's rows matter as often as they are read.
            rotated: Whether it is for weights that have been smoothed and then rotated.
        """
        if layer.kind == "table" and layer.rows >= LEAST_ROWS:
            return Gptq.none(self._row_frequencies(layer))
        if layer.source not in self._statistics.sources:
            return Gptq.none(np.ones(layer.rows, np.float32))
        gptq, _ = self._solution(layer, rotated)
        return gptq

    def mean_input(self, layer: Layer) -> Array | None:
        """[groups, rows], or None if the layer multiplies nothing that was observed."""
        if layer.source not in self._statistics.sources:
            return None
        _, mean = self._solution(layer, rotated=False)
        return mean

    def _row_frequencies(self, layer: Layer) -> Array:
        tensors = self._statistics.tensors
        ids = [tensors[site.input].rows for site in layer.lookups if site.input in tensors]
        return frequencies(np.concatenate([np.empty((0, 1)), *ids]), layer.rows)

    def _solution(self, layer: Layer, rotated: bool) -> tuple[Gptq, Array]:
        key = (layer.source, rotated)
        with self._locks[layer.source]:
            if key not in self._solved:
                self._solved[key] = self._cache.kept(key, lambda: self._solve(layer, rotated))
        return self._solved[key]

    def _solve(self, layer: Layer, rotated: bool) -> tuple[Gptq, Array]:
        moments = self._statistics.moments(layer.source, layer.inputs[0])
        hessian = moments.hessian
        if rotated:
            factors = self._smoothing.get(layer.source)
            if factors is not None:
                hessian = moments.divided(factors[None]).hessian
            hessian = rotate_hessian(hessian)
        return Gptq.solve(hessian, int(moments.count), repr(layer.inputs[0])), moments.mean
