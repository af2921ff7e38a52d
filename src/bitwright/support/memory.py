"""Gives freed memory back to the system between the steps of a job."""

import ctypes
import gc
import sys

from bitwright.support.scratch import Scratch

_WORTH_RELEASING = 50_000_000  # bytes of weights: with fewer, collecting takes longer than it is worth


def release_memory(scratch: Scratch) -> None:
    """Collect edited graphs, which are cycles that hold their weights, and have glibc return what is free."""
    if scratch.tensor_bytes <= _WORTH_RELEASING:
        return
    gc.collect()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
