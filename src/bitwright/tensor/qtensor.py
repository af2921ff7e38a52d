"""A quantized tensor that behaves as a NumPy array."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike, NDArray

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike
from bitwright.tensor import encoding, layout
from bitwright.tensor.arrays import Floats, Shape, frozen
from bitwright.tensor.checks import real_array
from bitwright.tensor.files.archive import load_quantized, write_archive
from bitwright.tensor.files.entries import Entry
from bitwright.tensor.formats import AccPrecision, Propagation, QuantStore
from bitwright.tensor.parts import checked_codes, checked_qparams
from bitwright.tensor.products.matmul import matmul
from bitwright.tensor.products.sums import narrow_mean, narrow_sum
from bitwright.tensor.qparams import QParams, QParamsArray
from bitwright.tensor.scheme import QuantScheme, as_scheme
from bitwright.tensor.stored import Stored
from bitwright.tensor.strategy import QuantStrategy

Axes = int | tuple[int, ...] | None
Activations = Literal["float", "int8"]
_PickledState = tuple[np.ndarray, QuantScheme, np.ndarray, np.ndarray | None, Shape]

# NumPy's functions that do not simply get the dequantized values.
_SHAPE_QUERIES = {np.shape, np.ndim, np.size}
_MOVES = {
    np.reshape, np.ravel, np.squeeze, np.expand_dims, np.flip, np.fliplr, np.flipud, np.rot90, np.roll,
    np.moveaxis, np.broadcast_to, np.tile, np.repeat, np.take_along_axis, np.diagonal,
}  # fmt: skip
_METHODS = {np.transpose, np.swapaxes, np.take, np.sum, np.mean}
_JOINS = {np.concatenate, np.stack, np.vstack, np.hstack, np.dstack}
_WRITERS = {np.copyto, np.put, np.place, np.putmask, np.put_along_axis, np.fill_diagonal}

_READ_ONLY = "A quantized tensor cannot be changed in place. Dequantize it, change that, and quantize again."
_MOST_VALUES_IN_REPR = 64
_log = logging.getLogger(__name__)


def _through_numpy(function: Callable[..., object]) -> Callable[..., Any]:
    """Make a method that passes the tensor to one of NumPy's functions."""

    def method(self: "NdArrayQTensor", *args: object, **kwargs: object) -> object:
        return function(self, *args, **kwargs)

    result = "The result is still quantized." if function in _MOVES else "It sees the dequantized values."
    method.__name__ = function.__name__
    method.__doc__ = f"Call `numpy.{function.__name__}` on this tensor. {result}"
    return method


