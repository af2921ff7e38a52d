"""From a metric's name, or none, to a metric fitted to the model's outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from bitwright.analysis.metrics.base import Metric
from bitwright.analysis.metrics.classes import ClassMetric
from bitwright.analysis.metrics.embedding import EmbeddingMetric
from bitwright.analysis.metrics.error import ErrorMetric
from bitwright.analysis.metrics.evidence import Evidence, says
from bitwright.analysis.metrics.guess import CLASS_WORDS, EMBEDDING_WORDS, guess
from bitwright.analysis.metrics.perplexity import PerplexityMetric
from bitwright.errors import InputError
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


def _error(seen: Evidence) -> ErrorMetric:
    return ErrorMetric(seen.scored, seen.batches, seen.outputs)


_BUILDERS: dict[str, Callable[[Evidence], Metric]] = {
    "class": _class,
    "embedding": _embedding,
    "perplexity": lambda seen: PerplexityMetric(seen.pick("perplexity", (2, 3), "logit"), seen.tokens),
    "error": _error,
}
NAMES = ("auto", *_BUILDERS)


def choose_metric(
    metric: str | Callable[..., Any],
    signature: Signature,
    batches: Sequence[Batch],
    outputs: Sequence[Tensors],
    reading: Reading,
) -> Metric:
    """`outputs` are the float model's for the first few of `batches`."""
    seen = Evidence(signature, list(batches[: len(outputs)]), list(outputs), reading)
    name, why = guess(seen) if metric == "auto" else (metric, None)
    if not isinstance(name, str) or name not in _BUILDERS:
        raise InputError(f"There is no metric {name!r}. Use one of {', '.join(NAMES)}, or FILE.py:FUNCTION.")
    chosen = _BUILDERS[name](seen)
    chosen.why = why or chosen.why
    return chosen
