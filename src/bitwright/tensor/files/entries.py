"""What the readers and writers of tensor files share."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.scheme import QuantScheme, Shape
from bitwright.tensor.stored import Stored

Tensor = Stored | NDArray[Any]
GgufFields = Mapping[bytes, bytes | memoryview]
"""A GGUF file's metadata: for each key, the bytes of its type and value."""
MOST_HEADER_BYTES = 100_000_000  # the limit of the safetensors package
_MOST_AXES = 32  # all that NumPy can broadcast
_MOST_ELEMENTS = 2**48  # more than an address space holds


@dataclass(frozen=True)
class Entry:
    """One tensor of a file, described before it is loaded."""

    shape: Shape
    dtype: np.dtype[Any]
    """For a quantized tensor, the type that it had before."""
    load: Callable[[], Tensor]
    scheme: QuantScheme | None = None
    original_shape: Shape | None = None
    """Set if the tensor was flattened to a matrix for packing."""

    @staticmethod
    def of(tensor: Tensor) -> "Entry":
        if isinstance(tensor, Stored):
            return Entry(tensor.shape, np.dtype(np.float32), lambda: tensor, tensor.scheme)
        return Entry(tensor.shape, tensor.dtype, tensor.view)

    @property
    def least_bytes(self) -> int:
        """Of the values or codes, without scales."""
        bits = self.scheme.stored_bits if self.scheme else 8 * self.dtype.itemsize
        return math.prod(self.shape) * bits // 8


@dataclass(frozen=True)
class Archive:
    entries: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)
    mapping: mmap.mmap | None = None
    gguf_fields: GgufFields = field(default_factory=dict)

    def release(self) -> None:
        """Let go of the pages read so far. They come back from the file if they are touched again."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


class DamagedError(Exception):
    """A file breaks its format. `reading` adds the file's name."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise DamagedError(problem)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise InputError(f"{path} is not a sound {kind} file: {error}. Copy or export it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def checked_shape(lengths: Any, name: str) -> Shape:
    whole = isinstance(lengths, list | tuple) and all(type(n) is int and n >= 0 for n in lengths)
    sound = whole and len(lengths) <= _MOST_AXES and math.prod(n or 1 for n in lengths) <= _MOST_ELEMENTS
    require(sound, f"{name!r} has an impossible shape")
    return tuple(lengths)


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """An array's data in C order, little-endian, flat."""
    little = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else None
    return np.ascontiguousarray(array, little).reshape(-1).view(np.uint8)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Of 16 bits or more: a float of one byte is quantized already."""
    return dtype.name in ("float16", "bfloat16", "float32", "float64")
