"""Instructions that LLVM does not find by itself, each with a portable form that gives the same bits."""

from llvmlite import ir

from bitwright.tensor.kernels.simd import Value, builder, call, constant, has_feature, llvm_type


def _avx2(name: str, dtype: str, lanes: int, *operands: Value) -> Value:
    return Value(call(f"llvm.x86.avx2.{name}", llvm_type(dtype, lanes), *(v.raw for v in operands)), dtype)


def _add_neighbours(wide: Value) -> Value:
    return wide.shuffle(range(0, wide.lanes, 2)) + wide.shuffle(range(1, wide.lanes, 2))


def _gather(table: Value, indices: Value) -> Value:
    result = constant([0] * indices.lanes, table.dtype)
    for lane in range(indices.lanes):
        result = result.with_lane(lane, table.lane(indices.lane(constant(lane, "i4"))))
    return result


def pair_products(unsigned: Value, signed: Value) -> Value:
    """32 bytes times 32 bytes, with neighbours added. The caller keeps each sum within int16."""
    if has_feature("avx2"):
        return _avx2("pmadd.ub.sw", "i2", 16, unsigned, signed)
    return _add_neighbours(unsigned.view("u1").to("i2") * signed.view("i1").to("i2"))


def signed_pair_products(a: Value, b: Value) -> Value:
    """The same for two signed vectors, where `b` never holds -128."""
    a, b = a.view("i1"), b.view("i1")
    if has_feature("avx2"):
        return pair_products((a < 0).select(a * -1, a), _avx2("psign.b", "i1", 32, b, a))
    return _add_neighbours(a.to("i2") * b.to("i2"))


def word_products(a: Value, b: Value) -> Value:
    """16 int16 lanes times 16, with neighbours added in int32."""
    if has_feature("avx2"):
        return _avx2("pmadd.wd", "i4", 8, a, b)
    return _add_neighbours(a.to("i4") * b.to("i4"))


def look_up_floats(table: Value, indices: Value) -> Value:
    """Eight int32 indices into eight floats. Only an index's low three bits count."""
    if has_feature("avx2"):
        return _avx2("permps", "f4", 8, table, indices)
    return _gather(table, indices & 7)


def look_up_bytes(table: Value, indices: Value) -> Value:
    """32 indices below 16 into 16 bytes."""
    if has_feature("avx2"):
        return _avx2("pshuf.b", "u1", 32, table.shuffle([*range(16)] * 2), indices)
    return _gather(table, indices)


def in_order(vector: Value) -> Value:
    """The same vector, computed here and as written. LLVM would regroup the work, and spill registers."""
    if not has_feature("avx2"):
        return vector
    signature = ir.FunctionType(vector.raw.type, [vector.raw.type])
    return Value(builder().asm(signature, "", "=x,0", [vector.raw], side_effect=True), vector.dtype)
