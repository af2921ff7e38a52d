"""Kernels that measure, fit, encode and decode a matrix whose rows are cut into blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import codes
from bitwright.tensor.kernels.codes import EXPONENT, FLOAT, INTEGER, MAGNITUDE, STEP, TABLE, Format, sweep
from bitwright.tensor.kernels.simd import Pointer, Value, Variable, choose, constant, routine, steps, when
from bitwright.tensor.kernels.threads import Work, first_task, next_task, raise_flag, vector_kernel

MEASURE, FIT, ENCODE = 1, 2, 4
NO_ZERO_POINT = -(2**31)
"""Marks a block whose zero point does not fit in 32 bits."""
_AHEAD = 4096  # values; about what is measured at once, so the next piece arrives while this one is encoded


class Blocks(NamedTuple):
    """A quantized matrix. Row `r` takes its scales from row `grid_rows[r]` of the grid."""

    codes: NDArray[np.uint8]  # (row * row_bytes)
    scales: NDArray[np.float32]  # (grid row * grid_columns)
    zero_points: NDArray[np.int32]  # the same, or empty unless affine
    grid_rows: NDArray[np.int64]  # (row)
    columns: int
    row_bytes: int
    grid_columns: int
    width: int  # of a block
    bits: int  # what one code takes in `codes`
    affine: bool
    form: Format


class ScaleRule(NamedTuple):
    """How a block's extremes become a scale in the type that stores it."""

    divisor: np.float32
    mantissa: int
    least_normal: np.float32
    least: np.float32
    most: np.float32
    clamped: NDArray[np.int64]
    """Counts the scales that were raised to `least`, and those lowered to `most`."""


class Tiling(NamedTuple):
    """A task is a tile of `rows` by `columns`, done `piece` columns at a time. `across` lie side by side."""

    rows: int
    columns: int
    across: int
    piece: int


def _first_cell(matrix: Any, row: Value) -> Value:
    cell: Value = (matrix.grid_rows + row).load() * matrix.grid_columns
    return cell


