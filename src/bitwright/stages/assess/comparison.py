"""How one model stands to another."""

from collections.abc import Sequence

from bitwright.metrics import MetricSet
from bitwright.metrics.checks import checks_of, complaint
from bitwright.records import Score
from bitwright.records.findings import ComparedModels, DeviceCheck


def assess_comparison(
    metrics: MetricSet,
    score: Score,
    nbytes: Sequence[int],
    seconds: Sequence[float] | None,
    device: DeviceCheck | None,
    has_budget: bool,
    strict: bool,
) -> ComparedModels:
    """Work out B's gains over A, and whether it keeps its budgets.

    Args:
        metrics: What B was scored by.
        score: What it loses against A.
        nbytes: The sizes of A and of B.
        seconds: Their latencies, if they were timed.
        device: How B fared on the device that its score was carried over to, if there is one.
        has_budget: Whether the caller asked for B to keep the budgets.
        strict: Whether its upper bounds must keep them too.
    """
    failure = None
    if has_budget and metrics.objections(score, strict):
        _, problem = complaint(checks_of(metrics, score, {}), strict)
        failure = f"Model B {problem}"
    a_bytes, b_bytes = nbytes
    return ComparedModels(
        score=score,
        has_budget=has_budget,
        failure=failure,
        nbytes=(a_bytes, b_bytes),
        smaller=a_bytes / b_bytes,
        seconds=(seconds[0], seconds[1]) if seconds else None,
        faster=seconds[0] / seconds[1] if seconds else None,
        device=device,
    )
