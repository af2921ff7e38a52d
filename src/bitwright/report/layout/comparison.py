"""What `compare` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitwright.backends import Backend
from bitwright.data.split import Split
from bitwright.metrics import MetricSet
from bitwright.model.drivers.base import Call
from bitwright.records.findings import ComparedModels
from bitwright.report import types
from bitwright.report.layout import common
from bitwright.support.events import assumptions, warned


def comparison(
    names: tuple[str, str],
    metrics: MetricSet,
    split: Split,
    compared: ComparedModels,
    backend: Backend,
    call: Call,
    threads: int,
    divergence: Mapping[str, Any],
    notes: Sequence[str],
) -> types.Comparison:
    """Lay out a comparison.

    Args:
        names: The two models'.
        metrics: What B was scored by.
        split: The data.
        compared: How B stands to A.
        backend: What ran B.
        call: What was timed.
        threads: The threads that it was timed on.
        divergence: Where they part ways.
        notes: What the search for that noticed.
    """
    score = compared.score
    timing = common.timing(compared.faster, call, (), threads)
    a_name, b_name = names
    a_bytes, b_bytes = compared.nbytes
    a_seconds, b_seconds = compared.seconds or (None, None)
    content: types.Comparison = {
        **common.heading("comparison"),
        "metric": common.metric_info(metrics),
        "data": {"samples": split.total, "skipped": split.skipped},
        "assumed": assumptions(),
        "warnings": [*warned(), *score.notes, *notes],
        "models": {"a": a_name, "b": b_name},
        "size": {"a_bytes": a_bytes, "b_bytes": b_bytes, "smaller": compared.smaller},
        "accuracy": {**common.accuracy(metrics, score, compared.has_budget), "failure": score.failure},
        "speed": {"a_seconds": a_seconds, "b_seconds": b_seconds, "runtime": backend.version, **timing},
        "runtime": backend.runtime,
        "device": common.device_check(compared.device),
        "divergence": _divergence(divergence),
        "budget": None,
        "passed": None,
        "failure": compared.failure,
    }
    if compared.has_budget:
        content["budget"] = metrics.budget
        content["passed"] = compared.failure is None
    return common.jsonable(content)


def _divergence(traced: Mapping[str, Any]) -> types.Divergence:
    return {
        "samples": traced["samples"],
        "sought": traced["sought"],
        "first": traced["first"],
        "largest_jumps": traced["largest_jumps"],
        "outputs": traced["outputs"],
        "tensors": traced["tensors"],
    }
