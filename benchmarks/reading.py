"""A loop that only reads some arrays. No kernel that needs all of their bytes can be faster."""

from collections.abc import Callable, Sequence

import numba
import numpy as np

from bitwright.tensor.kernels.simd import CACHE_LINE, Pointer, Value, Variable, constant, routine, steps
from bitwright.tensor.kernels.threads import first_task, next_task, run

TASK_BYTES = 1 << 18
PREFETCH_BYTES = 1024
# How many places are read side by side. Which is best depends on the processor, so each is timed.
STREAM_COUNTS = (1, 4)


@routine("uint8")
def combine_lines(streams: int, data: Pointer, start: Value) -> Value:
    """Return the exclusive or of one task's bytes."""
    stream_bytes = TASK_BYTES // streams
    total = Variable(constant([0] * CACHE_LINE, "u1"))
    with steps(start, start + stream_bytes, CACHE_LINE) as offset:
        for stream in range(streams):
            line = data + offset + stream * stream_bytes
            (line + PREFETCH_BYTES).prefetch()
            total.value ^= line.load(CACHE_LINE)
    return total.value.fold(Value.__xor__)


def make_kernel(streams: int) -> Callable[..., None]:
    @numba.njit(nogil=True)
    def read(work, data, out):
        task = first_task(work)
        while task >= 0:
            out[task] = combine_lines(streams, data, task * TASK_BYTES)
            task = next_task(work)

    return read


KERNELS = [make_kernel(streams) for streams in STREAM_COUNTS]


def reading_jobs(arrays: Sequence[np.ndarray]) -> list[Callable[[], object]]:
    """Make a job for each way of reading a copy of the arrays' bytes, on the threads that kernels use."""
    tasks = round(sum(array.nbytes for array in arrays) / TASK_BYTES)
    padding = np.zeros(TASK_BYTES, np.uint8)
    joined = np.concatenate([*(array.reshape(-1).view(np.uint8) for array in arrays), padding])
    skipped = -joined.ctypes.data % CACHE_LINE
    data = joined[skipped : skipped + tasks * TASK_BYTES]
    out = np.empty(tasks, np.uint8)
    jobs = [lambda kernel=kernel: run(kernel, tasks, data, out) for kernel in KERNELS]
    for job in jobs:
        out[:] = 0
        job()
        assert np.array_equal(out, np.bitwise_xor.reduce(data.reshape(tasks, -1), axis=1))
    return jobs
