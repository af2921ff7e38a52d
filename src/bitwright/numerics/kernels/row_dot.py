"""Matrix-vector products for int8 codes with one scale a row, whose sums are scaled only at the end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.numerics.kernels import instructions as cpu
from bitwright.numerics.kernels.blocks import Blocks
from bitwright.numerics.kernels.simd import Pointer, Value, Variable, constant, routine, steps
from bitwright.numerics.kernels.threads import Work, first_task, next_task, raise_flag, vector_kernel

_STREAMS = 4  # rows read side by side: one stream alone cannot keep the memory busy
_AHEAD = 1024
_LINE = 64


@routine()
def _dot_rows(matrix: Any, first: Value, gap: Value, last: Value, x: Pointer, out: Pointer) -> None:
    """The products with the rows `first`, `first + gap` and so on, none of them past `last`."""
    rows = [(first + gap * stream).at_most(last) for stream in range(_STREAMS)]
    sources = [matrix.codes + row * matrix.row_bytes for row in rows]
    totals = [[Variable(constant([0] * 8, "f4")) for _ in range(2)] for _ in rows]

    def add_sixteen(at: Value, count: Value | None) -> None:
        inputs = [(x + at + half).load(8, None if count is None else count - half) for half in (0, 8)]
        for source, halves in zip(sources, totals, strict=True):
            twice = cpu.in_order((source + at).load(16, count).shuffle([*range(16)] * 2))
            for half, (values, total) in enumerate(zip(inputs, halves, strict=True)):
                # One shuffle that stays within each half of the register puts a code at the top of each lane.
                on_top = [i // 16 * 16 + 8 * half + i // 4 if i % 4 == 3 else 32 for i in range(32)]
                weights = twice.shuffle(on_top, constant([0] * 32, "u1")).view("i4").to("f4")
                total.value = weights.apply("fmuladd", values, total.value)

    whole = matrix.columns & -_LINE
    with steps(0, whole, _LINE) as at:
        for source in sources:
            (source + at + _AHEAD).prefetch()
        for part in range(0, _LINE, 16):
            add_sixteen(at + part, None)
    with steps(whole, matrix.columns, 16) as at:
        add_sixteen(at, matrix.columns - at)
    for row, (a, b) in zip(rows, totals, strict=True):
        scale = (matrix.scales + (matrix.grid_rows + row).load()).load()
        (out + row).store(((a.value + b.value).fold(Value.__add__).to("f8") * 2.0**-24 * scale).to("f4"))


@vector_kernel()
def row_dot(work: Work, rows: int, matrix: Blocks, x: NDArray[np.float32], out: NDArray[np.float32]) -> None:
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
