"""A scratch folder that holds large tensors, so that a graph stays light whatever its weights weigh."""

import ctypes
import gc
import itertools
import math
import sys
import threading
from pathlib import Path

import numpy as np
import onnx_ir as ir

from bitwright.records.batch import Array

INLINE_BYTES = 16 << 10
_FILE = "weights.bin"
_PAGE = 4096
_WORTH_RELEASING = 50_000_000


class Store:
    """Tensors are appended to one file, which graphs in the same folder name as external data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self.frugal = False
        """Set for a model so large that even its quantized weights should wait here, and not in graphs."""

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def put_bytes(self, raw: bytes | memoryview, dtype: ir.DataType, shape: ir.Shape) -> ir.ExternalTensor:
        with self._lock, (self.folder / _FILE).open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            offset = file.tell()
            length = file.write(raw)
        return ir.ExternalTensor(_FILE, offset, length, dtype, shape=shape, name="", base_dir=self.folder)

    def put(self, array: Array) -> ir.TensorProtocol:
        tensor = ir.Tensor(np.asarray(array, order="C"))
        if array.nbytes < INLINE_BYTES:
            return tensor
        return self.put_bytes(tensor.tobytes(), tensor.dtype, tensor.shape)

    def release_memory(self) -> None:
        """Edited graphs are cycles that hold their weights, and glibc keeps what each thread has freed."""
        weights = self.folder / _FILE
        if weights.exists() and weights.stat().st_size > _WORTH_RELEASING:
            gc.collect()
            if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
                trim(0)

    def read_bytes(self, offset: int, length: int) -> bytes:
        with (self.folder / _FILE).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def read(self, tensor: ir.TensorProtocol) -> Array:
        """A copy, not a mapping, so that the memory is free again once the caller is done."""
        if not isinstance(tensor, ir.ExternalTensor):
            return np.asarray(tensor.numpy())
        shape = tensor.shape.numpy()
        flat = np.fromfile(
            self.folder / _FILE, tensor.dtype.numpy(), math.prod(shape), offset=tensor.offset or 0
        )
        return flat.reshape(shape)
