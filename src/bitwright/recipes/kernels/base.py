"""What every kernel can answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bitwright.backends.base import Version
from bitwright.backends.cost_model import Work
from bitwright.calibration.activations import row_weights
from bitwright.graph.editor import Editor
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Encoding, Form, Storage
from bitwright.records import OLDEST_RUNTIME, Array, Layer
from bitwright.weights.rotation import rotate_rows


@dataclass(frozen=True, eq=False)
class Encoded:
    """A layer's stored weights, with what its kernel must do to make up for how they were changed."""

    layer: Layer
    weights: Encoding
    shift: Array | None = None
    """[columns]: the mean output that rounding took away, to be added to the bias."""
    factors: Array | None = None
    """[rows]: what the weights were multiplied by, and their input must be divided by."""
    rotated: bool = False
    """Whether they were then rotated, as their input must be."""

    def restore(self) -> Array:
        """Return the matrix, [rows, columns], that stands in for the float model's weights."""
        weights = self.weights.restore()
        if self.rotated:
            weights = rotate_rows(weights)
        if self.factors is not None:
            weights = weights / self.factors[:, None]
        return weights


@dataclass(frozen=True)
class Kernel(ABC):
    """One way to compute a layer: the nodes that it writes, and what they cost."""

    name: ClassVar[str]
    """Its part of a recipe's name. Kernels for other layers or targets may share it."""
    operator: ClassVar[str]
    """What ONNX Runtime runs, once it has optimized the graph."""
    domain: ClassVar[str] = ""
    """That of the nodes it writes, if any of them is not a standard operator."""
    reason: ClassVar[str]
    """Why a layer would get it. {gain} is its gain in accuracy over the layer's first integer kernel."""
    reads: ClassVar[Form] = Form.INTEGERS
    """The form of weights that it takes. It makes a recipe with each storage that gives this form."""
    smooths: ClassVar[bool] = True
    """Whether it pays a Mul for smoothing factors that could not be folded, if it reads int8."""
    rotates: ClassVar[bool] = False
    """Whether it rotates its input, and so reads rotated weights."""
    batch_invariant: ClassVar[bool] = True
    """Whether a sample's result is the same beside any others."""
    fixes_range: ClassVar[bool] = False
    """Whether it clips a MatMul's input to the one range that calibration saw."""
    in_integer_graph: ClassVar[bool] = False
    """Whether it is for graphs in which every operator is quantized, and not only the layers."""
    is_wide: ClassVar[bool] = False
    """Whether its activations have 16 bits, which lose next to nothing."""
    for_decoding: ClassVar[bool] = False
    """Whether it only pays in language models, which read weights for one token and have wild outliers."""
    for_memory: ClassVar[bool] = False
    """Whether all that it saves is memory, so that it only pays where that is limited."""
    unfolds_tables: ClassVar[bool] = False
    """Whether a table is widened at load too, and not row by row."""
    joint: ClassVar[bool] = False
    """Whether all its layers must be written in one call."""

    @property
    def rounds_input(self) -> bool:
        """Whether it multiplies in integers, and not in float."""
        return self.reads not in (Form.FLOATS, Form.SCALED)

    @abstractmethod
    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        """Whether it can compute this layer of the model."""

    @abstractmethod
    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        """Replace the float nodes of some layers with its own.

        Args:
            editor: A prepared graph, or a slice of one.
            layers: One layer; or all that have this kernel, if it is `joint`.
            smoothed: The model, with its activations' ranges.
            alone: Whether one layer stands in for a run of such layers, to be measured.
        """

    @abstractmethod
    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        """Count what one run of a layer takes, for the cost model.

        Args:
            layer: The layer.
            storage: How its weights are stored.
            positions: The rows of input that it multiplies, or the rows of a table that it looks up.
        """

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        """Count what preparing a layer's input takes. All that read it with this kernel share the work.

        Args:
            layer: The layer.
            smoothed: The model, which says whether the input has smoothing factors.
            values: The size of the input.
        """
        return {}

    def is_offered_on(self, processor: str | None) -> bool:
        """Whether the search may choose it for this class of processor. A plan may name it for any."""
        return True

    def partners(self, layer: Layer, smoothed: Smoothed) -> list[Layer]:
        """List the other layers that its one node computes. All of them have this kernel, or none."""
        return []

    def since(self, storage: Storage) -> Version:
        """Return the oldest release of ONNX Runtime that has it for weights in this storage."""
        return OLDEST_RUNTIME

    def nbytes(self, layer: Layer) -> int:
        """Estimate the bytes that it adds to a file, beyond the storage's."""
        return 0

    def memory(self, layer: Layer, storage: Storage) -> int:
        """Estimate a layer's part in the peak memory, in bytes.

        This is the answer of a kernel that reads int8. While a model loads, the process holds the stored
        weights, the codes that they unpack to, and the runtime's copy of those in the kernel's own layout.
        """
        int8_copies = 2 if storage.unpacks else 1
        return storage.nbytes(layer) + int8_copies * layer.size

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> Array | float:
        """Return a floor under the int8 scales of a layer's weights: one number, or [columns]."""
        return 0.0

    def activation_error(self, layer: Layer, smoothed: Smoothed) -> float:
        """Estimate what rounding the input costs. Only its ratio to the layer's other kernels' counts."""
        return 1.0 if self.rounds_input else 0.0


def carried_error(error: Array, sample: Array, layer: Layer, smoothed: Smoothed) -> float:
    """Estimate the mean squared error that an error in a layer's input leaves in a row of its output.

    Args:
        error: [positions, channels].
        sample: The same: the input itself.
        layer: A product, or a convolution.
        smoothed: The model.
    """
    error_by_channel = row_weights(sample) ** 2 @ np.square(error, dtype=np.float64) / len(sample)
    if layer.window is None:
        return float(error_by_channel @ smoothed.row_powers(layer))
    by_place_in_group = error_by_channel.reshape(layer.window.groups, -1).mean(axis=0)
    by_tap = smoothed.row_powers(layer).reshape(-1, len(by_place_in_group))
    return float((by_tap @ by_place_in_group).sum())
