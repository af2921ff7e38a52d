"""Instructions that LLVM does not find by itself, each with a portable form that gives the same bits.

Operands fill a register of `LANES` 32-bit lanes. With AVX-512 they may also fill half of one.
"""

import numpy as np
from llvmlite import ir

from bitwright.tensor.kernels.simd import Value, builder, call, constant, has_feature, llvm_type, stack, steps

_AVX2, _AVX512 = has_feature("avx2"), has_feature("avx512bw")
_VNNI = _AVX512 and has_feature("avx512vnni") and has_feature("avx512vl")
LANES = 16 if _AVX512 else 8
BYTE_SUM = np.dtype("i4" if _VNNI else "i2")
"""The type that products of bytes add up in."""


def _x86(avx2: str, avx512: str, dtype: str, *operands: Value) -> Value:
    size = operands[0].lanes * operands[0].dtype.itemsize
    name = f"avx512.{avx512}.512" if size == 64 else f"avx2.{avx2}"
    result = llvm_type(dtype, size // int(dtype[1]))
    return Value(call(f"llvm.x86.{name}", result, *(operand.raw for operand in operands)), dtype)


def _gather(table: Value, indices: Value) -> Value:
    entries, places = stack(table.dtype, table.lanes), stack(indices.dtype, indices.lanes)
    result = stack(table.dtype, indices.lanes)
    entries.store(table)
    places.store(indices)
    with steps(0, indices.lanes) as lane:
        (result + lane).store((entries + (places + lane).load()).load())
    return result.load(indices.lanes)


def pair_products(unsigned: Value, signed: Value) -> Value:
    """Bytes times bytes, with neighbours added. The caller keeps each sum within int16."""
    if _AVX2:
        return _x86("pmadd.ub.sw", "pmaddubs.w", "i2", unsigned, signed)
    a, b = unsigned.view("u2"), signed.view("i2")
    return ((b << 8) >> 8) * (a & 255).view("i2") + (b >> 8) * (a >> 8).view("i2")


def _vnni(name: str, total: Value, a: Value, b: Value) -> Value:
    operands = total.raw, a.view("i4").raw, b.view("i4").raw
    return Value(call(f"llvm.x86.avx512.{name}.{32 * total.lanes}", total.raw.type, *operands), "i4")


def add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Each lane of `total`, of type `BYTE_SUM`, plus the products of the bytes that lie in it."""
    return _vnni("vpdpbusd", total, unsigned, signed) if _VNNI else total + pair_products(unsigned, signed)


def widened(total: Value, shift: int) -> Value:
    """Sums of type `BYTE_SUM` as one int32 for each four bytes, shifted left by at most 14 bits."""
    return total << shift if _VNNI else word_products(total, constant([1 << shift] * total.lanes, "i2"))


def word_products(a: Value, b: Value, total: Value | None = None) -> Value:
    """int16 times int16, with neighbours added in int32, and to `total` if there is one."""
    if total is not None:
        return _vnni("vpdpwssd", total, a, b) if _VNNI else total + word_products(a, b)
    if _AVX2:
        return _x86("pmadd.wd", "pmaddw.d", "i4", a, b)
    wide = a.to("i4") * b.to("i4")
    return wide.shuffle(range(0, wide.lanes, 2)) + wide.shuffle(range(1, wide.lanes, 2))


def look_up_floats(table: Value, indices: Value) -> Value:
    """int32 indices into as many floats, 8 or 16. Only an index's low three or four bits count."""
    if _AVX2 and table.lanes <= LANES:
        return _x86("permps", "permvar.sf", "f4", table, indices)
    if not _AVX2:
        return _gather(table, indices & (table.lanes - 1))
    (lower, upper), halves = (
        [vector.shuffle(range(first, first + 8)) for first in (0, 8)] for vector in (table, indices)
    )
    a, b = (((h << 28) < 0).select(look_up_floats(upper, h), look_up_floats(lower, h)) for h in halves)
    return a.shuffle(range(16), b)


def look_up_bytes(table: Value, indices: Value) -> Value:
    """Bytes below 16 as indices into 16 bytes."""
    if _AVX2:
        return _x86("pshuf.b", "pshuf.b", "u1", table.shuffle([*range(16)] * (indices.lanes // 16)), indices)
    return _gather(table, indices)


def _interleaved(a: Value, b: Value) -> list[Value]:
    """Lanes of twice the width, from the lower and then the upper half of each 128 bits."""
    size = 16 // a.dtype.itemsize
    pairs = np.arange(a.lanes).reshape(-1, 2, size // 2, 1) + np.array([0, a.lanes])
    return [a.shuffle(list(pairs[:, half].ravel()), b).view(f"u{2 * a.dtype.itemsize}") for half in (0, 1)]


def look_up_by_byte(table: Value, indices: Value) -> list[Value]:
    """Result `k` has, from 16 floats, those that the low four bits of byte `k` of each 32-bit lane pick."""
    if _AVX512 or not _AVX2:
        return [look_up_floats(table, (indices >> 8 * k).view("i4")) for k in range(4)]
    # Sixteen floats do not fit in a register, but each of their four bytes does.
    by_byte = indices.view("u1").shuffle(list(np.arange(32).reshape(2, 4, 4).swapaxes(1, 2).ravel())) & 15
    a, b, c, d = (look_up_bytes(table.view("u1").shuffle(range(k, 64, 4)), by_byte) for k in range(4))
    halves = zip(_interleaved(a, b), _interleaved(c, d), strict=True)
    return [whole.view("f4") for low, high in halves for whole in _interleaved(low, high)]


def from_halves(bits: Value) -> Value:
    """The float32 values of finite float16 numbers, which are given as int16."""
    if has_feature("f16c"):
        halves = builder().bitcast(bits.raw, ir.VectorType(ir.HalfType(), bits.lanes))
        return Value(builder().fpext(halves, llvm_type("f4", bits.lanes)), "f4")
    wide = bits.to("i4")
    size = wide & 0x7FFF
    value = (size < 0x400).select(size.to("f4") * 2.0**-24, ((size << 13) + (112 << 23)).view("f4"))
    return (value.view("i4") | (wide & -(2**31))).view("f4")


def in_order(vector: Value) -> Value:
    """The same vector, computed here and as written. LLVM would regroup the work, and spill registers."""
    if not _AVX2:
        return vector
    signature, register = ir.FunctionType(vector.raw.type, [vector.raw.type]), "v" if _AVX512 else "x"
    return Value(builder().asm(signature, "", f"={register},0", [vector.raw], side_effect=True), vector.dtype)
