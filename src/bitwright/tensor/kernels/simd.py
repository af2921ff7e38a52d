"""Explicit vector code for Numba kernels.

A function marked `routine` runs once, while its caller is being compiled, and each operation on a `Value`
emits an LLVM instruction. Python's own loops and conditions therefore unroll and specialize for free; those
of the running kernel are `steps`, `when` and `choose`. LLVM splits vectors to fit any processor.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry

_emitting: ContextVar[tuple[Any, Any]] = ContextVar("emitting")
_Operator = Callable[["Value", "Value | float"], "Value"]
_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}


def builder() -> Any:
    return _emitting.get()[1]


def has_feature(name: str) -> bool:
    """Whether the processor that Numba is compiling for has it. Numba's cache is keyed by the same list."""
    return f"+{name}" in registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def llvm_type(dtype: Any, lanes: int = 1) -> Any:
    kind, size = np.dtype(dtype).kind, np.dtype(dtype).itemsize
    element = _FLOATS[size] if kind == "f" else ir.IntType(1 if kind == "b" else 8 * size)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, name), arguments)


def constant(numbers: Any, dtype: Any) -> "Value":
    array = np.asarray(numbers).astype(dtype)
    return Value(ir.Constant(llvm_type(dtype, array.size), array.tolist()), dtype)


def _arithmetic(signed: str, unsigned: str = "", floating: str = "") -> _Operator:
    def emit(self: "Value", other: Any) -> "Value":
        a, b = self.paired(other)
        name = {"f": floating, "u": unsigned or signed}.get(a.dtype.kind, signed)
        return Value(getattr(builder(), name)(a.raw, b.raw), a.dtype)

    return emit


def _comparison(operator: str) -> _Operator:
    def emit(self: "Value", other: Any) -> "Value":
        a, b = self.paired(other)
        name = {"f": "fcmp_ordered", "u": "icmp_unsigned"}.get(a.dtype.kind, "icmp_signed")
        return Value(getattr(builder(), name)(operator, a.raw, b.raw), bool)

    return emit


