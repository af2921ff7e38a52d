"""Explicit vector code for Numba kernels.

A function marked `routine` runs once, while its caller is being compiled, and each operation on a `Value`
emits an LLVM instruction. Python's own loops and conditions therefore unroll and specialize for free; those
of the running kernel are `steps`, `when` and `choose`. LLVM splits vectors to fit any processor.

Types are written as NumPy's short codes, which count bytes: "i4" is int32, "u1" uint8 and "f4" float32.
A named tuple `X` reaches a routine as a namespace of `Value`s and `Pointer`s, which a protocol `XFields`
beside it describes.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numpy.typing import ArrayLike, DTypeLike

CACHE_LINE = 64
"""The bytes in a line of the processor's cache."""

_context: ContextVar[BaseContext] = ContextVar("context")
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
_Operator = Callable[["Value", "Value | float"], "Value"]
_FLOAT_TYPES = {4: ir.FloatType(), 8: ir.DoubleType()}
# The arguments of `llvm.prefetch` after the address: for reading, into every level of cache, as data.
_PREFETCH_FLAGS = (0, 3, 1)


def builder() -> ir.IRBuilder:
    """Return the LLVM builder of the routine that is being compiled."""
    return _builder.get()


@contextmanager
def _emitting(context: BaseContext, ir_builder: ir.IRBuilder) -> Iterator[None]:
    """Send every instruction to this builder."""
    context_token = _context.set(context)
    builder_token = _builder.set(ir_builder)
    try:
        yield
    finally:
        _builder.reset(builder_token)
        _context.reset(context_token)


def has_feature(name: str) -> bool:
    """Say whether the processor that Numba compiles for has a feature, such as "avx2".

    Numba's cache is keyed by the same list of features.
    """
    _, _, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")


