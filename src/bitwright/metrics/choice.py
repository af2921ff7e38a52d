"""From a metric's name, or none, to a metric fitted to the model's outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitwright.errors import InputError
from bitwright.metrics.audio import AudioMetric
from bitwright.metrics.base import Metric
from bitwright.metrics.boxes import find_layout
from bitwright.metrics.classes import ClassMetric
from bitwright.metrics.ctc import CtcMetric
from bitwright.metrics.custom import CustomMetric, load_function
from bitwright.metrics.detection import DetectionMetric
from bitwright.metrics.embedding import EmbeddingMetric
from bitwright.metrics.error import ErrorMetric
from bitwright.metrics.evidence import Evidence, says
from bitwright.metrics.guess import CLASS_WORDS, EMBEDDING_WORDS, guess
from bitwright.metrics.perplexity import PerplexityMetric
from bitwright.metrics.rank import RankMetric
from bitwright.records.batch import Batch, Tensors
from bitwright.records.reading import Reading
from bitwright.records.signature import Signature


def _class(seen: Evidence) -> Metric:
    spans = [name for name in seen.floats if says(name, "start_logit", "end_logit")]
    return ClassMetric(spans or [seen.pick("class", range(6), *CLASS_WORDS)], seen.outputs)


def _embedding(seen: Evidence) -> Metric:
    pooled = seen.reading.pooling and any(array.ndim == 3 for array in seen.floats.values())
    ready = any(says(name, "sentence_embedding") for name in seen.floats)
    name = seen.pick("embedding", (3,) if pooled and not ready else (1, 2, 3, 4), *EMBEDDING_WORDS)
    return EmbeddingMetric(name, seen.reading.pooling or "mean")


def _detection(seen: Evidence) -> Metric:
    layout = find_layout(seen)
    if layout is None:
        raise seen.unfit("detection", "boxes of four coordinates with their scores")
    return DetectionMetric(layout)


def _ctc(seen: Evidence) -> Metric:
    name = seen.pick("ctc", (2, 3), *CLASS_WORDS)
    return CtcMetric(name, seen.batches, seen.all_of(name), seen.reading.blank)


def _rank(seen: Evidence) -> Metric:
    name = seen.pick("rank", (1, 2), "logit", "score")
    return RankMetric(name, seen.all_of(name))


_BUILDERS: dict[str, Callable[[Evidence], Metric]] = {
    "class": _class,
    "embedding": _embedding,
    "perplexity": lambda seen: PerplexityMetric(seen.pick("perplexity", (2, 3), "logit"), seen.tokens),
    "error": lambda seen: ErrorMetric(seen.signature, seen.tensors, seen.batches, seen.outputs),
    "detection": _detection,
    "ctc": _ctc,
    "audio": lambda seen: AudioMetric([seen.pick("audio", (1, 2, 3, 4), "audio", "wav")]),
    "rank": _rank,
}
NAMES = ("auto", *_BUILDERS)


def check_metric(metric: object) -> None:
    """Refuse an unknown metric before any model is loaded."""
    if callable(metric) or metric in NAMES:
        return
    if not isinstance(metric, str) or ".py:" not in metric:
        raise InputError(
            f"There is no metric {metric!r}. Use one of {', '.join(NAMES)}, or FILE.py:FUNCTION."
        )


def choose_metric(
    metric: str | Callable[..., Any],
    signature: Signature,
    batches: Sequence[Batch],
    outputs: Sequence[Tensors],
    reading: Reading,
) -> Metric:
    """`outputs` are the float model's for the first few of `batches`."""
    check_metric(metric)
    seen = Evidence(signature, list(batches[: len(outputs)]), list(outputs), reading)
    for name in seen.floats:
        if any(array.size and np.isnan(array.max()) for array in seen.all_of(name)):
            raise InputError(
                f"The float model's output {name!r} is NaN on this data. Check the data's range."
            )
    if callable(metric) or metric not in NAMES:
        function = metric if callable(metric) else load_function(metric)
        guide = ErrorMetric(signature, seen.scored, seen.batches, seen.outputs)
        return CustomMetric(function, guide, seen.batches[0], seen.outputs[0])
    name, why = guess(seen) if metric == "auto" else (metric, None)
    chosen = _BUILDERS[name](seen)
    chosen.why = why or chosen.why
    return chosen