def _ordered(bits: Value) -> Value:
    """Float bits to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


Step = Callable[[Value, Value | None, Value | int, Value | int, Value, Value | None], None]


def _walk(matrix: Any, row: Value, start: Value, stop: Value, step: Step) -> None:
    """Call `step(at, count, kind, bits, scale, zero_point)` along a row. The usual formats get own loops."""
    first = start // matrix.width
    cell, edge = Variable(_first_cell(matrix, row) + first), Variable((first + 1) * matrix.width)
    aligned = (matrix.width & (STEP - 1)).equals(0)

    def advance(at: Value) -> Value:
        crossed = at >= edge.value
        cell.value = cell.value + crossed
        edge.value = crossed.select(edge.value + matrix.width, edge.value)
        return cell.value

    def specialized(kind: int, bits: int) -> None:
        def body(at: Value, count: Value | None) -> None:
            step(at, count, kind, bits, (matrix.scales + advance(at)).load(), None)

        sweep(start, stop, body)

    def general(at: Value) -> None:
        count = stop - at
        scale, zero = Variable(constant([1] * STEP, "f4")), Variable(constant([0] * STEP, "i4"))

        def fetch(where: Value, load: Callable[[Pointer, Value], Value]) -> None:
            scale.value = load(matrix.scales + where, scale.value)
            with when(matrix.affine):
                zero.value = load(matrix.zero_points + where, zero.value)

        def lane_by_lane() -> None:
            with steps(0, count.at_most(STEP)) as lane:
                onwards = constant(range(STEP), "i4") >= lane
                fetch(advance(at + lane), lambda source, old: onwards.select(source.load(), old))

        choose(
            aligned,
            lambda: fetch(advance(at), lambda source, _: source.load().splat(STEP)),
            lambda: choose(
                matrix.width.equals(1),
                lambda: fetch(cell.value + (at - start), lambda source, _: source.load(STEP, count)),
                lane_by_lane,
            ),
        )
        step(at, count, matrix.form.kind, matrix.bits, scale.value, zero.value)

    def any_format() -> None:
        with steps(start, stop, STEP) as at:
            general(at)

    def dispatch(usual: list[tuple[int, int]]) -> None:
        if not usual:
            return any_format()
        kind, bits = usual[0]
        matches = aligned & (matrix.affine ^ True) & matrix.form.kind.equals(kind) & matrix.bits.equals(bits)
        choose(matches, lambda: specialized(kind, bits), lambda: dispatch(usual[1:]))

    dispatch([(INTEGER, 8), (INTEGER, 4), (FLOAT, 8), (FLOAT, 4), (TABLE, 4)])


@routine()
def decode_span(matrix: Any, row: Value, start: Value, stop: Value, out: Pointer, to: Value) -> None:
    """Write columns `start` (a multiple of 16) to `stop` of a row, from `out[to]` on."""
    source, target = matrix.codes + row * matrix.row_bytes, out + (to - start)

    def step(at: Value, count: Value | None, kind: Any, bits: Any, scale: Value, zero: Value | None) -> None:
        values = codes.decode(matrix.form, kind, codes.load_codes(source, at, count, bits), scale, zero)
        (target + at).store(values, count)

    _walk(matrix, row, start, stop, step)


@routine("boolean")
def _encode_span(matrix: Any, row: Value, start: Value, stop: Value, x: Pointer) -> Value:
    """Returns whether every value was finite."""
    source, target = x + row * matrix.columns, matrix.codes + row * matrix.row_bytes
    peak = Variable(constant([0] * STEP, "i4"))

    def step(at: Value, count: Value | None, kind: Any, bits: Any, scale: Value, zero: Value | None) -> None:
        (source + at + _AHEAD).prefetch()
        values = (source + at).load(STEP, count)
        peak.value = peak.value.at_least(values.view("i4") & MAGNITUDE)
        codes.store_codes(target, at, count, bits, codes.encode(matrix.form, kind, values, scale, zero))

    _walk(matrix, row, start, stop, step)
    return peak.value.fold(Value.at_least) < EXPONENT


@routine()
def _measure_span(matrix: Any, row: Value, start: Value, stop: Value, x: Pointer, fresh: Value) -> None:
    """Gather each block's extremes, as ordered integers, where its scale and zero point will be.

    A symmetric block needs only its greatest magnitude. Unless `fresh`, what is there already counts too.
    """
    source = x.view("i4") + row * matrix.columns
    first = _first_cell(matrix, row) + start // matrix.width

    def measure(affine: bool) -> None:
        ends = [(matrix.scales.view("i4"), Value.at_least, -(2**31))]
        ends += [(matrix.zero_points, Value.at_most, MAGNITUDE)] * affine

        def keys(at: Value, lanes: int, count: Value | None = None) -> Value:
            bits = (source + at).load(lanes, count)
            return _ordered(bits) if affine else bits & MAGNITUDE

        def by_column() -> None:
            with steps(start, stop, STEP) as at:
                new = keys(at, STEP, stop - at)
                for grid, combine, _ in ends:
                    cells = grid + first + (at - start)
                    cells.store(fresh.select(new, combine(new, cells.load(STEP, stop - at))), stop - at)

        def by_block() -> None:
            cell = Variable(first)
            with steps(start, stop, matrix.width) as begin:
                end = (begin + matrix.width).at_most(stop)
                whole = end - ((end - begin) & (STEP - 1))
                found = [Variable(constant([worst] * 8, "i4")) for *_, worst in ends]
                with steps(begin, whole, STEP) as at:
                    for best, (_, combine, _) in zip(found, ends, strict=True):
                        best.value = combine(best.value, combine(keys(at, 8), keys(at + 8, 8)))
                for best, (grid, combine, _) in zip(found, ends, strict=True):
                    extreme = Variable(best.value.fold(combine))
                    with steps(whole, end) as at:
                        extreme.value = combine(extreme.value, keys(at, 1))
                    with when(fresh ^ True):
                        extreme.value = combine(extreme.value, (grid + cell.value).load())
                    (grid + cell.value).store(extreme.value)
                cell.value = cell.value + 1

        choose(matrix.width.equals(1), by_column, by_block)

    choose(matrix.affine, lambda: measure(True), lambda: measure(False))


@routine()
def _fit_cells(matrix: Any, rule: Any, start: Value, stop: Value) -> None:
    """Replace extremes with scales and zero points."""

    def stored(scale: Value, extent: Value) -> Value:
        narrow = (rule.mantissa > 0) & (rule.mantissa < 23)
        rounded: Value = choose(
            narrow, lambda: codes.round_float(scale, rule.mantissa, rule.least_normal), lambda: scale
        )
        below, above = (extent > 0) & (rounded < rule.least), rounded > rule.most
        with when((below | above).to("i4").fold(Value.__or__) > 0):
            for end, beyond in enumerate((below, above)):
                (rule.clamped + end).atomic_add(beyond.to("i4").fold(Value.__add__))
        return (extent > 0).select(rounded.at_least(rule.least).at_most(rule.most), 1)

    with steps(start, stop, 8) as at:
        count, scales, zero_points = stop - at, matrix.scales + at, matrix.zero_points + at
        high = _ordered(scales.view("i4").load(8, count)).view("f4")
        power_of_two = rule.mantissa.equals(0)

        def symmetric() -> None:
            peak = power_of_two.select((high.view("i4") & EXPONENT).view("f4"), high)
            scales.store(stored(peak / rule.divisor, high), count)

        def affine() -> None:
            low = _ordered(zero_points.load(8, count)).view("f4")
            spread = ((high.to("f8") - low) / (matrix.form.high - matrix.form.low)).to("f4")
            scale = (low < high).select(spread, low.apply("fabs"))
            rounded_up = ((scale.view("i4") + 0x7FFFFF) & EXPONENT).view("f4")
            scale = stored(power_of_two.select(rounded_up, scale), high.at_least(low * -1))
            origin = (low / scale).apply("rint")
            fits = origin.apply("fabs") < 2**31 - 128
            scales.store(scale, count)
            zero_point = matrix.form.low.to("i4") - fits.select(origin, 0).to("i4")
            zero_points.store(fits.select(zero_point, NO_ZERO_POINT), count)

        choose(matrix.affine, affine, symmetric)


@vector_kernel()
def fit(matrix: Blocks, rule: ScaleRule) -> None:
    _fit_cells(matrix, rule, 0, matrix.scales.size)


@vector_kernel()
def quantize(
    work: Work, tiling: Tiling, matrix: Blocks, rule: ScaleRule, x: NDArray[np.float32], stages: int
) -> None:
    """Run the chosen stages on each piece while it is in the cache. Flags values that are not finite.

    `x` is the matrix of values, flat.
    """
    task = first_task(work)
    while task >= 0:
        top, left = task // tiling.across * tiling.rows, task % tiling.across * tiling.columns
        right = min(left + tiling.columns, matrix.columns)
        for row in range(top, min(top + tiling.rows, matrix.grid_rows.size)):
            start = left
            while start < right:
                stop = min(start + tiling.piece, right)
                if stages & MEASURE:
                    _measure_span(matrix, row, start, stop, x, stages != MEASURE)
                if stages & FIT:
                    cell = row * matrix.grid_columns
                    last = cell + (stop - 1) // matrix.width
                    _fit_cells(matrix, rule, cell + start // matrix.width, last + 1)
                if stages & ENCODE and not _encode_span(matrix, row, start, stop, x):
                    raise_flag(work)
                start = stop
        task = next_task(work)


@vector_kernel()
def dequantize(work: Work, tiling: Tiling, matrix: Blocks, out: NDArray[np.float32]) -> None:
    """`out` is the matrix of values, flat."""
    task = first_task(work)
    while task >= 0:
        top, left = task // tiling.across * tiling.rows, task % tiling.across * tiling.columns
        right = min(left + tiling.columns, matrix.columns)
        for row in range(top, min(top + tiling.rows, matrix.grid_rows.size)):
            decode_span(matrix, row, left, right, out, row * matrix.columns + left)
        task = next_task(work)
