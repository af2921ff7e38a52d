"""A quantized tensor that behaves as a NumPy array."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, NDArray

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike
from bitwright.tensor import layout, products, stored
from bitwright.tensor.checks import real_array
from bitwright.tensor.files.archive import load_quantized, write_archive
from bitwright.tensor.files.entries import Entry
from bitwright.tensor.formats import AccPrecision, Propagation, QuantStore
from bitwright.tensor.matmul import matmul
from bitwright.tensor.qparams import QParams, QParamsArray, frozen
from bitwright.tensor.scheme import QuantScheme, Shape, as_scheme
from bitwright.tensor.stored import Stored
from bitwright.tensor.strategy import QuantStrategy, checked_codes, checked_qparams

_MOVES = {
    np.reshape, np.ravel, np.squeeze, np.expand_dims, np.flip, np.fliplr, np.flipud, np.rot90, np.roll,
    np.moveaxis, np.broadcast_to, np.tile, np.repeat, np.take_along_axis, np.diagonal,
}  # fmt: skip
_METHODS = {np.transpose, np.swapaxes, np.take, np.sum, np.mean}
_JOINS = {np.concatenate, np.stack, np.vstack, np.hstack, np.dstack}
_WRITERS = {np.copyto, np.put, np.place, np.putmask, np.put_along_axis, np.fill_diagonal}
_READ_ONLY = "A quantized tensor cannot be changed in place. Dequantize it, change that, and quantize again."


def _through_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "NdArrayQTensor", *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = function.__name__, f"As `numpy.{function.__name__}`."
    return method


class NdArrayQTensor(NDArrayOperatorsMixin):
    """Codes, their scheme and a `QParams` for each block. Make one with `quantize`.

    The constructor takes parts from elsewhere. Packed codes need the tensor's `shape` too.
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
        if shape is None and scheme.store is QuantStore.U32:
            raise InputError("Packed codes do not show the tensor's shape. Pass shape too.")
        lengths = real_array(qtensor, "The codes").shape if shape is None else tuple(map(int, shape))
        scheme.check_rank(lengths)
        codes = checked_codes(qtensor, scheme, lengths)
        self._source = Stored(codes, scheme, checked_qparams(qparams, scheme, lengths), lengths)
        # A transpose waits until its codes are needed, because products never need them.
        self._swapped = False
        self._settled: Stored | None = None

    @classmethod
    def quantize(cls, x: ArrayLike, scheme: QuantScheme | str | None = None) -> "NdArrayQTensor":
        """Fit scales to `x` and encode it. NaN and infinity raise an error that gives the index."""
        return wrap(stored.quantize(real_array(x, "The tensor"), as_scheme(scheme)))

    def dequantize(self) -> NDArray[np.float32]:
        values = self._source.dequantize()
        return values.swapaxes(-1, -2) if self._swapped else values

    @property
    def qtensor(self) -> NDArray[Any]:
        """The stored codes, read-only."""
        return unwrap(self).codes

    @property
    def scheme(self) -> QuantScheme:
        return unwrap(self).scheme

    @property
    def qparams(self) -> QParamsArray:
        return unwrap(self).qparams

    @property
    def dtype(self) -> np.dtype[np.float32]:
        """The type of the values. That of the codes is `qtensor.dtype`."""
        return np.dtype(np.float32)

    @property
    def shape(self) -> Shape:
        shape = self._source.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._swapped else shape

    @property
    def rank(self) -> int:
        return len(self._source.shape)

    ndim = rank

    @property
    def size(self) -> int:
        return math.prod(self._source.shape)

    @property
    def nbytes(self) -> int:
        """Of the codes, scales and zero points together."""
        return unwrap(self).nbytes

    def strategy(self) -> QuantStrategy:
        return QuantStrategy(self.scheme, self.shape, self.qparams)

    @staticmethod
    def default_scheme() -> QuantScheme:
        return QuantScheme()

    def acc_precision(self) -> AccPrecision:
        return self._source.scheme.acc_precision

    def propagation(self) -> Propagation:
        return self._source.scheme.propagation

    def save(self, path: PathLike) -> None:
        """Write a file of one tensor, as `save_tensors` does."""
        write_archive(path, {"tensor": Entry.of(unwrap(self))}, {})

    @staticmethod
    def load(path: PathLike, name: str | None = None) -> "NdArrayQTensor":
        """Open a file's only quantized tensor, or the one named. Safetensors are memory-mapped."""
        return wrap(load_quantized(path, name))

    def matmul(self, x: ArrayLike, activations: Literal["float", "int8"] = "float") -> Any:
        """`self @ x`. With "int8", `x` is first quantized in groups of 32 along the summed axis."""
        return self._product(x, True, activations)

    def rmatmul(self, x: ArrayLike, activations: Literal["float", "int8"] = "float") -> Any:
        """`x @ self`."""
        return self._product(x, False, activations)

    __matmul__ = matmul
    __rmatmul__ = rmatmul

    def _product(self, x: Any, on_left: bool, activations: str) -> Any:
        if activations not in ("float", "int8"):
            raise InputError(f"activations is {activations!r}. Choose 'float' or 'int8'.")
        integer, packed = activations == "int8", self
        if isinstance(x, NdArrayQTensor) and x.size > self.size and not integer:
            packed, x, on_left = x, self, not on_left
        other = real_array(x, "The other operand")
        return self._result(
            matmul(packed._source, packed._swapped, other, on_left, integer, self.acc_precision())[()]
        )

    def sum(
        self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As `numpy.sum`, in `acc_precision()` unless a `dtype` is given."""
        return self._reduce(np.sum, axis, dtype, out, keepdims, more)

    def mean(
        self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        return self._reduce(np.mean, axis, dtype, out, keepdims, more)

    def _reduce(self, function: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, more: Any) -> Any:
        values, precision = self.dequantize(), self.acc_precision()
        if precision is AccPrecision.F32 or dtype is not None or not values.size:
            result = function(values, axis, dtype, out, keepdims, **more)
            return self._result(result) if out is None and dtype is None else result
        axes = normalize_axis_tuple(range(self.rank) if axis is None else axis, self.rank)
        result = products.narrow_reduce(values, sorted(axes), precision, function is np.mean, **more)
        result = np.expand_dims(result, axes) if keepdims else result
        return self._result(result[()]) if out is None else np.positive(result, out=out)

    def _result(self, value: Any) -> Any:
        scheme = self._source.scheme
        if scheme.propagation is Propagation.INHIBIT:
            return value
        if isinstance(value, tuple):
            return tuple(map(self._result, value))
        if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind != "f":
            return value
        block = self.scheme.block if self._swapped else scheme.block
        return self.quantize(value, scheme.with_block(block[-value.ndim :] if block and value.ndim else None))

    def reshape(self, *shape: Any, order: Literal["C", "F"] = "C") -> "NdArrayQTensor":
        return self._moved(lambda array: array.reshape(*shape, order=order))

    def transpose(self, *order: Any, axes: Any = None) -> "NdArrayQTensor":
        if order:
            axes = order if len(order) > 1 else order[0]
        wanted = tuple(range(self.rank))[::-1] if axes is None else normalize_axis_tuple(axes, self.rank)
        if self.rank > 1 and wanted == _last_two_swapped(self.rank):
            return wrap(self._source, not self._swapped)
        if len(wanted) != self.rank:
            raise InputError(
                f"The axes {wanted} do not order a tensor of rank {self.rank}. Name each axis once."
            )
        return wrap(layout.permute(unwrap(self), wanted))

    permute = transpose

    def swapaxes(self, axis1: int, axis2: int) -> "NdArrayQTensor":
        order = list(range(self.rank))
        first, second = (normalize_axis_index(axis, self.rank) for axis in (axis1, axis2))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self) -> "NdArrayQTensor":
        return self.transpose()

    @property
    def mT(self) -> "NdArrayQTensor":
        return self.swapaxes(-1, -2)

    def take(self, indices: ArrayLike, axis: int | None = None, mode: Any = "raise") -> "NdArrayQTensor":
        if axis is None or mode != "raise":
            return self._moved(lambda array: array.take(np.asarray(indices, np.intp), axis, mode=mode))
        chosen = np.asarray(indices).astype(np.intp, casting="same_kind" if np.size(indices) else "unsafe")
        before = (slice(None),) * normalize_axis_index(axis, self.rank)
        return self[(*before, chosen) if before else chosen]

    def _moved(self, move: layout.Move) -> "NdArrayQTensor":
        return wrap(layout.rearrange(unwrap(self), move))

    def __getitem__(self, key: Any) -> "NdArrayQTensor":
        return wrap(layout.select(unwrap(self), key))

    ravel = flatten = _through_numpy(np.ravel)
    squeeze, flip, repeat = _through_numpy(np.squeeze), _through_numpy(np.flip), _through_numpy(np.repeat)
    broadcast_to, dot = _through_numpy(np.broadcast_to), _through_numpy(np.dot)
    min, max = _through_numpy(np.min), _through_numpy(np.max)
    argmin, argmax = _through_numpy(np.argmin), _through_numpy(np.argmax)
    prod, std, var = _through_numpy(np.prod), _through_numpy(np.std), _through_numpy(np.var)
    any, all, argsort = _through_numpy(np.any), _through_numpy(np.all), _through_numpy(np.argsort)
    round, nonzero = _through_numpy(np.round), _through_numpy(np.nonzero)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """As `numpy.clip`."""
        return np.clip(self, min, max, out=out)

    def astype(self, dtype: Any) -> NDArray[Any]:
        return self.dequantize().astype(dtype, copy=False)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def item(self) -> float:
        return float(self.dequantize().item())

    __float__ = item

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> float:
        return round(self.item(), ndigits)

    def __format__(self, spec: str) -> str:
        """A single element, such as `q[0, 0]`, formats as the number that it is."""
        return format(self.dequantize()[()], spec) if spec else str(self)

    def __str__(self) -> str:
        return repr(self) if self.rank else str(self.dequantize())

    def copy(self) -> "NdArrayQTensor":
        """A copy with its own memory, even if this one is mapped from a file."""
        own = unwrap(self)
        return wrap(Stored(frozen(own.codes.copy()), own.scheme, own.qparams.pick(np.copy), own.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InputError("A quantized tensor has no float array to share. Allow a copy.")
        return self.astype(dtype or np.float32)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        targets = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(target, NdArrayQTensor) for target in targets):
            raise InputError(_READ_ONLY)
        if ufunc is np.matmul and method == "__call__" and set(kwargs) <= {"out"}:
            result = self.matmul(inputs[1]) if inputs[0] is self else self.rmatmul(inputs[0])
            return np.positive(np.asarray(result), **kwargs) if kwargs else result
        if ufunc is np.add and method == "reduce":
            return self.sum(**{"axis": 0 if self.rank else None, **kwargs, "out": (*targets, None)[0]})
        result = getattr(ufunc, method)(*_floats(inputs), **_floats(kwargs))
        return result if targets else self._result(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else None
        if isinstance(kwargs.get("out"), NdArrayQTensor) or (function in _WRITERS and first is self):
            raise InputError(_READ_ONLY)
        if first is self and function in (np.shape, np.ndim, np.size):
            return function(np.broadcast_to(0, self.shape), *args[1:], **kwargs)
        if first is self and function in _METHODS:
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        if first is self and function in _MOVES:
            return self._moved(lambda array: function(array, *args[1:], **kwargs))
        if function is np.dot and len(args) == 2 and not kwargs and all(0 < np.ndim(a) < 3 for a in args):
            return np.matmul(*args)
        if function in _JOINS and args and len(args) < 3 and set(kwargs) <= {"axis"}:
            parts = [unwrap(part) for part in args[0] if isinstance(part, NdArrayQTensor)]
            if len(parts) == len(args[0]) and layout.can_join(parts):
                return wrap(layout.join(parts, lambda arrays: function(arrays, *args[1:], **kwargs)))
            logging.getLogger(__name__).info(
                "%s gives floats: its parts differ in format.", function.__name__
            )
        return function(*_floats(args), **_floats(kwargs))

    def _rebind(self, other: Any) -> Any:
        """`q += 1` makes a new value, as it does for a tuple."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = (
        _rebind
    )

    def __eq__(self, other: object) -> Any:
        """Two quantized tensors are equal or not as a whole. With anything else, each value is compared."""
        if not isinstance(other, NdArrayQTensor):
            return self.dequantize() == other
        a, b = (t.scheme.with_block(t.scheme.block_shape(t.shape)) for t in (self, other))
        if (a, self.shape, self.qparams) != (b, other.shape, other.qparams):
            return False
        return np.array_equal(unwrap(self).to_bytes(), unwrap(other).to_bytes())

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, NdArrayQTensor) else self.dequantize() != other

    def __len__(self) -> int:
        if not self.rank:
            raise TypeError("A tensor of rank 0 has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["NdArrayQTensor"]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return np.asarray(value) in self.dequantize()

    def __bool__(self) -> bool:
        return bool(self.dequantize())

    def __getstate__(self) -> tuple[Any, ...]:
        """Arrays and public classes only, so that pickles outlive the layout of this package."""
        return self.qtensor, self.scheme, self.qparams.scales, self.qparams.zero_points, self.shape

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        codes, scheme, scales, zero_points, shape = state
        NdArrayQTensor.__init__(self, codes, scheme, QParamsArray(scales, zero_points), shape)

    def __repr__(self) -> str:
        details = f"shape={self.shape}, scheme='{self.scheme}', nbytes={self.nbytes}"
        if self.size <= 64:
            details = f"{np.array2string(self.dequantize(), separator=', ', prefix=' ' * 15)}, {details}"
        return f"NdArrayQTensor({details})"


def wrap(source: Stored, swapped: bool = False) -> NdArrayQTensor:
    """A tensor around parts that are known to be sound."""
    tensor = object.__new__(NdArrayQTensor)
    tensor._source, tensor._swapped, tensor._settled = source, swapped, None
    return tensor


def unwrap(tensor: NdArrayQTensor) -> Stored:
    if not tensor._swapped:
        return tensor._source
    if tensor._settled is None:
        tensor._settled = layout.permute(tensor._source, _last_two_swapped(tensor.rank))
    return tensor._settled


def _last_two_swapped(rank: int) -> Shape:
    return (*range(rank - 2), rank - 1, rank - 2)


def _floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _floats(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_floats, value))
    return value.dequantize() if isinstance(value, NdArrayQTensor) else value
