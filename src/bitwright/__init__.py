"""Trade numeric precision for size and speed, and measure what the trade cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitwright._version import __version__ as __version__

if TYPE_CHECKING:
    from bitwright.errors import BitwrightError as BitwrightError
    from bitwright.errors import BitwrightWarning as BitwrightWarning
    from bitwright.errors import BudgetError as BudgetError
    from bitwright.errors import InputError as InputError
    from bitwright.errors import OutputError as OutputError

# The whole public surface, with each name's home. Names load on first use, so the import stays quick.
_HOMES = {
    "BitwrightError": "errors",
    "BitwrightWarning": "errors",
    "BudgetError": "errors",
    "InputError": "errors",
    "OutputError": "errors",
    "quantize": "pipeline.quantize",
    "analyze": "pipeline.analyze",
    "calibrate": "pipeline.calibrate",
    "compare": "pipeline.compare",
    "inspect": "pipeline.inspect",
    "Result": "pipeline.result",
    "Plan": "records.plan",
    "AnalysisConfig": "records.config",
    "EfficiencyWeights": "records.config",
    "NormalizationFactors": "records.config",
    "CalibStats": "calibration.stats",
    "Observer": "calibration.observer",
    "QuantizationParams": "numerics.params",
    "QuantizationType": "numerics.params",
    "NdArrayQTensor": "numerics.qtensor",
    "QParams": "numerics.qparams",
    "QuantScheme": "numerics.scheme",
    "GradientStats": "numerics.gradients",
    "pack": "pipeline.checkpoints",
    "unpack": "pipeline.checkpoints",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "boost":
        return import_module("bitwright.boost")
    if name not in _HOMES:
        raise AttributeError(f"module 'bitwright' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"bitwright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "boost"]
