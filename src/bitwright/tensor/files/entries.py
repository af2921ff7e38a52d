"""What the readers and writers of tensor files share."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import Shape
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored

Tensor = Stored | np.ndarray
GgufFields = Mapping[bytes, bytes | memoryview]
"""A GGUF file's metadata: for each key, the bytes of its type and value."""
MOST_HEADER_BYTES = 100_000_000  # the limit of the safetensors package
_MOST_AXES = 32  # all that NumPy can broadcast
_MOST_ELEMENTS = 2**48  # more than an address space holds


@dataclass(frozen=True)
class Entry:
    """One tensor of a file, described before it is loaded.

    Attributes:
        shape: The shape of the tensor that `load` returns.
        dtype: The type of its values. For a quantized tensor, the type that they had before.
        load: Reads the tensor.
        scheme: Its scheme, or None for a plain array.
        original_shape: The shape that it had before, if it was flattened to a matrix for packing.
    """

    shape: Shape
    dtype: np.dtype
    load: Callable[[], Tensor]
    scheme: QuantScheme | None = None
    original_shape: Shape | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Entry":
        """Describe a tensor that is in memory already."""
        if isinstance(tensor, Stored):
            return Entry(tensor.shape, np.dtype(np.float32), lambda: tensor, tensor.scheme)
        return Entry(tensor.shape, tensor.dtype, tensor.view)

    @property
    def least_bytes(self) -> int:
        """The bytes that the values or codes take, without scales or padding."""
        bits = 8 * self.dtype.itemsize if self.scheme is None else self.scheme.stored_bits
        return math.prod(self.shape) * bits // 8


@dataclass(frozen=True)
class Archive:
    """An open tensor file.

    Attributes:
        entries: Its tensors by name, in the file's order.
        metadata: That of a safetensors file, without bitwright's own key.
        mapping: The file's memory map, if it has one.
        gguf_fields: The metadata of a GGUF file.
    """

    entries: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)
    mapping: mmap.mmap | None = None
    gguf_fields: GgufFields = field(default_factory=dict)

    def release(self) -> None:
        """Let go of the pages read so far. They come back from the file if they are touched again."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


class DamagedError(Exception):
    """A file breaks its format. `explaining_errors` adds the file's name."""


def require(condition: object, problem: str) -> None:
    """Raise a `DamagedError` that states the problem, unless the condition holds."""
    if not condition:
        raise DamagedError(problem)


@contextmanager
def explaining_errors(path: Path, format_name: str) -> Iterator[None]:
    """Turn damage and failures to read into an `InputError` that names the file."""
    try:
        yield
    except DamagedError as error:
        raise InputError(
            f"{path} is not a sound {format_name} file: {error}. Copy or export it again."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def checked_shape(lengths: object, name: str) -> Shape:
    """Return the shape that a file claims for a tensor, or raise a `DamagedError` if no array can have it."""
    problem = f"{name!r} has an impossible shape"
    if not isinstance(lengths, list | tuple):
        raise DamagedError(problem)
    require(len(lengths) <= _MOST_AXES, problem)
    require(all(type(length) is int and length >= 0 for length in lengths), problem)
    require(math.prod(max(length, 1) for length in lengths) <= _MOST_ELEMENTS, problem)
    return tuple(lengths)


def raw_bytes(array: np.ndarray) -> NDArray[np.uint8]:
    """Return an array's data in C order, little-endian and flat."""
    dtype = array.dtype
    if dtype.byteorder == ">":
        dtype = dtype.newbyteorder("<")
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)


def is_wide_float(dtype: np.dtype) -> bool:
    """Say whether a type is a float of 16 bits or more. A float of one byte is quantized already."""
    return dtype.name in ("float16", "bfloat16", "float32", "float64")
