"""The file that holds what each kind of work costs on one machine."""

import json
import math
from pathlib import Path

from bitwright.backends.base import Backend
from bitwright.backends.cost_model import PROCESSORS, TIMED, Processor, processor_class
from bitwright.records import Settings
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

FORMAT = "bitwright-processor"
VERSION = 1
_MOST_BYTES = 1 << 20
_WAY_OUT = "Make one with `bitwright tune`."


def as_content(processor: Processor) -> dict[str, object]:
    """Return what the file must hold of fitted costs."""
    nanoseconds = dict(processor.nanoseconds)
    return {"format": FORMAT, "version": VERSION, "class": processor.name, "nanoseconds": nanoseconds}


def names_a_class(tune_for: object) -> bool:
    """Tell whether the option `tune_for` is a class of processor, or left out, and so is not a file."""
    return tune_for is None or any(tune_for == processor.name for processor in PROCESSORS)


def read_costs(given: PathLike) -> Processor:
    """Read a file that `tune` wrote.

    Raises:
        InputError: If there is no such file, or it holds anything else.
    """
    path = Path(given)
    content = _read_json(path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{path} does not hold a processor's costs. {_WAY_OUT}")
    if content.get("version") != VERSION:
        raise InputError(
            f"{path} has version {content.get('version')!r}, and this release reads {VERSION}. "
            "Upgrade bitwright, or run `bitwright tune` again."
        )
    name = content.get("class")
    if name is None or not names_a_class(name):
        raise InputError(f"{path} names no known class of processor. {_WAY_OUT}")
    prices = content.get("nanoseconds")
    nanoseconds = {}
    for kind in processor_class(name).nanoseconds:
        price = prices.get(kind) if isinstance(prices, dict) else None
        if not isinstance(price, int | float) or not 0 < price < math.inf:
            raise InputError(f"{path} has no positive cost for {kind!r}. {_WAY_OUT}")
        nanoseconds[kind] = float(price)
    return Processor(name, TIMED, nanoseconds)


def _read_json(path: Path) -> object:
    try:
        if not path.is_file():
            names = ", ".join(processor.name for processor in PROCESSORS)
            raise InputError(
                f"tune_for is {str(path)!r}. Use one of: {names}; or a file that `bitwright tune` wrote."
            )
        return json.loads(path.read_bytes()) if path.stat().st_size <= _MOST_BYTES else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except InputError:
        raise
    except (ValueError, RecursionError):
        return None


def processor_of(backend: Backend, settings: Settings) -> Processor:
    """Return the costs that a job goes by: those of the user's file, or else of a class."""
    if settings.tune_for and settings.timed_costs:
        return Processor(settings.tune_for, TIMED, dict(settings.timed_costs))
    return backend.cost_model(settings.tune_for)
