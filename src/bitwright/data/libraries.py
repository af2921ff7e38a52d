"""Calls into the optional libraries that own a model's conventions: torch, transformers and timm."""

import importlib.util
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bitwright.support.errors import BitwrightError, InputError

INSTALL = "pip install 'bitwright[torch]'"
_CHATTY = ("torch", "onnxscript", "onnx_ir", "transformers", "timm", "sentence_transformers")
_ONE_AT_A_TIME = threading.RLock()  # torch traces through global state


def installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


@contextmanager
def quietly(failure: str, way_out: str) -> Iterator[ExitStack]:
    """These libraries log and warn a great deal, and raise whatever a model's code raises.

    Only they are hushed, so that other threads lose nothing. The stack puts back what the block changes.
    """
    try:
        with _ONE_AT_A_TIME, ExitStack() as restore, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="|".join(_CHATTY))
            warnings.simplefilter("ignore", FutureWarning)  # torch's are put down to Python's own modules
            for name in [*_CHATTY, *logging.root.manager.loggerDict]:  # torch gives many their own level
                if name.partition(".")[0] in _CHATTY:
                    logger = logging.getLogger(name)
                    restore.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL)
            yield restore
    except BitwrightError:
        raise
    except Exception as error:
        cause: BaseException = error.__cause__ or error
        reason = " ".join(str(cause).split())[:300]
        raise InputError(f"{failure} ({type(cause).__name__}: {reason}). {way_out}") from error
