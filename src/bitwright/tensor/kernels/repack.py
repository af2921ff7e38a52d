"""The kernel that changes how many bits a code takes."""

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.codes import STEP, load_codes, store_codes
from bitwright.tensor.kernels.simd import Pointer, Value, constant, routine, steps
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel

Bytes = NDArray[np.uint8]


@routine()
def _repack_row(source: Pointer, bits: Value, target: Pointer, new_bits: Value, count: Value) -> None:
    mask = (constant(1, "i4") << bits) - 1
    with steps(0, count, STEP) as at:
        store_codes(target, at, count - at, new_bits, load_codes(source, at, count - at, bits) & mask)


@vector_kernel()
def repack(
    work: Work, share: int, source: Bytes, bits: int, target: Bytes, new_bits: int, count: int
) -> None:
    """Copy `count` unsigned codes of each row. A task is `share` rows."""
    task = first_task(work)
    while task >= 0:
        for row in range(task * share, min((task + 1) * share, len(source))):
            _repack_row(source[row], bits, target[row], new_bits, count)
        task = next_task(work)
