"""From a metric's name, or none, to a metric fitted to the model's outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitwright.errors import InputError
from bitwright.metrics.audio import AudioMetric
from bitwright.metrics.base import Metric
from bitwright.metrics.classes import ClassMetric
from bitwright.metrics.ctc import CtcMetric
from bitwright.metrics.custom import CustomMetric, load_function
from bitwright.metrics.detection import DetectionMetric
from bitwright.metrics.embedding import EmbeddingMetric
from bitwright.metrics.error import ErrorMetric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.guess import guess
from bitwright.metrics.perplexity import PerplexityMetric
from bitwright.metrics.rank import RankMetric
from bitwright.records import Batch, Reading, Signature, Tensors

_METRICS: dict[str, Callable[[Evidence], Metric]] = {
    "class": ClassMetric,
    "embedding": EmbeddingMetric,
    "perplexity": PerplexityMetric,
    "error": ErrorMetric,
    "detection": DetectionMetric,
    "ctc": CtcMetric,
    "audio": AudioMetric,
    "rank": RankMetric,
}
NAMES = ("auto", *_METRICS)


def check_metric(metric: object) -> None:
    """Refuse an unknown metric before any model is loaded."""
    if not (callable(metric) or metric in NAMES or (isinstance(metric, str) and ".py:" in metric)):
        raise InputError(f"There is no metric {metric!r}. Use {', '.join(NAMES)} or FILE.py:FUNCTION.")


def choose_metric(
    metric: str | Callable[..., Any],
    signature: Signature,
    batches: Sequence[Batch],
    outputs: Sequence[Tensors],
    reading: Reading,
) -> Metric:
    """`outputs` are the float model's for the first few of `batches`."""
    check_metric(metric)
    evidence = Evidence(signature, list(batches[: len(outputs)]), list(outputs), reading)
    for name in evidence.floats:
        if any(array.size and np.isnan(array.max()) for array in evidence.all_of(name)):
            raise InputError(f"The float model's output {name!r} is NaN on this data. Check its range.")
    if callable(metric) or metric not in NAMES:
        return CustomMetric(metric if callable(metric) else load_function(metric), evidence)
    name, why = guess(evidence) if metric == "auto" else (metric, None)
    chosen = _METRICS[name](evidence)
    chosen.why = why or chosen.why
    return chosen
