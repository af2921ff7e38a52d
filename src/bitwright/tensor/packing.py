"""Several narrow codes to a byte, the first in the lowest bits, as ONNX stores them."""

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.kernels.repack import repack
from bitwright.tensor.kernels.threads import run
from bitwright.tensor.qparams import frozen

_TASK = 2**18  # codes; chosen by hand, as enough to repay waking a thread


def _per_byte(bits: int) -> int:
    if bits not in (1, 2, 4, 8):
        raise InputError(f"Codes of {bits} bits do not fill a byte evenly. Use 1, 2, 4 or 8.")
    return 8 // bits


def pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack the low `bits` of each code: (..., n) to (..., ceil(n * bits / 8)), padded with zeros."""
    packed = np.empty((*codes.shape[:-1], -(-codes.shape[-1] // _per_byte(bits))), np.uint8)
    _repack(codes.astype(np.uint8, copy=False), 8, packed, bits, codes.shape[-1])
    return packed


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int | None = None) -> NDArray[np.uint8]:
    """Undo `pack_bits`. `count` is the length of the last axis before padding."""
    held = packed.shape[-1] * _per_byte(bits)
    codes = np.empty((*packed.shape[:-1], held if count is None else min(count, held)), np.uint8)
    _repack(packed, bits, codes, 8, codes.shape[-1])
    return codes


def _repack(
    source: NDArray[np.uint8], bits: int, target: NDArray[np.uint8], new_bits: int, count: int
) -> None:
    if target.size:
        rows = frozen(source, np.uint8).reshape(-1, source.shape[-1])
        share = max(_TASK // count, 1)
        tasks = -(-len(rows) // share)
        run(repack, tasks, share, rows, bits, target.reshape(len(rows), -1), new_bits, count)
