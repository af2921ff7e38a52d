"""A tensor's codes, scheme and scales as one trusted record."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.arrays import Floats, Shape, ceil_div, frozen
from bitwright.tensor.formats import QuantStore
from bitwright.tensor.kernels import convert
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.threads import run
from bitwright.tensor.matrices import as_matrix, cut_into_tiles
from bitwright.tensor.packing import pack_bits, unpack_bits
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.scheme import QuantScheme


def _row_length(shape: Shape) -> int:
    return shape[-1] if shape else 1


def store_layout(scheme: QuantScheme, shape: Shape) -> tuple[Shape, np.dtype]:
    """Return the shape and type of a tensor's stored codes. Each packed row is padded to whole words."""
    if scheme.store is QuantStore.NATIVE:
        return shape, scheme.value.dtype
    words = ceil_div(_row_length(shape) * scheme.value.bits, 32)
    return (*shape[:-1], words), np.dtype(np.uint32)


@dataclass(frozen=True, eq=False)
class Stored:
    """The parts of a quantized tensor, which are known to fit each other.

    Attributes:
        codes: Read-only and contiguous, as `store_layout` describes them.
        scheme: How they were made.
        qparams: Shaped as `scheme.grid_shape(shape)`.
        shape: The tensor's shape.
        plans: What the direct kernels worked out about this tensor, kept for the next product. The key is
            whether the activations are int8.
    """

    codes: np.ndarray
    scheme: QuantScheme
    qparams: QParamsArray
    shape: Shape
    plans: dict[bool, object] = field(default_factory=dict)

    @staticmethod
    def from_bytes(unpacked: NDArray[np.uint8], scheme: QuantScheme, qparams: QParamsArray) -> "Stored":
        """Store codes that are given one a byte, in the tensor's shape."""
        store_shape, store_type = store_layout(scheme, unpacked.shape)
        if scheme.store is QuantStore.NATIVE:
            return Stored(frozen(unpacked).view(store_type), scheme, qparams, unpacked.shape)
        packed = pack_bits(np.atleast_1d(unpacked), scheme.value.bits)
        words = np.zeros(store_shape, store_type)
        words.view(np.uint8)[..., : packed.shape[-1]] = packed
        return Stored(frozen(words), scheme, qparams, unpacked.shape)

    def to_bytes(self) -> NDArray[np.uint8]:
        """Return the codes, one a byte, in the tensor's shape. Integers are sign-extended."""
        if self.scheme.store is QuantStore.NATIVE:
            return self.codes.view(np.uint8)
        unpacked = unpack_bits(self.codes.view(np.uint8), self.scheme.value.bits, _row_length(self.shape))
        return self.sign_extended(unpacked.reshape(self.shape))

    def sign_extended(self, low_bits: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Turn codes in the low bits of each byte into the bytes that the native store would hold."""
        value = self.scheme.value
        sign_bit = np.uint8(1 << (value.bits - 1)) if value.is_integer else np.uint8(0)
        return np.asarray(np.subtract(low_bits ^ sign_bit, sign_bit))

    @cached_property
    def matrix(self) -> Blocks:
        """The tensor as products read it: its last axis is the columns."""
        return as_matrix(self.scheme, self.shape, self.codes, *self.qparams.widened, merge_axes=False)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.qparams.nbytes

    def dequantize(self) -> Floats:
        """Return the values as a new array, in the tensor's shape."""
        values = np.empty(self.shape, np.float32)
        if values.size:
            matrix = as_matrix(self.scheme, self.shape, self.codes, *self.qparams.widened, merge_axes=True)
            tasks, tiling = cut_into_tiles(matrix)
            run(convert.dequantize, tasks, tiling, matrix, values.ravel())
        return values
