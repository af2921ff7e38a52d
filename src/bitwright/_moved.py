"""Lets the pickles of release 1 load, which name modules that have since moved.

A public class now names itself `bitwright.X` or `bitwright.boost.X`, so this list does not grow with moves.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

_OLD_PACKAGES = ("numerics", "pipeline")
_OLD_MODULES = {
    "": "errors",
    "calibration.": "stats",
    "numerics.": "formats gguf_codecs gradients params qparams qtensor scheme strategy tensor_files",
    "pipeline.": "analyze calibrate checkpoints compare inspect quantize result sources",
    "records.": "plan reading",
}
# Private classes that public objects held, by their modules of today.
_PRIVATE = {"QParamsArray": "bitwright.tensor.qparams", "QuantStrategy": "bitwright.tensor.strategy"}
# Those that a `Result` held. They load as plain fields, from which it takes what it needs.
_FIELDS_ONLY = ("Source", "Reading")


def _find(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _FIELDS_ONLY:
        return SimpleNamespace
    return getattr(import_module(_PRIVATE.get(name, "bitwright")), name)


def _add_module(name: str) -> ModuleType:
    module = ModuleType(f"bitwright.{name}")
    sys.modules[module.__name__] = module
    return module


def register() -> None:
    """Make each old module importable, with every name that it had."""
    for package, modules in _OLD_MODULES.items():
        for module in modules.split():
            vars(_add_module(package + module))["__getattr__"] = _find
    for package in _OLD_PACKAGES:
        _add_module(package).__path__ = []
