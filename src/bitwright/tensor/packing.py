"""Packs several narrow codes to a byte, the first in the lowest bits, as ONNX stores them."""

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import ceil_div, frozen
from bitwright.tensor.kernels.repack import repack
from bitwright.tensor.kernels.threads import run

# The codes in one task. Chosen by hand, as enough to repay waking a thread.
_TASK_CODES = 2**18


def pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack codes along their last axis.

    Args:
        codes: (..., count). Only the low `bits` of each are kept.
        bits: 1, 2, 4 or 8.

    Returns:
        (..., ceil(count * bits / 8)). Each row is padded with zeros.

    Raises:
        InputError: Codes of this width do not fill a byte evenly.
    """
    count = codes.shape[-1]
    row_bytes = ceil_div(count, _codes_per_byte(bits))
    packed = np.empty((*codes.shape[:-1], row_bytes), np.uint8)
    _repack(codes.astype(np.uint8, copy=False), 8, packed, bits, count)
    return packed


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """Undo `pack_bits`.

    Args:
        packed: (..., byte).
        bits: 1, 2, 4 or 8.
        count: The length of the last axis before padding.

    Returns:
        (..., count), with each code in the low bits of a byte.
    """
    count = min(count, packed.shape[-1] * _codes_per_byte(bits))
    codes = np.empty((*packed.shape[:-1], count), np.uint8)
    _repack(packed, bits, codes, 8, count)
    return codes


def _codes_per_byte(bits: int) -> int:
    if bits not in (1, 2, 4, 8):
        raise InputError(f"Codes of {bits} bits do not fill a byte evenly. Use 1, 2, 4 or 8.")
    return 8 // bits


def _repack(
    source: NDArray[np.uint8], source_bits: int, target: NDArray[np.uint8], target_bits: int, count: int
) -> None:
    if not target.size:
        return
    source_rows = frozen(source, np.uint8).reshape(-1, source.shape[-1])
    target_rows = target.reshape(len(source_rows), -1)
    task_rows = max(_TASK_CODES // count, 1)
    tasks = ceil_div(len(source_rows), task_rows)
    run(repack, tasks, task_rows, source_rows, source_bits, target_rows, target_bits, count)
