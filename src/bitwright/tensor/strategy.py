"""A tensor's mapping without its codes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.support.errors import InputError
from bitwright.tensor import encoding
from bitwright.tensor.arrays import Shape, frozen
from bitwright.tensor.checks import real_array
from bitwright.tensor.formats import QuantMode
from bitwright.tensor.parts import checked_codes
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored, store_layout


@dataclass(frozen=True)
class QuantStrategy:
    """The scheme and scales of one tensor, which can quantize and dequantize other data of its shape.

    Get one from `NdArrayQTensor.strategy`.

    Attributes:
        scheme: The tensor's scheme.
        shape: The tensor's shape.
        qparams: The scale and zero point of each block.
    """

    scheme: QuantScheme
    shape: Shape
    qparams: QParamsArray

    @property
    def level(self) -> str:
        """What shares a scale: "tensor" or "block"."""
        return self.scheme.level

    @property
    def mode(self) -> QuantMode:
        """Whether the blocks have zero points."""
        return self.scheme.mode

    def quantize(self, x: ArrayLike) -> np.ndarray:
        """Encode values under these scales.

        Args:
            x: Real values of shape `shape`. Those out of range saturate.

        Returns:
            The codes, read-only, laid out as `NdArrayQTensor.qtensor` is.

        Raises:
            InputError: The shape differs, or a value is not finite in float32.
        """
        array = real_array(x, "The tensor")
        if array.shape != self.shape:
            raise InputError(f"The tensor has shape {array.shape}, and these scales are for {self.shape}.")
        return encoding.encode(array, self.scheme, self.qparams)

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        """Decode codes under these scales.

        Args:
            codes: Laid out as `quantize` returns them. An array of exactly that shape and type is trusted.

        Returns:
            The values, of shape `shape`.

        Raises:
            InputError: The codes have another shape, or have another type and one is no code of the scheme.
        """
        layout = store_layout(self.scheme, self.shape)
        if isinstance(codes, np.ndarray) and (codes.shape, codes.dtype) == layout:
            stored_codes = frozen(codes)
        else:
            stored_codes = checked_codes(codes, self.scheme, self.shape)
        return Stored(stored_codes, self.scheme, self.qparams, self.shape).dequantize()
