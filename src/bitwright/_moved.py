"""The modules that release 1's pickles name, which have since moved.

A public class now names itself `bitwright.X` or `bitwright.boost.X`, so this list does not grow with moves.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_PUBLIC = {
    "calibration": "stats",
    "numerics": "formats gguf_codecs gradients params qparams qtensor scheme strategy tensor_files",
    "pipeline": "analyze calibrate checkpoints compare inspect quantize result sources",
    "records": "plan",
}
# What public objects held, and their pickles name too.
_PRIVATE = {
    "QParamsArray": "tensor.qparams",
    "QuantStrategy": "tensor.strategy",
    "Source": "models.sources",
}


def _find(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module(f"bitwright.{_PRIVATE[name]}" if name in _PRIVATE else "bitwright"), name)


def register() -> None:
    for package, modules in _PUBLIC.items():
        for name in (f"bitwright.{package}.{module}" for module in modules.split()):
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name])["__getattr__"] = _find
    for name in ("bitwright.numerics", "bitwright.pipeline"):  # packages that are gone
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []
