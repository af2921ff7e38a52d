"""What recipes work from: the smoothed float model, its statistics, and the weights encoded so far."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitwright.calibration.activations import Shelf, Statistics
from bitwright.graph.prepare import Prepared
from bitwright.recipes.encoding import Encoding, Half, Int8, Int8Rows, RowScaled
from bitwright.recipes.nbits import Blocks
from bitwright.recipes.packed import PackedFloats, PackedIntegers
from bitwright.recipes.plan import INTEGER_KERNELS, Recipe
from bitwright.records.batch import Array
from bitwright.records.layer import Layer
from bitwright.records.settings import Settings
from bitwright.tensor.params import QuantizationParams
from bitwright.weights.blocks import round_blocks
from bitwright.weights.codebook import round_coded
from bitwright.weights.gptq import Feedback
from bitwright.weights.int8 import Container, round_int8

_CACHED_WEIGHTS = 600_000_000
_FAINT_ROW = 0.02
_BIAS_CODES = 2**29  # leaves room in int32 for the products that are added to it


@dataclass(frozen=True, eq=False)
class Encoded:
    weights: Encoding
    shift: Array | None
    """The mean output that rounding took away, to be added to the bias."""


def _uneven_rows(weights: Array) -> Array | None:
    """Each row's size beside its columns' peaks, if some rows would keep only a few codes."""
    sizes = np.abs(weights)
    sizes = (sizes / np.maximum(sizes.max(axis=0), 1e-30)).max(axis=1)
    live = sizes[sizes > 1e-12]
    if weights.shape[1] < 16 or not live.size or live.min() > _FAINT_ROW:
        return None
    return np.asarray(np.maximum(sizes, live.min()), np.float32)


class Context:
    def __init__(
        self, prepared: Prepared, statistics: Statistics, smoothing: Mapping[str, Array], settings: Settings
    ) -> None:
        self.prepared, self.statistics, self.settings = prepared, statistics, settings
        self.smoothing = smoothing
        """By layer source: factors that could not be folded away, and cost an integer layer one Mul."""
        self._solved = Shelf(prepared.store.new_path(""))
        self._locks = {layer.source: threading.Lock() for layer in prepared.layers}
        self._params: dict[tuple[str, ...], QuantizationParams] = {}
        self._encoded: OrderedDict[tuple[Layer, int, str], Encoded] = OrderedDict()
        self._lock = threading.Lock()

    def observed(self, layer: Layer) -> bool:
        """Whether the data gave the layer finite inputs."""
        tensors = self.statistics.tensors
        ends = [site.end for site in layer.sites if layer.kind == "conv"]
        return layer.source in self.statistics.sources and all(n in tensors for n in (*layer.inputs, *ends))

    def tensor_params(self, name: str) -> QuantizationParams:
        if (name,) not in self._params:
            self._params[name,] = self.statistics.channels([name]).params()
        return self._params[name,]

    def input_params(self, layer: Layer) -> QuantizationParams:
        """The static mapping of a layer's input, after smoothing."""
        if layer.kind == "conv":
            return self.tensor_params(layer.inputs[0])
        if (key := (layer.source, "")) not in self._params:
            channels = self.statistics.channels(layer.inputs)
            if layer.source in self.smoothing:
                channels = channels.divided(self.smoothing[layer.source])
            self._params[key] = channels.params()
        return self._params[key]

    def feedback(self, layer: Layer) -> tuple[Feedback, Array | None]:
        """The solved error feedback, and the mean input of each group."""
        if layer.source not in self.statistics.sources:
            return Feedback.none(np.ones(layer.rows, np.float32)), None
        with self._locks[layer.source]:
            if layer.source not in self._solved:
                moments = self.statistics.moments(layer.source, layer.inputs[0])
                solved = Feedback.solve(moments.gram, int(moments.count))
                self._solved.put(layer.source, {**vars(solved), "mean": moments.mean})
        arrays = self._solved.get(layer.source)
        mean = arrays.pop("mean")
        return Feedback(**arrays), mean

    def factors(self, layer: Layer, recipe: Recipe) -> Array | None:
        return self.smoothing.get(layer.source) if recipe.kernel in INTEGER_KERNELS else None

    def encoded(self, layer: Layer, recipe: Recipe) -> Encoded:
        key = (layer, recipe.bits, "integer" if recipe.kernel in INTEGER_KERNELS else recipe.kernel)
        with self._lock:
            found = self._encoded.pop(key, None)
        found = found or self._encode(layer, recipe)
        with self._lock:
            self._encoded[key] = found
            while sum(kept.size for kept, _, _ in self._encoded) > max(_CACHED_WEIGHTS, layer.size):
                self._encoded.popitem(last=False)
        return found

    def forget(self) -> None:
        """Free the encoded weights."""
        self._encoded.clear()

    def _encode(self, layer: Layer, recipe: Recipe) -> Encoded:
        weights = self.prepared.matrix(layer)
        if recipe.bits == 16:
            return Encoded(Half.of(weights), None)
        feedback, mean = self.feedback(layer)
        if (factors := self.factors(layer, recipe)) is not None:
            weights, feedback = weights * factors[:, None], feedback.rescaled(factors)
            mean = None if mean is None else mean / factors
        encoding = self.encode(layer, recipe, weights, feedback, self._least_scale(layer, recipe))
        if mean is None or len(layer.sites) != 1 or (layer.kind == "matmul" and not layer.sites[0].bias):
            return Encoded(encoding, None)
        error = (weights - encoding.restore()).reshape(layer.rows, len(mean), -1)
        return Encoded(encoding, np.einsum("gk,kgn->gn", mean, error).reshape(-1))

    def _least_scale(self, layer: Layer, recipe: Recipe) -> Array | float:
        """A convolution's bias is an int32 in units of the input's scale times the weights'."""
        if layer.kind != "conv" or not recipe.integer:
            return 0.0
        bias = self.prepared.constant(name) if (name := layer.sites[0].bias) else np.zeros(1, np.float32)
        return np.asarray(np.maximum(np.abs(bias) / _BIAS_CODES, 1e-35) / self.input_params(layer).scale)

    def encode(
        self, layer: Layer, recipe: Recipe, weights: Array, feedback: Feedback, least: Array | float = 0.0
    ) -> Encoding:
        """Encode the layer's weights, or some of their columns."""
        if recipe.kernel == "nbits":
            return Blocks(*round_blocks(weights, recipe.bits, feedback), recipe.bits)
        if layer.kind == "table" and recipe.bits < 8:
            offset = weights.mean(axis=0)
            return PackedFloats(round_coded(weights - offset, recipe.bits, feedback), offset)
        if layer.kind == "table":
            by_column = np.ascontiguousarray(weights.T)
            grid = Container.around(by_column, paired=False)
            return Int8Rows(round_int8(by_column, grid, Feedback.none(by_column[:, 0])).T, grid.scale)
        if recipe.bits < 8 and not recipe.integer:
            return PackedFloats(round_coded(weights, recipe.bits, feedback))
        if not recipe.integer and not layer.lookups and (sizes := _uneven_rows(weights)) is not None:
            grid = Container.around(even := weights / sizes[:, None], paired=False)
            return RowScaled(Int8(round_int8(even, grid, feedback.rescaled(1 / sizes)), grid.scale), sizes)
        paired = recipe.integer and self.settings.cpu == "any" and not layer.depthwise
        grid = Container.around(weights, paired, least)
        if recipe.bits == 8:
            return Int8(round_int8(weights, grid, feedback), grid.scale)
        return PackedIntegers.of(
            round_coded(weights, recipe.bits, feedback, grid), self.settings.target == "onnx"
        )