class NdArrayQTensor(NDArrayOperatorsMixin):
    """A tensor of low-precision codes with a scale for each block, which behaves as a read-only NumPy array.

    Make one with `quantize` or `load`. The constructor is for parts that were made elsewhere.

    Indexing, reshaping and joining give a quantized tensor and lose nothing: blocks get finer where they
    must. Products never build the float matrix. Other operators, ufuncs and NumPy functions work on the
    dequantized values. If the scheme's `propagation` is `PROPAGATE`, the float results of operators, ufuncs,
    products, `sum` and `mean` are quantized again.

    Args:
        qtensor: The codes, laid out as the scheme stores them. They are copied.
        scheme: A scheme, or text such as "q4f,block=32".
        qparams: The scale and zero point of each block, in C order.
        shape: The tensor's shape. It is needed only for packed codes.

    Raises:
        InputError: The parts do not fit each other, or the scheme cannot hold a code or a scale.
    """

    __module__ = "bitwright"

    def __init__(
        self,
        qtensor: ArrayLike,
        scheme: QuantScheme | str,
        qparams: Sequence[QParams],
        shape: Sequence[int] | None = None,
    ) -> None:
        scheme = as_scheme(scheme)
        if shape is not None:
            shape = tuple(map(int, shape))
        elif scheme.store is QuantStore.U32:
            raise InputError("Packed codes do not show the tensor's shape. Pass shape too.")
        else:
            shape = real_array(qtensor, "The codes").shape
        scheme.check_rank(shape)
        codes = checked_codes(qtensor, scheme, shape)
        self._source = Stored(codes, scheme, checked_qparams(qparams, scheme, shape), shape)
        # A swap of the last two axes waits until its codes are needed, because products never need them.
        self._swapped = False
        self._swapped_source: Stored | None = None

    @classmethod
    def quantize(cls, x: ArrayLike, scheme: QuantScheme | str | None = None) -> "NdArrayQTensor":
        """Fit a scale to each block of an array, and encode it.

        Args:
            x: Real values of any shape and type. They are converted to float32 first.
            scheme: A scheme, or text such as "q4f,block=32". The default is int8 with one scale.

        Raises:
            InputError: The scheme is not valid for this shape, a value is not finite in float32, or a zero
                point is beyond 32 bits. The message gives the index.

        Warns:
            BitwrightWarning: Some scales do not fit a scale type that is narrower than float32.
        """
        return wrap(encoding.quantize(real_array(x, "The tensor"), as_scheme(scheme)))

    def dequantize(self) -> NDArray[np.float32]:
        """Return the values as a new float32 array, of this tensor's shape."""
        values = self._source.dequantize()
        return values.swapaxes(-1, -2) if self._swapped else values

    # Its parts and sizes

    @property
    def qtensor(self) -> np.ndarray:
        """The stored codes, read-only: in the tensor's shape, or as uint32 words along the last axis."""
        return unwrap(self).codes

    @property
    def scheme(self) -> QuantScheme:
        """How the tensor is quantized."""
        return unwrap(self).scheme

    @property
    def qparams(self) -> QParamsArray:
        """A `QParams` for each block. The arrays behind them are its `scales` and `zero_points`."""
        return unwrap(self).qparams

    @property
    def dtype(self) -> np.dtype[np.float32]:
        """The type of the values, float32. That of the codes is `qtensor.dtype`."""
        return np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        shape = self._source.shape
        if self._swapped:
            return (*shape[:-2], shape[-1], shape[-2])
        return shape

    @property
    def rank(self) -> int:
        """The number of axes. `ndim` is the same."""
        return len(self._source.shape)

    ndim = rank

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self._source.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the codes, scales and zero points take together."""
        return unwrap(self).nbytes

    def strategy(self) -> QuantStrategy:
        """Return the scheme and scales without the codes, to quantize other data of this shape."""
        return QuantStrategy(self.scheme, self.shape, self.qparams)

    @staticmethod
    def default_scheme() -> QuantScheme:
        """Return the scheme that `quantize` uses when it is given none."""
        return QuantScheme()

    def acc_precision(self) -> AccPrecision:
        """Return the type that this tensor's products and sums keep their running total in."""
        return self._source.scheme.acc_precision

    def propagation(self) -> Propagation:
        """Return whether the results of arithmetic on this tensor are quantized again."""
        return self._source.scheme.propagation

    # Files

    def save(self, path: PathLike) -> None:
        """Write a file that holds this tensor alone, under the name "tensor".

        Args:
            path: The file to write: GGUF if the name ends in .gguf, and else safetensors.

        Raises:
            InputError: The format cannot hold this scheme.
            OutputError: The file cannot be written.
        """
        write_archive(path, {"tensor": Entry.of(unwrap(self))}, metadata={})

    @staticmethod
    def load(path: PathLike, name: str | None = None) -> "NdArrayQTensor":
        """Open one quantized tensor of a safetensors or GGUF file. Safetensors are memory-mapped.

        Args:
            path: The file.
            name: The tensor. It may be left out if the file has only one that is quantized.

        Raises:
            InputError: The file is missing or damaged, or has no such tensor.
        """
        return wrap(load_quantized(path, name))

    # Products and sums

    def matmul(self, x: ArrayLike, activations: Activations = "float") -> Any:
        """Compute `self @ x` without building the float matrix.

        Args:
            x: The right operand, with shapes as in `numpy.matmul`. If it is quantized too, the smaller of
                the two is dequantized.
            activations: With "int8", `x` is first quantized in groups of 32 along the summed axis.

        Returns:
            A float32 array or scalar, or a quantized tensor if the scheme propagates.

        Raises:
            InputError: The shapes do not agree, or int8 activations are not finite.
        """
        return self._product(x, activations, self_first=True)

    def rmatmul(self, x: ArrayLike, activations: Activations = "float") -> Any:
        """Compute `x @ self`. The arguments, result and errors are those of `matmul`."""
        return self._product(x, activations, self_first=False)

    __matmul__ = matmul
    __rmatmul__ = rmatmul

    def _product(self, other: ArrayLike, activations: Activations, self_first: bool) -> object:
        if activations not in ("float", "int8"):
            raise InputError(f"activations is {activations!r}. Choose 'float' or 'int8'.")
        weights = self
        weights_first = self_first
        if isinstance(other, NdArrayQTensor) and other.size > self.size and activations == "float":
            weights = other
            weights_first = not self_first
            other = self
        product = matmul(
            weights._source,
            real_array(other, "The other operand"),
            swapped=weights._swapped,
            weights_first=weights_first,
            int8_activations=activations == "int8",
            precision=self.acc_precision(),
        )
        return self._propagated(product[()])

    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        initial: float = 0,
        where: bool | NDArray[np.bool_] = True,
    ) -> Any:
        """Add up the values, as `numpy.sum` does.

        Args:
            axis: The axes to sum over. The default is all.
            dtype: The type to add in. The default is `acc_precision()`.
            out: A plain array to write the result to.
            keepdims: Whether the summed axes stay, with length 1.
            initial: What each sum starts from.
            where: A mask of the values that count, which broadcasts to this tensor's shape.

        Returns:
            An array or scalar. It is quantized if the scheme propagates, unless `dtype` or `out` is given.
        """
        if self._adds_narrowly(dtype):
            axes = self._normalized_axes(axis)
            sums = narrow_sum(self.dequantize(), axes, self.acc_precision(), where, initial)
            return self._narrow_result(sums, axes, out, keepdims)
        result = _call(np.sum, self.dequantize(), axis, dtype, out, keepdims, initial, where)
        return self._propagated(result) if out is None and dtype is None else result

    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        *,
        where: bool | NDArray[np.bool_] = True,
    ) -> Any:
        """Average the values, as `numpy.mean` does. The arguments and result are those of `sum`."""
        if self._adds_narrowly(dtype):
            axes = self._normalized_axes(axis)
            means = narrow_mean(self.dequantize(), axes, self.acc_precision(), where)
            return self._narrow_result(means, axes, out, keepdims)
        result = _call(np.mean, self.dequantize(), axis, dtype, out, keepdims, where=where)
        return self._propagated(result) if out is None and dtype is None else result

    def _adds_narrowly(self, dtype: DTypeLike | None) -> bool:
        return self.acc_precision() is not AccPrecision.F32 and dtype is None and self.size > 0

    def _normalized_axes(self, axis: Axes) -> list[int]:
        if axis is None:
            return list(range(self.rank))
        return sorted(normalize_axis_tuple(axis, self.rank))

    def _narrow_result(
        self, result: Floats, axes: list[int], out: np.ndarray | None, keepdims: bool
    ) -> object:
        if keepdims:
            result = np.expand_dims(result, axes)
        if out is not None:
            return np.positive(result, out=out)
        return self._propagated(result[()])

    def _propagated(self, result: object) -> object:
        """Quantize a float result again, if the scheme asks for that."""
        scheme = self._source.scheme
        if scheme.propagation is Propagation.INHIBIT:
            return result
        if isinstance(result, tuple):
            return tuple(map(self._propagated, result))
        if not isinstance(result, np.ndarray | np.generic) or result.dtype.kind != "f":
            return result
        block = self.scheme.block
        if block is None or result.ndim == 0:
            return self.quantize(result, scheme.with_block(None))
        return self.quantize(result, scheme.with_block(block[-result.ndim :]))

    # Layout

    def reshape(self, *shape: int | Sequence[int], order: Literal["C", "F"] = "C") -> "NdArrayQTensor":
        """Return the same values in another shape, still quantized.

        Args:
            *shape: The new lengths, or one sequence of them. One may be -1.
            order: The order in which the values are read and placed, as in `numpy.reshape`.
        """
        return self._moved(lambda array: _call(array.reshape, *shape, order=order))

    def transpose(
        self, *order: int | Sequence[int] | None, axes: Sequence[int] | None = None
    ) -> "NdArrayQTensor":
        """Reorder the axes, with their blocks. `permute` is the same.

        Args:
            *order: The new order of the axes, or one sequence of them. By default they are reversed.
            axes: The same, as `numpy.transpose` names it.

        Raises:
            InputError: The order leaves out an axis.
        """
        given: Any = axes
        if order:
            given = order if len(order) > 1 else order[0]
        if given is None:
            new_order = tuple(reversed(range(self.rank)))
        else:
            new_order = normalize_axis_tuple(given, self.rank)
        if self.rank > 1 and new_order == _last_two_swapped(self.rank):
            return wrap(self._source, swapped=not self._swapped)
        if len(new_order) != self.rank:
            raise InputError(
                f"The axes {new_order} do not order a tensor of rank {self.rank}. Name each axis once."
            )
        return wrap(layout.permute(unwrap(self), new_order))

    permute = transpose

    def swapaxes(self, axis1: int, axis2: int) -> "NdArrayQTensor":
        """Exchange two axes, with their blocks."""
        first = normalize_axis_index(axis1, self.rank)
        second = normalize_axis_index(axis2, self.rank)
        order = list(range(self.rank))
        order[first] = second
        order[second] = first
        return self.transpose(order)

    @property
    def T(self) -> "NdArrayQTensor":
        """The tensor with its axes reversed. For a matrix, this costs nothing in a product."""
        return self.transpose()

    @property
    def mT(self) -> "NdArrayQTensor":
        """The tensor with its last two axes exchanged. This costs nothing in a product."""
        return self.swapaxes(-1, -2)

    def take(
        self, indices: ArrayLike, axis: int | None = None, mode: Literal["raise", "wrap", "clip"] = "raise"
    ) -> "NdArrayQTensor":
        """Pick values along an axis, as `numpy.take` does. The result is still quantized.

        Args:
            indices: Integers, of any shape.
            axis: The axis that they index. The default is the flattened tensor.
            mode: What an index out of range does.
        """
        if axis is None or mode != "raise":
            return self._moved(lambda array: array.take(np.asarray(indices, np.intp), axis, mode=mode))
        positions = np.asarray(indices)
        # An empty list arrives as floats, and only that may be cast from them.
        positions = positions.astype(np.intp, casting="same_kind" if positions.size else "unsafe")
        key: list[slice | np.ndarray] = [slice(None)] * normalize_axis_index(axis, self.rank)
        key.append(positions)
        return self[tuple(key)]

    def _moved(self, move: layout.Move) -> "NdArrayQTensor":
        return wrap(layout.rearrange(unwrap(self), move))

    def __getitem__(self, key: layout.Index) -> "NdArrayQTensor":
        """Index as NumPy does. The result is still quantized, and a single value is a tensor of rank 0."""
        return wrap(layout.select(unwrap(self), key))

    ravel = _through_numpy(np.ravel)
    flatten = ravel
    squeeze = _through_numpy(np.squeeze)
    flip = _through_numpy(np.flip)
    repeat = _through_numpy(np.repeat)
    broadcast_to = _through_numpy(np.broadcast_to)

    # The values

    dot = _through_numpy(np.dot)
    min = _through_numpy(np.min)
    max = _through_numpy(np.max)
    argmin = _through_numpy(np.argmin)
    argmax = _through_numpy(np.argmax)
    argsort = _through_numpy(np.argsort)
    prod = _through_numpy(np.prod)
    std = _through_numpy(np.std)
    var = _through_numpy(np.var)
    any = _through_numpy(np.any)
    all = _through_numpy(np.all)
    round = _through_numpy(np.round)
    nonzero = _through_numpy(np.nonzero)

    def clip(
        self, min: ArrayLike | None = None, max: ArrayLike | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the dequantized values limited to a range, as `numpy.clip` does."""
        return _call(np.clip, self, min, max, out=out)

    def astype(self, dtype: DTypeLike) -> np.ndarray:
        """Return the dequantized values as a plain array of this type."""
        return self.dequantize().astype(dtype, copy=False)

    def tolist(self) -> Any:
        """Return the dequantized values as nested lists, or as a float for rank 0."""
        return self.dequantize().tolist()

    def item(self) -> float:
        """Return the only value of a tensor of size 1."""
        return float(self.dequantize().item())

    def copy(self) -> "NdArrayQTensor":
        """Return a copy with its own memory, even if this tensor is mapped from a file."""
        stored = unwrap(self)
        return wrap(
            Stored(frozen(stored.codes.copy()), stored.scheme, stored.qparams.pick(np.copy), stored.shape)
        )

    # NumPy's protocols

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InputError("A quantized tensor has no float array to share. Allow a copy.")
        return self.astype(np.float32 if dtype is None else dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> object:
        targets = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(target, NdArrayQTensor) for target in targets):
            raise InputError(_READ_ONLY)
        if ufunc is np.matmul and method == "__call__" and set(kwargs) <= {"out"}:
            left, right = inputs
            product = self.matmul(right) if left is self else self.rmatmul(left)
            return np.positive(np.asarray(product), out=targets) if targets else product
        if ufunc is np.add and method == "reduce":
            kwargs.setdefault("axis", 0 if self.rank else None)
            kwargs["out"] = targets[0] if targets else None
            return self.sum(**kwargs)
        result = _call_dequantized(getattr(ufunc, method), inputs, kwargs)
        return result if targets else self._propagated(result)

    def __array_function__(
        self,
        function: Callable[..., np.ndarray],
        types: Collection[type],
        args: Sequence[Any],
        kwargs: Mapping[str, object],
    ) -> object:
        def call_on(first: object) -> np.ndarray:
            return function(first, *args[1:], **kwargs)

        if isinstance(kwargs.get("out"), NdArrayQTensor):
            raise InputError(_READ_ONLY)
        if args and args[0] is self:
            if function in _WRITERS:
                raise InputError(_READ_ONLY)
            if function in _SHAPE_QUERIES:
                return call_on(np.broadcast_to(0, self.shape))
            if function in _METHODS:
                return getattr(self, function.__name__)(*args[1:], **kwargs)
            if function in _MOVES:
                return self._moved(call_on)
        if (
            function is np.dot
            and len(args) == 2
            and not kwargs
            and all(np.ndim(arg) in (1, 2) for arg in args)
        ):
            return np.matmul(*args)
        if function in _JOINS and len(args) in (1, 2) and set(kwargs) <= {"axis"}:
            parts = [unwrap(part) for part in args[0] if isinstance(part, NdArrayQTensor)]
            if len(parts) == len(args[0]) and layout.can_join(parts):
                return wrap(layout.join(parts, call_on))
            _log.info("%s gives floats: its parts differ in format.", function.__name__)
        return _call_dequantized(function, args, kwargs)

    # Python's protocols

    def _not_in_place(self, other: object) -> Any:
        """Decline, so that `q += 1` makes a new value, as it does for a tuple."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _not_in_place
    __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _not_in_place

    def __eq__(self, other: object) -> Any:
        """Compare two quantized tensors as a whole, to one bool. With anything else, compare each value."""
        if not isinstance(other, NdArrayQTensor):
            return self.dequantize() == other
        if self.shape != other.shape or _fitted_scheme(self) != _fitted_scheme(other):
            return False
        if self.qparams != other.qparams:
            return False
        return np.array_equal(unwrap(self).to_bytes(), unwrap(other).to_bytes())

    def __ne__(self, other: object) -> Any:
        if isinstance(other, NdArrayQTensor):
            return not self == other
        return self.dequantize() != other

    def __len__(self) -> int:
        if not self.rank:
            raise TypeError("A tensor of rank 0 has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["NdArrayQTensor"]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: ArrayLike) -> bool:
        return np.asarray(value) in self.dequantize()

    def __bool__(self) -> bool:
        return bool(self.dequantize())

    __float__ = item

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> float:
        return round(self.item(), ndigits)

    def __format__(self, spec: str) -> str:
        """Format a single element, such as `q[0, 0]`, as the number that it is."""
        if not spec:
            return str(self)
        return format(self.dequantize()[()], spec)

    def __str__(self) -> str:
        return repr(self) if self.rank else str(self.dequantize())

    def __repr__(self) -> str:
        opening = "NdArrayQTensor("
        details = f"shape={self.shape}, scheme='{self.scheme}', nbytes={self.nbytes}"
        if self.size > _MOST_VALUES_IN_REPR:
            return f"{opening}{details})"
        values = np.array2string(self.dequantize(), separator=", ", prefix=opening)
        return f"{opening}{values}, {details})"

    def __getstate__(self) -> _PickledState:
        """Hold arrays and public classes only, so that pickles outlive the layout of this package."""
        return self.qtensor, self.scheme, self.qparams.scales, self.qparams.zero_points, self.shape

    def __setstate__(self, state: _PickledState) -> None:
        codes, scheme, scales, zero_points, shape = state
        NdArrayQTensor.__init__(self, codes, scheme, QParamsArray(scales, zero_points), shape)


def wrap(source: Stored, swapped: bool = False) -> NdArrayQTensor:
    """Make a tensor from parts that are known to be sound. If `swapped`, its last two axes are exchanged."""
    tensor = object.__new__(NdArrayQTensor)
    tensor._source = source
    tensor._swapped = swapped
    tensor._swapped_source = None
    return tensor


def unwrap(tensor: NdArrayQTensor) -> Stored:
    """Return a tensor's parts, after carrying out a swap of its axes that was waiting."""
    if not tensor._swapped:
        return tensor._source
    if tensor._swapped_source is None:
        tensor._swapped_source = layout.permute(tensor._source, _last_two_swapped(tensor.rank))
    return tensor._swapped_source


def _last_two_swapped(rank: int) -> Shape:
    return (*range(rank - 2), rank - 1, rank - 2)


def _fitted_scheme(tensor: NdArrayQTensor) -> QuantScheme:
    """Return the scheme with its block spelt out for this shape, so that equal blocks compare equal."""
    return tensor.scheme.with_block(tensor.scheme.block_shape(tensor.shape))


def _call(function: Callable[..., np.ndarray], *args: object, **kwargs: object) -> np.ndarray:
    """Pass a user's options on to NumPy, whose stubs take each option's types only one at a time."""
    return function(*args, **kwargs)


def _dequantized(argument: object) -> object:
    """Replace each quantized tensor in an argument, which may be a nest of containers, with its values."""
    if isinstance(argument, NdArrayQTensor):
        return argument.dequantize()
    if isinstance(argument, list):
        return [_dequantized(item) for item in argument]
    if isinstance(argument, tuple):
        return tuple(_dequantized(item) for item in argument)
    if isinstance(argument, dict):
        return {name: _dequantized(item) for name, item in argument.items()}
    return argument


def _call_dequantized(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    plain_args = [_dequantized(argument) for argument in args]
    plain_kwargs = {name: _dequantized(argument) for name, argument in kwargs.items()}
    return function(*plain_args, **plain_kwargs)
