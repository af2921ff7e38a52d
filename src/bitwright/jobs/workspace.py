"""The scratch folder that a job works in."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from bitwright.errors import BitwrightError, OutputError
from bitwright.graph.store import Store
from bitwright.threads import CORES, WORKERS

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def workspace() -> Iterator[Store]:
    """A store that is removed however the job ends."""
    import scipy.linalg  # noqa: F401 (loaded now, so that the limit below reaches its BLAS)

    try:
        # The job's own workers fill the cores, and BLAS threads on top of them would only spin.
        with tempfile.TemporaryDirectory(prefix="bitwright-") as folder, threadpool_limits(CORES // WORKERS):
            yield Store(Path(folder))
    except OSError as error:
        # NumPy reports a short write without a number.
        if isinstance(error, BitwrightError) or not (error.errno in _FULL or "requested and" in str(error)):
            raise
        raise OutputError(
            f"The disk under {tempfile.gettempdir()} is full. Free about five times the model's size, "
            "or point TMPDIR at a folder with room."
        ) from error
