"""Calls into the optional libraries that own a model's conventions: torch, transformers and timm."""

import importlib.util
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bitwright.support.errors import BitwrightError, InputError

INSTALL = "pip install 'bitwright[torch]'"
INSTALL_MEDIA = "pip install 'bitwright[media]'"
_CHATTY_PACKAGES = (
    "torch",
    "onnxscript",
    "onnx_ir",
    "transformers",
    "timm",
    "sentence_transformers",
    "piper",
    "kokoro_onnx",
    "phonemizer",
)
_ONE_AT_A_TIME = threading.RLock()  # torch traces through global state
_MOST_REASON_CHARACTERS = 300  # of a library's message, which can run to pages


def installed(*packages: str) -> bool:
    """Tell whether all these packages can be imported, without importing them."""
    return all(importlib.util.find_spec(package) for package in packages)


def _silence_loggers(restore: ExitStack) -> None:
    # torch gives many of its loggers a level of their own, so the top ones are not enough.
    for name in [*_CHATTY_PACKAGES, *logging.root.manager.loggerDict]:
        package = name.partition(".")[0]
        if package in _CHATTY_PACKAGES:
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)


@contextmanager
def quietly(failure: str, way_out: str) -> Iterator[ExitStack]:
    """Run a block that calls these libraries, with their logs and warnings silenced.

    Only they are silenced, so that other threads lose nothing.

    Args:
        failure: How the error message begins if the block fails, without a full stop.
        way_out: The sentence that ends that message.

    Yields:
        A stack on which the block can register how to put back what it changes.

    Raises:
        InputError: In place of any error but bitwright's own, since a model's code may raise anything.
    """
    try:
        with _ONE_AT_A_TIME, ExitStack() as restore, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="|".join(_CHATTY_PACKAGES))
            warnings.simplefilter("ignore", FutureWarning)  # torch's are put down to Python's own modules
            _silence_loggers(restore)
            yield restore
    except BitwrightError:
        raise
    except Exception as error:
        cause: BaseException = error.__cause__ or error
        reason = " ".join(str(cause).split())[:_MOST_REASON_CHARACTERS]
        raise InputError(f"{failure} ({type(cause).__name__}: {reason}). {way_out}") from error
