"""Instructions that LLVM does not find by itself, each with a portable form that gives the same bits.

Operands fill a register of `LANES` 32-bit lanes. With AVX-512 they may also fill half of one.
"""

import numpy as np
from llvmlite import ir

from bitwright.tensor.kernels.floats import INT32_MIN, MANTISSA_BITS
from bitwright.tensor.kernels.simd import Value, builder, call, constant, has_feature, llvm_type, stack, steps

_AVX2 = has_feature("avx2")
_AVX512 = has_feature("avx512bw")
_VNNI = _AVX512 and has_feature("avx512vnni") and has_feature("avx512vl")
LANES = 16 if _AVX512 else 8
BYTE_SUM = np.dtype("i4" if _VNNI else "i2")
"""The type that products of bytes add up in."""

_HALF_MANTISSA_BITS = 10
_HALF_MAGNITUDE_MASK = 0x7FFF
_HALF_SUBNORMAL_STEP = 2.0**-24
_HALF_BIAS_GAP = 127 - 15  # the bias of float32's exponent, less that of float16's


def _x86(avx2: str, avx512: str, dtype: str, *operands: Value) -> Value:
    """Call the intrinsic that fits the width of the operands. Its result has lanes of type `dtype`."""
    width = operands[0].lanes * operands[0].dtype.itemsize
    name = f"avx512.{avx512}.512" if width == 64 else f"avx2.{avx2}"
    result_type = llvm_type(dtype, width // np.dtype(dtype).itemsize)
    raws = [operand.raw for operand in operands]
    return Value(call(f"llvm.x86.{name}", result_type, *raws), dtype)


def _vnni(name: str, total: Value, left: Value, right: Value) -> Value:
    intrinsic = f"llvm.x86.avx512.{name}.{32 * total.lanes}"
    result = call(intrinsic, total.raw.type, total.raw, left.view("i4").raw, right.view("i4").raw)
    return Value(result, "i4")


def _gather(table: Value, indices: Value) -> Value:
    """Look up one lane at a time through memory, which any processor can do."""
    entries = stack(table.dtype, table.lanes)
    positions = stack(indices.dtype, indices.lanes)
    result = stack(table.dtype, indices.lanes)
    entries.store(table)
    positions.store(indices)
    with steps(0, indices.lanes) as lane:
        position = (positions + lane).load()
        (result + lane).store((entries + position).load())
    return result.load(indices.lanes)


def pair_products(unsigned: Value, signed: Value) -> Value:
    """Multiply bytes by bytes, and add neighbouring products. The caller keeps each sum within int16."""
    if _AVX2:
        return _x86("pmadd.ub.sw", "pmaddubs.w", "i2", unsigned, signed)
    unsigned_pairs = unsigned.view("u2")
    signed_pairs = signed.view("i2")
    even = ((signed_pairs << 8) >> 8) * (unsigned_pairs & 255).view("i2")
    odd = (signed_pairs >> 8) * (unsigned_pairs >> 8).view("i2")
    return even + odd


def add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each lane of `total`, of type `BYTE_SUM`, the products of the bytes that lie in that lane."""
    if _VNNI:
        return _vnni("vpdpbusd", total, unsigned, signed)
    return total + pair_products(unsigned, signed)


def widened(total: Value, shift: int) -> Value:
    """Turn sums of type `BYTE_SUM` into one int32 for each four bytes, shifted left by at most 14 bits."""
    if _VNNI:
        return total << shift
    return word_products(total, constant([1 << shift] * total.lanes, "i2"))


def word_products(left: Value, right: Value, total: Value | None = None) -> Value:
    """Multiply int16s by int16s, and add neighbouring products in int32, to `total` if there is one."""
    if total is not None:
        if _VNNI:
            return _vnni("vpdpwssd", total, left, right)
        return total + word_products(left, right)
    if _AVX2:
        return _x86("pmadd.wd", "pmaddw.d", "i4", left, right)
    products = left.to("i4") * right.to("i4")
    even = products.shuffle(range(0, products.lanes, 2))
    odd = products.shuffle(range(1, products.lanes, 2))
    return even + odd


def look_up_floats(table: Value, indices: Value) -> Value:
    """Look up each lane of `indices` in a small table.

    Args:
        table: 8 or 16 float32s.
        indices: As many int32s. Only the low three bits of each count, or the low four for a table of 16.

    Returns:
        A float32 for each index.
    """
    if not _AVX2:
        return _gather(table, indices & (table.lanes - 1))
    if table.lanes <= LANES:
        return _x86("permps", "permvar.sf", "f4", table, indices)
    # The table fills two registers. Look in both, and let bit 3 of the index choose.
    lower_table = table.shuffle(range(8))
    upper_table = table.shuffle(range(8, 16))
    results = []
    for half in (indices.shuffle(range(8)), indices.shuffle(range(8, 16))):
        is_upper = (half << 28) < 0
        results.append(is_upper.select(look_up_floats(upper_table, half), look_up_floats(lower_table, half)))
    return results[0].shuffle(range(16), results[1])


def look_up_bytes(table: Value, indices: Value) -> Value:
    """Look up each byte of `indices`, which must be below 16, in a table of 16 bytes."""
    if not _AVX2:
        return _gather(table, indices)
    repeated = table.shuffle([*range(16)] * (indices.lanes // 16))
    return _x86("pshuf.b", "pshuf.b", "u1", repeated, indices)


def _interleaved(low: Value, high: Value) -> list[Value]:
    """Join matching lanes into ones twice as wide: from the lower, then the upper half of each 128 bits."""
    per_128_bits = 16 // low.dtype.itemsize
    # The axes are: which 128 bits, which half of them, the lane in that half, and `low` or `high`.
    pairs = np.arange(low.lanes).reshape(-1, 2, per_128_bits // 2, 1) + np.array([0, low.lanes])
    wider = f"u{2 * low.dtype.itemsize}"
    return [low.shuffle(pairs[:, half].ravel().tolist(), high).view(wider) for half in (0, 1)]


def look_up_by_byte(table: Value, indices: Value) -> list[Value]:
    """Look up the low four bits of every byte of `indices` in a table of 16 floats.

    Returns:
        Four registers of floats. Register `k` has the results for byte `k` of each 32-bit lane.
    """
    if _AVX512 or not _AVX2:
        return [look_up_floats(table, (indices >> 8 * byte).view("i4")) for byte in range(4)]
    # Sixteen floats do not fit in a register, but each of their four bytes does.
    order = np.arange(32).reshape(2, 4, 4).swapaxes(1, 2).ravel()
    transposed = indices.view("u1").shuffle(order.tolist()) & 15
    planes = []
    for byte in range(4):
        table_plane = table.view("u1").shuffle(range(byte, 64, 4))
        planes.append(look_up_bytes(table_plane, transposed))
    low_halves = _interleaved(planes[0], planes[1])
    high_halves = _interleaved(planes[2], planes[3])
    results = []
    for low, high in zip(low_halves, high_halves, strict=True):
        results += [words.view("f4") for words in _interleaved(low, high)]
    return results


def from_halves(bits: Value) -> Value:
    """Convert finite float16 numbers, which are given as int16, to float32."""
    if has_feature("f16c"):
        halves = builder().bitcast(bits.raw, ir.VectorType(ir.HalfType(), bits.lanes))
        return Value(builder().fpext(halves, llvm_type("f4", bits.lanes)), "f4")
    sign_extended = bits.to("i4")
    magnitude = sign_extended & _HALF_MAGNITUDE_MASK
    is_subnormal = magnitude < (1 << _HALF_MANTISSA_BITS)
    subnormal = magnitude.to("f4") * _HALF_SUBNORMAL_STEP
    normal = (magnitude << (MANTISSA_BITS - _HALF_MANTISSA_BITS)) + (_HALF_BIAS_GAP << MANTISSA_BITS)
    unsigned = is_subnormal.select(subnormal, normal.view("f4"))
    return (unsigned.view("i4") | (sign_extended & INT32_MIN)).view("f4")


def in_order(vector: Value) -> Value:
    """Have a vector computed here, and as written. LLVM would regroup the work, and spill registers."""
    if not _AVX2:
        return vector
    signature = ir.FunctionType(vector.raw.type, [vector.raw.type])
    register_class = "v" if _AVX512 else "x"
    barrier = builder().asm(signature, "", f"={register_class},0", [vector.raw], side_effect=True)
    return Value(barrier, vector.dtype)