class Value:
    """A scalar or a vector in the running kernel. Scalars and Python numbers broadcast."""

    def __init__(self, raw: Any, dtype: Any) -> None:
        self.raw, self.dtype = raw, np.dtype(dtype)
        self.lanes: int = getattr(raw.type, "count", 1)

    __add__: ClassVar[_Operator] = _arithmetic("add", floating="fadd")
    __sub__: ClassVar[_Operator] = _arithmetic("sub", floating="fsub")
    __mul__: ClassVar[_Operator] = _arithmetic("mul", floating="fmul")
    __truediv__: ClassVar[_Operator] = _arithmetic("", floating="fdiv")
    __floordiv__: ClassVar[_Operator] = _arithmetic("udiv")
    __and__: ClassVar[_Operator] = _arithmetic("and_")
    __or__: ClassVar[_Operator] = _arithmetic("or_")
    __xor__: ClassVar[_Operator] = _arithmetic("xor")
    __lshift__: ClassVar[_Operator] = _arithmetic("shl")
    __rshift__: ClassVar[_Operator] = _arithmetic("ashr", "lshr")
    __lt__: ClassVar[_Operator] = _comparison("<")
    __gt__: ClassVar[_Operator] = _comparison(">")
    __ge__: ClassVar[_Operator] = _comparison(">=")
    equals: ClassVar[_Operator] = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the kernel runs. Use `when` or `choose`.")

    def paired(self, other: Any) -> tuple["Value", "Value"]:
        """Both operands, with as many lanes as the wider has, in the type of this one."""
        other = other.to(self.dtype) if isinstance(other, Value) else constant(other, self.dtype)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        return constant([0] * lanes, self.dtype).with_lane(0, self).shuffle([0] * lanes)

    def with_lane(self, lane: int, scalar: "Value") -> "Value":
        return Value(builder().insert_element(self.raw, scalar.raw, constant(lane, "i4").raw), self.dtype)

    def lane(self, index: "Value") -> "Value":
        return Value(builder().extract_element(self.raw, index.raw), self.dtype)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes, counting on through those of `other`."""
        second = self if other is None else other
        return Value(builder().shuffle_vector(self.raw, second.raw, constant(lanes, "i4").raw), self.dtype)

    def view(self, dtype: Any) -> "Value":
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(builder().bitcast(self.raw, llvm_type(dtype, lanes)), dtype)

    def to(self, dtype: Any) -> "Value":
        target = np.dtype(dtype)
        if target == self.dtype:
            return self
        wider = target.itemsize > self.dtype.itemsize or self.dtype.kind == "b"
        if self.dtype.kind == "f":
            name = ("fpext" if wider else "fptrunc") if target.kind == "f" else "fptosi"
        elif target.kind == "f":
            name = "sitofp"
        else:
            name = ("sext" if self.dtype.kind == "i" else "zext") if wider else "trunc"
        return Value(getattr(builder(), name)(self.raw, llvm_type(target, self.lanes)), target)

    def select(self, yes: "Value", no: Any) -> "Value":
        a, b = yes.splat(max(self.lanes, yes.lanes)).paired(no)
        return Value(builder().select(self.raw, a.raw, b.raw), a.dtype)

    def at_most(self, limit: "Value | float") -> "Value":
        """The lesser of the two, and `limit` in place of NaN."""
        return (self < limit).select(self, limit)

    def at_least(self, limit: "Value | float") -> "Value":
        return (self > limit).select(self, limit)

    def apply(self, function: str, *others: "Value") -> "Value":
        """One of LLVM's element-wise float functions, such as `rint`, `fabs` or `fmuladd`."""
        name = f"llvm.{function}.{f'v{self.lanes}' * (self.lanes > 1)}f{8 * self.dtype.itemsize}"
        operands = [other.splat(self.lanes).raw for other in others]
        return Value(call(name, self.raw.type, self.raw, *operands), self.dtype)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes to a scalar, by halves."""
        half = self.lanes // 2
        if half == 1:
            return combine(self.lane(constant(0, "i4")), self.lane(constant(1, "i4")))
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)


class Pointer:
    """The elements of a contiguous array. With a `count`, only that many lanes touch memory."""

    size: Value
    """The number of elements, known only for a whole array that a routine was given."""

    def __init__(self, raw: Any, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.raw = builder().bitcast(raw, llvm_type(dtype).as_pointer())

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(builder().gep(self.raw, [index(offset).raw]), self.dtype)

    def view(self, dtype: Any) -> "Pointer":
        return Pointer(self.raw, dtype)

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        return Pointer(builder().select(condition.raw, other.raw, self.raw), self.dtype)

    def address(self) -> Value:
        return Value(builder().ptrtoint(self.raw, llvm_type("i8")), "i8")

    def _as(self, lanes: int) -> Any:
        return builder().bitcast(self.raw, llvm_type(self.dtype, lanes).as_pointer())

    def load(self, lanes: int = 1, count: Value | None = None) -> Value:
        if count is None:
            return Value(builder().load(self._as(lanes), align=1), self.dtype)

        def partly() -> Value:
            spare = Variable(constant(0, self.dtype).splat(lanes))
            cgutils.raw_memcpy(builder(), spare.slot, self.raw, count.at_least(0).raw, self.dtype.itemsize)
            return spare.value

        loaded: Value = choose(count >= lanes, lambda: self.load(lanes), partly)
        return loaded

    def store(self, value: Value, count: Value | None = None) -> None:
        if count is None:
            builder().store(value.raw, self._as(value.lanes), align=1)
            return
        with when(count >= value.lanes):
            self.store(value)
        with when(count < value.lanes):
            cgutils.raw_memcpy(builder(), self.raw, Variable(value).slot, count.raw, self.dtype.itemsize)

    def atomic_load(self) -> Value:
        return Value(builder().load_atomic(self.raw, "acquire", 8), self.dtype)

    def atomic_add(self, amount: Value | int) -> Value:
        """Returns the int64 that was there before."""
        return Value(builder().atomic_rmw("add", self.raw, index(amount).raw, "seq_cst"), self.dtype)

    def prefetch(self) -> None:
        """A hint, which is harmless at any address."""
        flags = [constant(flag, "i4").raw for flag in (0, 3, 1)]
        call("llvm.prefetch.p0", ir.VoidType(), self.view("u1").raw, *flags)


class Variable:
    """A value that changes as the kernel runs."""

    def __init__(self, initial: Value) -> None:
        self.slot, self.dtype = cgutils.alloca_once(builder(), initial.raw.type), initial.dtype
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self.slot), self.dtype)

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.raw, self.slot)


def stack(dtype: Any, size: int) -> Pointer:
    """Room for `size` elements, not initialized."""
    with builder().goto_entry_block():
        return Pointer(builder().alloca(llvm_type(dtype), size), dtype)


def index(number: Value | int) -> Value:
    return number.to("i8") if isinstance(number, Value) else constant(number, "i8")


@contextmanager
def steps(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    with cgutils.for_range_slice(builder(), index(start).raw, index(stop).raw, index(step).raw) as (at, _):
        yield Value(at, "i8")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


def choose(condition: Value | bool, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """Run one of two branches and give its `Value`, if any. A Python condition emits only that branch."""
    if not isinstance(condition, Value):
        return yes() if condition else no()
    results = []
    with builder().if_else(condition.raw) as branches:
        for branch, emit in zip(branches, (yes, no), strict=True):
            with branch:
                results.append((emit(), builder().block))
    if results[0][0] is None:
        return None
    merged = builder().phi(results[0][0].raw.type)
    for value, block in results:
        merged.add_incoming(value.raw, block)
    return Value(merged, results[0][0].dtype)


def apart(emit: Callable[..., None], *arguments: "Value | Pointer") -> None:
    """Call `emit` as a function of its own, so that a loop which needs every register gets them."""
    module, kinds = builder().module, [argument.raw.type for argument in arguments]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), module.get_unique_name("apart"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    token = _emitting.set((_emitting.get()[0], ir.IRBuilder(function.append_basic_block())))
    try:
        emit(*(type(given)(raw, given.dtype) for given, raw in zip(arguments, function.args, strict=True)))
        builder().ret_void()
    finally:
        _emitting.reset(token)
    builder().call(function, [argument.raw for argument in arguments])


def _wrap(kind: Any, raw: Any) -> Any:
    if isinstance(kind, types.Array):
        array = _emitting.get()[0].make_array(kind)(*_emitting.get(), raw)
        pointer = Pointer(array.data, str(kind.dtype))
        pointer.size = Value(array.nitems, "i8")
        return pointer
    if isinstance(kind, types.BaseNamedTuple):
        members = map(_wrap, kind.types, cgutils.unpack_tuple(builder(), raw))
        return SimpleNamespace(**dict(zip(kind.fields, members, strict=True)))
    return Value(raw, str(types.unliteral(kind)))


def routine(returns: str = "void") -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """Make a function callable from kernels.

    Arrays arrive as `Pointer`s, numbers as `Value`s and named tuples as namespaces of those. A parameter
    annotated `int` must be given a constant, and arrives as one.
    """

    def decorate(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        parameters = list(inspect.signature(emit).parameters.values())

        def generate(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
            token = _emitting.set((context, ir_builder))
            try:
                given = zip(parameters, signature.args, arguments, strict=True)
                result = emit(*(t.literal_value if p.annotation is int else _wrap(t, a) for p, t, a in given))
            finally:
                _emitting.reset(token)
            return context.get_dummy_value() if result is None else result.raw

        def declare(_: Any, *kinds: Any) -> Any:
            given = zip(parameters, kinds, strict=True)
            if any(p.annotation is int and not isinstance(t, types.Literal) for p, t in given):
                return None  # Numba asks again, with the constants
            return getattr(types, returns)(*kinds), generate

        first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        vars(declare)["__signature__"] = inspect.Signature([first, *parameters])
        declare.__name__ = emit.__name__
        compiled: Callable[..., Any] = extending.intrinsic(declare)
        return compiled

    return decorate
