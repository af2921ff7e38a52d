"""Products of symmetric int8 codes and float vectors, which convert each code as it is read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.numerics.kernels import instructions as cpu
from bitwright.numerics.kernels.blocks import Blocks
from bitwright.numerics.kernels.dot import GROUP
from bitwright.numerics.kernels.simd import Pointer, Value, Variable, constant, routine, steps, when
from bitwright.numerics.kernels.threads import Work, first_task, next_task, raise_flag, vector_kernel

_STREAMS = 4  # rows read side by side: one stream alone cannot keep the memory busy
_AHEAD = 1024


def _on_top(twice: Value, start: int) -> Value:
    """Eight codes times 2**24, from sixteen that are in both halves, by one shuffle within each half."""
    picks = [i // 16 * 16 + start + i // 4 if i % 4 == 3 else 32 for i in range(32)]
    return twice.shuffle(picks, constant([0] * 32, "u1")).view("i4")


@routine()
def _dot_rows(matrix: Any, first: Value, gap: Value, last: Value, x: Pointer, out: Pointer) -> None:
    """The products with the rows `first`, `first + gap` and so on, none of them past `last`."""
    rows = [(first + gap * stream).at_most(last) for stream in range(_STREAMS)]
    sources = [matrix.codes + row * matrix.row_bytes for row in rows]
    scales = [matrix.scales + (matrix.grid_rows + row).load() * matrix.grid_columns for row in rows]
    totals = [Variable(constant([0] * 8, "f4")) for _ in rows]
    block, edge = Variable(constant(0, "i8")), Variable(matrix.width)

    def add_group(at: Value, count: Value | None) -> None:
        def left(skipped: int) -> Value | None:
            return None if count is None else count - skipped

        crossed = at >= edge.value
        block.value, edge.value = block.value + crossed, crossed.select(edge.value + matrix.width, edge.value)
        inputs = [(x + at + start).load(8, left(start)) for start in range(0, GROUP, 8)]
        for source, scale, total in zip(sources, scales, totals, strict=True):
            loads = [
                cpu.in_order((source + at + i).load(16, left(i)).shuffle([*range(16)] * 2)) for i in (0, 16)
            ]
            weights = [_on_top(load, start).to("f4") for load in loads for start in (0, 8)]
            part = weights[0] * inputs[0]
            for weight, values in zip(weights[1:], inputs[1:], strict=True):
                part = weight.apply("fmuladd", values, part)
            total.value = part.apply("fmuladd", (scale + block.value).load(), total.value)

    whole = matrix.columns & -GROUP
    with steps(0, whole, GROUP) as at:
        for source in sources:
            (source + at + _AHEAD).prefetch()
        add_group(at, None)
    with when(whole < matrix.columns):
        add_group(whole, matrix.columns - whole)
    for row, total in zip(rows, totals, strict=True):
        (out + row).store(total.value.fold(Value.__add__) * 2.0**-24)


@vector_kernel()
def byte_dot(work: Work, rows: int, matrix: Blocks, x: NDArray[np.float32], out: NDArray[np.float32]) -> None:
    """Vectors are rows of `x` and `out`. Flags a result that is not finite: it may have overflowed early."""
    task = first_task(work)
    while task >= 0:
        top, last = task * rows, min((task + 1) * rows, out.shape[1]) - 1
        gap = (last - top) // _STREAMS + 1
        for vector in range(len(x)):
            for row in range(top, top + gap):
                _dot_rows(matrix, row, gap, last, x[vector], out[vector])
            for row in range(top, last + 1):
                if not np.isfinite(out[vector, row]):
                    raise_flag(work)
        task = next_task(work)