def llvm_type(dtype: DTypeLike, lanes: int = 1) -> ir.Type:
    """Return LLVM's type for a scalar of this NumPy type, or for a vector of several lanes."""
    numpy_type = np.dtype(dtype)
    if numpy_type.kind == "f":
        element = _FLOAT_TYPES[numpy_type.itemsize]
    elif numpy_type.kind == "b":
        element = ir.IntType(1)
    else:
        element = ir.IntType(8 * numpy_type.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emit a call of an LLVM intrinsic or a C function.

    Args:
        name: The function's symbol. It is declared if need be.
        result: The type that it returns.
        *arguments: Raw LLVM values, such as `Value.raw`.

    Returns:
        The raw result.
    """
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, arguments)


def constant(numbers: ArrayLike, dtype: DTypeLike) -> "Value":
    """Make a scalar from one number, or a vector from several. Integers wrap to fit `dtype`."""
    array = np.asarray(numbers).astype(dtype)
    return Value(ir.Constant(llvm_type(dtype, array.size), array.tolist()), dtype)


def _arithmetic(signed: str, unsigned: str = "", floating: str = "") -> _Operator:
    """Make an operator from the names of its LLVM instructions for each kind of number."""
    instructions = {"f": floating, "u": unsigned or signed}

    def emit(self: "Value", other: "Value | float") -> "Value":
        left, right = self.paired(other)
        instruction = getattr(builder(), instructions.get(left.dtype.kind, signed))
        return Value(instruction(left.raw, right.raw), left.dtype)

    return emit


def _comparison(operator: str) -> _Operator:
    """Make an operator that gives a boolean for each lane. Any comparison with NaN is false."""
    instructions = {"f": "fcmp_ordered", "u": "icmp_unsigned"}

    def emit(self: "Value", other: "Value | float") -> "Value":
        left, right = self.paired(other)
        instruction = getattr(builder(), instructions.get(left.dtype.kind, "icmp_signed"))
        return Value(instruction(operator, left.raw, right.raw), bool)

    return emit


def _conversion(source: np.dtype, target: np.dtype) -> str:
    """Name the LLVM instruction that converts between two types."""
    widens = target.itemsize > source.itemsize or source.kind == "b"
    if source.kind == "f" and target.kind == "f":
        return "fpext" if widens else "fptrunc"
    if source.kind == "f":
        return "fptosi"
    if target.kind == "f":
        return "sitofp"
    if not widens:
        return "trunc"
    return "sext" if source.kind == "i" else "zext"


class Value:
    """A scalar or a vector in the running kernel.

    An operator works lane by lane, in the type of its left operand. Scalars and Python numbers broadcast.

    Attributes:
        raw: The LLVM value.
        dtype: The NumPy type of one lane.
        lanes: How many numbers it holds, which is 1 for a scalar.
    """

    def __init__(self, raw: ir.Value, dtype: DTypeLike) -> None:
        self.raw = raw
        self.dtype: np.dtype = np.dtype(dtype)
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

    def paired(self, other: "Value | float") -> tuple["Value", "Value"]:
        """Return both operands in the type of this one, with as many lanes as the wider has."""
        other = other.to(self.dtype) if isinstance(other, Value) else constant(other, self.dtype)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int) -> "Value":
        """Repeat a scalar in every lane. A vector of that many lanes stays as it is."""
        if self.lanes == lanes:
            return self
        zeros = constant([0] * lanes, self.dtype)
        return zeros.with_lane(0, self).shuffle([0] * lanes)

    def with_lane(self, lane: int, scalar: "Value") -> "Value":
        """Return this vector with one lane replaced."""
        position = constant(lane, "i4")
        return Value(builder().insert_element(self.raw, scalar.raw, position.raw), self.dtype)

    def lane(self, lane: int) -> "Value":
        """Return one lane as a scalar."""
        position = constant(lane, "i4")
        return Value(builder().extract_element(self.raw, position.raw), self.dtype)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Make a vector of the listed lanes. Those of `other` are numbered after this vector's."""
        second = self if other is None else other
        positions = constant(lanes, "i4")
        return Value(builder().shuffle_vector(self.raw, second.raw, positions.raw), self.dtype)

    def view(self, dtype: DTypeLike) -> "Value":
        """Read the same bits as another type, which may change the number of lanes."""
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(builder().bitcast(self.raw, llvm_type(dtype, lanes)), dtype)

    def to(self, dtype: DTypeLike) -> "Value":
        """Convert each lane to another type, as a cast in C does."""
        target = np.dtype(dtype)
        if target == self.dtype:
            return self
        instruction = getattr(builder(), _conversion(self.dtype, target))
        return Value(instruction(self.raw, llvm_type(target, self.lanes)), target)

    def select(self, yes: "Value", no: "Value | float") -> "Value":
        """Take `yes` in the lanes where this boolean is true, and `no` in the others."""
        if_true, if_false = yes.splat(max(self.lanes, yes.lanes)).paired(no)
        return Value(builder().select(self.raw, if_true.raw, if_false.raw), if_true.dtype)

    def at_most(self, limit: "Value | float") -> "Value":
        """Return the lesser of the two, and `limit` in place of NaN."""
        return (self < limit).select(self, limit)

    def at_least(self, limit: "Value | float") -> "Value":
        """Return the greater of the two, and `limit` in place of NaN."""
        return (self > limit).select(self, limit)

    def apply(self, function: str, *others: "Value") -> "Value":
        """Call one of LLVM's element-wise float functions, such as "rint", "fabs" or "fmuladd"."""
        overload = f"f{8 * self.dtype.itemsize}"
        if self.lanes > 1:
            overload = f"v{self.lanes}{overload}"
        operands = [other.splat(self.lanes).raw for other in others]
        return Value(call(f"llvm.{function}.{overload}", self.raw.type, self.raw, *operands), self.dtype)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes to a scalar, by combining the two halves again and again."""
        half = self.lanes // 2
        if half == 1:
            return combine(self.lane(0), self.lane(1))
        lower = self.shuffle(range(half))
        upper = self.shuffle(range(half, self.lanes))
        return combine(lower, upper).fold(combine)


class Pointer:
    """An address in a contiguous array. Adding a number steps over that many elements.

    Attributes:
        raw: The LLVM pointer.
        dtype: The NumPy type of one element.
        size: The number of elements. Only a whole array that a routine was given has it.
    """

    size: Value

    def __init__(self, raw: ir.Value, dtype: DTypeLike) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.raw = builder().bitcast(raw, llvm_type(dtype).as_pointer())

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(builder().gep(self.raw, [index(offset).raw]), self.dtype)

    def view(self, dtype: DTypeLike) -> "Pointer":
        """Return the same address, with elements of another type."""
        return Pointer(self.raw, dtype)

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        """Return `other` if the condition holds, and this pointer if not."""
        return Pointer(builder().select(condition.raw, other.raw, self.raw), self.dtype)

    def address(self) -> Value:
        """Return the address as an int64."""
        return Value(builder().ptrtoint(self.raw, llvm_type("i8")), "i8")

    def _to_vector(self, lanes: int) -> ir.Value:
        return builder().bitcast(self.raw, llvm_type(self.dtype, lanes).as_pointer())

    def load(self, lanes: int = 1, count: Value | None = None) -> Value:
        """Read a scalar or a vector.

        Args:
            lanes: How many lanes the result has.
            count: If given, at most this many elements are read, and the other lanes are 0.
        """
        if count is None:
            return Value(builder().load(self._to_vector(lanes), align=1), self.dtype)

        def load_part() -> Value:
            padded = Variable(constant(0, self.dtype).splat(lanes))
            cgutils.raw_memcpy(builder(), padded.slot, self.raw, count.at_least(0).raw, self.dtype.itemsize)
            return padded.value

        return choose(count >= lanes, lambda: self.load(lanes), load_part)

    def store(self, value: Value, count: Value | None = None) -> None:
        """Write a scalar or a vector.

        Args:
            value: What to write, in this pointer's type.
            count: If given, at most this many lanes are written.
        """
        if count is None:
            builder().store(value.raw, self._to_vector(value.lanes), align=1)
            return
        with when(count >= value.lanes):
            self.store(value)
        with when(count < value.lanes):
            cgutils.raw_memcpy(builder(), self.raw, Variable(value).slot, count.raw, self.dtype.itemsize)

    def atomic_load(self) -> Value:
        """Read an int64 that other threads may be changing."""
        return Value(builder().load_atomic(self.raw, "acquire", 8), self.dtype)

    def atomic_add(self, amount: Value | int) -> Value:
        """Add to an int64 that other threads may be changing, and return what it was before."""
        return Value(builder().atomic_rmw("add", self.raw, index(amount).raw, "seq_cst"), self.dtype)

    def prefetch(self) -> None:
        """Hint that this address will soon be read. The hint is harmless at any address."""
        flags = [constant(flag, "i4").raw for flag in _PREFETCH_FLAGS]
        call("llvm.prefetch.p0", ir.VoidType(), self.view("u1").raw, *flags)


class Variable:
    """A value that changes as the kernel runs. Reading `value` emits a load, and setting it a store."""

    def __init__(self, initial: Value) -> None:
        self.slot = cgutils.alloca_once(builder(), initial.raw.type)
        self.dtype = initial.dtype
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self.slot), self.dtype)

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.raw, self.slot)


def stack(dtype: DTypeLike, size: int) -> Pointer:
    """Reserve `size` elements on the stack. They are not initialized."""
    with builder().goto_entry_block():
        return Pointer(builder().alloca(llvm_type(dtype), size), dtype)


def index(number: Value | int) -> Value:
    """Convert a number to int64, the type of offsets and loop counters."""
    if isinstance(number, Value):
        return number.to("i8")
    return constant(number, "i8")


@contextmanager
def steps(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """Emit the `with` block as a loop over `range(start, stop, step)`, and give its counter."""
    bounds = [index(bound).raw for bound in (start, stop, step)]
    with cgutils.for_range_slice(builder(), *bounds) as (counter, _):
        yield Value(counter, "i8")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit the `with` block so that it runs only if the condition holds."""
    with builder().if_then(condition.raw):
        yield


Outcome = TypeVar("Outcome", bound=Value | None)
"""What a branch gives: a value, or nothing."""


def choose(condition: Value | bool, yes: Callable[[], Outcome], no: Callable[[], Outcome]) -> Outcome:
    """Emit an `if` with an `else`.

    Args:
        condition: A boolean scalar. For a Python boolean, only the branch that it picks is emitted.
        yes: Emits the branch for true.
        no: Emits the branch for false.

    Returns:
        The value of the branch that runs, or None if the branches give none.
    """
    if not isinstance(condition, Value):
        return yes() if condition else no()
    with builder().if_else(condition.raw) as (then_branch, else_branch):
        with then_branch:
            if_true = yes()
            true_block = builder().block
        with else_branch:
            if_false = no()
            false_block = builder().block
    if if_true is None or if_false is None:
        return if_true
    merged = copy(if_true)
    merged.raw = builder().phi(if_true.raw.type)
    merged.raw.add_incoming(if_true.raw, true_block)
    merged.raw.add_incoming(if_false.raw, false_block)
    return merged


def outlined(emit: Callable[..., None], *arguments: Value | Pointer) -> None:
    """Emit `emit(*arguments)` as a function of its own, so that its loop can have every register."""
    module = builder().module
    signature = ir.FunctionType(ir.VoidType(), [argument.raw.type for argument in arguments])
    function = ir.Function(module, signature, module.get_unique_name("outlined"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    with _emitting(_context.get(), ir.IRBuilder(function.append_basic_block())):
        pairs = zip(arguments, function.args, strict=True)
        parameters = [type(argument)(raw, argument.dtype) for argument, raw in pairs]
        emit(*parameters)
        builder().ret_void()
    builder().call(function, [argument.raw for argument in arguments])


def _wrap(numba_type: types.Type, raw: ir.Value) -> Value | Pointer | SimpleNamespace:
    """Turn an argument from Numba into what a routine receives."""
    if isinstance(numba_type, types.Array):
        context = _context.get()
        array = context.make_array(numba_type)(context, builder(), raw)
        pointer = Pointer(array.data, str(numba_type.dtype))
        pointer.size = Value(array.nitems, "i8")
        return pointer
    if isinstance(numba_type, types.BaseNamedTuple):
        members = map(_wrap, numba_type.types, cgutils.unpack_tuple(builder(), raw))
        return SimpleNamespace(**dict(zip(numba_type.fields, members, strict=True)))
    return Value(raw, str(types.unliteral(numba_type)))


def routine(returns: str = "void") -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """Make a decorator that lets kernels call a function which emits vector code.

    Arrays arrive as `Pointer`s, numbers as `Value`s and named tuples as namespaces of those. A parameter
    annotated `int` must be given a constant, and arrives as one.

    Args:
        returns: Numba's name for the type of the result, such as "float32" or "boolean".
    """

    def decorate(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        parameters = list(inspect.signature(emit).parameters.values())

        def generate(
            context: BaseContext, ir_builder: ir.IRBuilder, signature: Signature, raws: Sequence[ir.Value]
        ) -> ir.Value:
            with _emitting(context, ir_builder):
                arguments = []
                for parameter, numba_type, raw in zip(parameters, signature.args, raws, strict=True):
                    if parameter.annotation is int:
                        arguments.append(numba_type.literal_value)
                    else:
                        arguments.append(_wrap(numba_type, raw))
                result = emit(*arguments)
            return context.get_dummy_value() if result is None else result.raw

        def declare(_: object, *numba_types: types.Type) -> tuple[Signature, Callable[..., ir.Value]] | None:
            for parameter, numba_type in zip(parameters, numba_types, strict=True):
                if parameter.annotation is int and not isinstance(numba_type, types.Literal):
                    return None  # Numba asks again, with the constants
            return getattr(types, returns)(*numba_types), generate

        typing_context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        vars(declare)["__signature__"] = inspect.Signature([typing_context, *parameters])
        declare.__name__ = emit.__name__
        intrinsic: Callable[..., Any] = extending.intrinsic(declare)
        return intrinsic

    return decorate
