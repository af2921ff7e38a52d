"""The standard operators that turn codes of 2 to 6 bits straight into int8.

One or two codes make a symbol, which is stored as its low byte and the bits left over. One Gather turns a
symbol and its block's size into two or four weights. The runtime keeps every step's result until its pass of
folding ends, and pays for each index and each short broadcast. So the chain is short and narrow, and blocks
are dealt across a row. GatherElements is quicker for each index, but the copies that it needs cost more.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.records import Array
from bitwright.tensor.packing import pack_bits
from bitwright.weights.codebook import BLOCK, OFFSETS, SIZES, Coded, in_order, spiral_parts

_INT32 = ir.DataType.INT32
_PICK_BITS = 4

Store = Callable[[Array], Value]
"""Stores an array with one entry for each row, and gives the entries that are wanted."""


class Symbol(NamedTuple):
    """What one lookup unpacks."""

    weights: int
    upper_bits: int
    """Its bits beyond a byte."""

    @property
    def run(self) -> int:
        """The weights that one leading byte serves."""
        symbols = 8 // self.upper_bits if self.upper_bits else 1
        return self.weights * symbols


SYMBOLS = {2: Symbol(4, 0), 3: Symbol(4, 4), 4: Symbol(2, 0), 5: Symbol(2, 2), 6: Symbol(2, 4)}
"""By the width of a weight."""


def unpack(editor: Editor, coded: Coded, columns: int, store: Store, store_large: Store) -> Value:
    """Add the nodes that decode a matrix.

    Args:
        editor: The graph.
        coded: The matrix.
        columns: How many it has without padding.
        store: Stores the small arrays.
        store_large: Stores the symbols.

    Returns:
        int8 [rows, columns].
    """
    bits = coded.bits
    upper_bits = SYMBOLS[bits].upper_bits
    symbols = _symbols(coded)
    low_bytes = symbols.astype(np.uint8)
    leading = low_bytes
    if upper_bits:
        leading = pack_bits((symbols >> 8).astype(np.uint8).ravel(), upper_bits)

    leading_bytes = editor.cast(store_large(leading.reshape(symbols.shape[:3])), _INT32)
    places = editor.op("Add", leading_bytes, _sizes(editor, coded, store))
    if upper_bits:
        upper_places = editor.once(("upper", upper_bits), lambda: _upper_places(editor, upper_bits))
        places = editor.op("Gather", upper_places, places)
        places = editor.op("Add", places, editor.cast(store_large(low_bytes), _INT32))

    codebook = editor.once(("codebook", bits), lambda: _codebook(editor, bits))
    weights = editor.op("Gather", codebook, places)
    weights = _first_columns(editor, weights, columns, padded=coded.picks.shape[1] * BLOCK)
    if not coded.spiky.size:
        return weights
    exact = store(coded.exact)
    spiky_places = editor.op("Expand", coded.spiky.astype(np.int32), editor.op("Shape", exact))
    return editor.op("ScatterElements", weights, spiky_places, exact, axis=1)


def _symbols(coded: Coded) -> Array:
    """[rows, turns, blocks, symbols in a run], in the order of the columns."""
    weights = SYMBOLS[coded.bits].weights
    symbols = coded.codes
    if weights == 4:
        symbols = coded.codes[..., ::2] | (coded.codes[..., 1::2] << (2 * coded.bits))
    return in_order(symbols, coded.run // weights)


def _sizes(editor: Editor, coded: Coded, store: Store) -> Value:
    """[rows, 1, blocks]: each block's size, times 256."""

    def offsets_of_each_byte() -> Value:
        return editor.op("Gather", 256 * OFFSETS, _digits(editor, _PICK_BITS, 2))

    blocks = coded.picks.shape[1]
    table = editor.once("offsets", offsets_of_each_byte)
    picks = editor.cast(store(pack_bits(coded.picks, _PICK_BITS)[:, None]), _INT32)
    offsets = editor.op("Gather", table, picks)
    if blocks % 2:
        offsets = _first_columns(editor, offsets, blocks, padded=blocks + 1)
    gain = editor.cast(store(coded.gain.astype(np.uint8)[:, None, None]), _INT32)
    by_block = editor.reshape(offsets, -1, 1, blocks)
    return editor.op("Add", by_block, editor.op("Mul", gain, np.int32(256)))


def _first_columns(editor: Editor, value: Value, columns: int, padded: int) -> Value:
    matrix = editor.reshape(value, -1, padded)
    if columns == padded:
        return matrix
    return editor.op("Slice", matrix, ints(0), ints(columns), ints(1))


def _digits(editor: Editor, bits: int, count: int) -> Value:
    """[numbers, count]: every number's digits of `bits` bits, the lowest first. Computed, not stored."""

    def make() -> Value:
        numbers = editor.op("Range", np.int32(0), np.int32(2 ** (bits * count)), np.int32(1))
        place_values = 2 ** (bits * np.arange(count, dtype=np.int32))
        shifted = editor.op("Div", editor.reshape(numbers, -1, 1), place_values)
        return editor.op("Mod", shifted, np.int32(2**bits))

    return editor.once(("digits", bits, count), make)


def _codebook(editor: Editor, bits: int) -> Value:
    """int8 [sizes * symbols, weights in a symbol]: the codebook, computed as the model loads."""
    parts = spiral_parts(bits)
    along = editor.op("Mul", parts.real, parts.along)
    across = editor.op("Mul", parts.imaginary, parts.across)
    directions = editor.op("Add", along, across)
    squared_radii = editor.op("Add", parts.middles, editor.op("Mul", parts.rise, parts.place))
    spiral = editor.op("Mul", directions, editor.op("Sqrt", squared_radii))

    at_each_size = editor.op("Mul", editor.reshape(spiral, -1), SIZES[:, None])
    rounded = editor.op("Round", at_each_size)
    clipped = editor.op("Clip", rounded, np.float32(-127), np.float32(127))
    book = editor.cast(clipped, ir.DataType.INT8)
    weights = SYMBOLS[bits].weights
    if weights == 4:
        by_code = editor.reshape(book, len(SIZES), -1, 2)
        book = editor.op("Gather", by_code, _digits(editor, 2 * bits, 2), axis=1)
    return editor.reshape(book, -1, weights)


def _upper_places(editor: Editor, upper_bits: int) -> Value:
    """[sizes * 256, symbols in a byte]: from a size and a byte of upper bits to places in the codebook."""
    per_byte = 8 // upper_bits
    sizes = np.arange(len(SIZES), dtype=np.int32)[:, None, None] << upper_bits
    pages = editor.op("Add", _digits(editor, upper_bits, per_byte), sizes)
    return editor.reshape(editor.op("Mul", pages, np.int32(256)), -1, per_byte)
