"""The kernel that changes how many bits a code takes."""

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.codes import STEP, load_codes, store_codes
from bitwright.tensor.kernels.simd import Pointer, Value, constant, routine, steps
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel


@routine()
def _repack_row(
    source: Pointer, source_bits: Value, target: Pointer, target_bits: Value, count: Value
) -> None:
    mask = (constant(1, "i4") << source_bits) - 1
    with steps(0, count, STEP) as column:
        remaining = count - column
        unsigned = load_codes(source, column, remaining, source_bits) & mask
        store_codes(target, column, remaining, target_bits, unsigned)


@vector_kernel()
def repack(
    work: Work,
    task_rows: int,
    source: NDArray[np.uint8],
    source_bits: int,
    target: NDArray[np.uint8],
    target_bits: int,
    count: int,
) -> None:
    """Copy `count` unsigned codes of each row of `source` to `target`. Both are (row, byte)."""
    task = first_task(work)
    while task >= 0:
        top = task * task_rows
        bottom = min((task + 1) * task_rows, len(source))
        for row in range(top, bottom):
            _repack_row(source[row], source_bits, target[row], target_bits, count)
        task = next_task(work)
