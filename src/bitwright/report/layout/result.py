"""The report of `quantize`, with a result or without one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from bitwright.backends import Footprint
from bitwright.metrics import MetricSet
from bitwright.model.scenario import Scenario
from bitwright.recipes.costs import Benchmark, Explanation, Verified
from bitwright.recipes.plan import Plan
from bitwright.records import Score
from bitwright.records.findings import Assessment, CandidateOutcome, CheckOutcome, QuantizedLayer
from bitwright.report import types
from bitwright.report.layout import analysis, common
from bitwright.report.layout.analysis import JobSetup
from bitwright.support.errors import BudgetError


@dataclass(frozen=True, eq=False)
class Outcome:
    """What the main job's last stages made."""

    graphs: tuple[onnx.ModelProto, ...]
    """The result's, in the order that they run."""
    explained: Explanation
    verified: Verified
    timed: Benchmark
    assessed: Assessment


def report(
    job: JobSetup, outcome: Outcome, plan: Plan, front_plans: Sequence[Plan], scenario: Scenario
) -> types.Report:
    """Lay out the report of a result.

    Args:
        job: What was asked.
        outcome: What was found.
        plan: The result's.
        front_plans: That of each point of the front.
        scenario: The use that was timed.
    """
    explained = outcome.explained
    assessed = outcome.assessed
    chosen = outcome.verified.chosen
    content: types.Report = {
        **common.heading("report"),
        "model": analysis.model_info(job),
        "data": analysis.search_counts(job, explained),
        **analysis.setup(job, "report"),
        "budget": job.metrics.budget,
        "front": analysis.front(job, explained, front_plans, chosen.choices),
        "layers": [_layer(layer, explained) for layer in assessed.layers],
        "passed": True,
        "accuracy": _accuracy(job.metrics, chosen.score, assessed),
        "size": _size(job.prepared.model.nbytes, assessed),
        "recipes": Counter(plan.layers.values()),
        "trials": [{"drop": trial.score.drop, "bytes": trial.nbytes} for trial in explained.trials],
        "ladder": [_candidate(job, candidate) for candidate in assessed.candidates],
        "speed": _speed(outcome.timed, assessed.faster, scenario),
        "loading": _loading(outcome.timed, assessed.unpacks),
        "runtime": {
            **common.runtime_needs(assessed.runtime),
            "name": job.backend.runtime,
            "verified_with": job.backend.version,
            "device": common.device_check(chosen.device),
        },
        "plan": plan.to_dict(),
        "coverage": _coverage(outcome),
        "replies": [
            {"prompt": pair.prompt, "in_float": pair.in_float, "quantized": pair.quantized}
            for pair in outcome.timed.replies
        ],
    }
    return common.jsonable(content)


def refusal(
    job: JobSetup, error: BudgetError, safest: Score | None, candidates: Sequence[CandidateOutcome]
) -> types.Refusal:
    """Lay out the report of a job that has no result.

    Args:
        job: What was asked.
        error: Why there is none.
        safest: The score of the safest candidate, if one was verified.
        candidates: Those that were verified.
    """
    content: types.Refusal = {
        **common.heading("report"),
        "model": {"name": job.model_name},
        "data": analysis.calibration_counts(job),
        **analysis.setup(job, "report"),
        "budget": job.metrics.budget,
        "passed": False,
        "failure": str(error),
        "closest": error.closest,
        "accuracy": common.accuracy(job.metrics, safest) if safest else None,
        "ladder": [_candidate(job, candidate) for candidate in candidates],
    }
    return common.jsonable(content)


def _layer(layer: QuantizedLayer, explained: Explanation) -> types.QuantizedLayer:
    return {
        **analysis.analyzed_layer(layer.summary, explained),
        "recipe": layer.recipe,
        "bits": layer.bits,
        "kernel": layer.kernel,
        "bytes_after": layer.nbytes,
        "reason": layer.reason,
    }


def _accuracy(metrics: MetricSet, score: Score, assessed: Assessment) -> types.VerifiedAccuracy:
    certainty = assessed.certainty
    settled_by: types.SettledBy | None = None
    if certainty.settlement:
        settled_by = {"samples": certainty.settlement.samples, "effort": certainty.settlement.effort}
    limit = assessed.limiting_check
    limited_by: types.LimitingCheck | None = None
    if limit:
        limited_by = {"metric": limit.metric, "inputs": limit.inputs, "is_stress": limit.is_stress}
    return {
        **common.accuracy(metrics, score),
        "bound_within_budget": certainty.is_confirmed,
        "samples_needed": certainty.samples_needed,
        "settled_by": settled_by,
        "unconfirmed_on": list(certainty.unconfirmed_stress),
        "limited_by": limited_by,
        "stopped_by": assessed.stopped_by,
        "held_to_float": assessed.is_held_to_float,
    }


def _size(float_bytes: int, assessed: Assessment) -> types.Size:
    return {
        "float_bytes": float_bytes,
        "bytes": assessed.chosen.nbytes,
        "smaller": assessed.smaller,
        "left_in_float": [
            {"reason": part.reason, "bytes": part.nbytes, "layers": list(part.layers)}
            for part in assessed.left_in_float
        ],
    }


def _check(check: CheckOutcome) -> types.Check:
    return {
        "metric": check.metric,
        "outputs": list(check.outputs),
        "budget": check.budget,
        "drop": check.score.drop,
        "upper_bound": check.score.upper,
        "carried_over": check.score.is_carried_over,
    }


def _candidate(job: JobSetup, candidate: CandidateOutcome) -> types.Candidate:
    leader = candidate.checks[0].score
    unread = candidate.on_unread_tokens
    rare_tokens: types.Drop | None = None
    if unread:
        rare_tokens = {"drop": unread.drop, "upper_bound": unread.upper, "samples": unread.samples}
    return {
        "drop": leader.drop,
        "upper_bound": leader.upper,
        "judges": [_check(check) for check in candidate.checks if not check.is_stress],
        "stress": [
            {**_check(check), "inputs": check.inputs} for check in candidate.checks if check.is_stress
        ],
        "rare_tokens": rare_tokens,
        "bytes": candidate.nbytes,
        "seconds": job.shown(candidate.estimated_seconds),
        "passed": candidate.passed,
        "chosen": candidate.is_chosen,
    }


def _speed(timed: Benchmark, faster: float | None, scenario: Scenario) -> types.Speed:
    return {
        "float_seconds": timed.float_seconds,
        "seconds": timed.seconds,
        "rewritten_seconds": timed.rewritten_seconds,
        "tokens_per_second": _token_rates(timed),
        **common.timing(faster, scenario.call, scenario.loops, timed.threads),
    }


def _token_rates(timed: Benchmark) -> types.TokenRates | None:
    if not timed.token_rates:
        return None
    in_float, quantized = timed.token_rates[:2]
    return {
        "float_reading": in_float.reading,
        "reading": quantized.reading,
        "float_writing": in_float.writing,
        "writing": quantized.writing,
    }


def _loading(timed: Benchmark, unpacks: bool) -> types.Loading:
    return {
        "float": _footprint(timed.float_loading),
        "quantized": _footprint(timed.loading),
        "unpacks": unpacks,
    }


def _footprint(footprint: Footprint) -> types.Footprint:
    return {
        "load_seconds": footprint.load_seconds,
        "memory_bytes": footprint.memory_bytes,
        "trimmed_bytes": footprint.trimmed_bytes,
        "peak_bytes": footprint.peak_bytes,
    }


def _coverage(outcome: Outcome) -> types.Coverage:
    checks = outcome.assessed.chosen.checks
    inputs: list[types.InputSet] = []
    for name, extent in outcome.verified.extents.items():
        inputs.append(
            {
                "name": name,
                "samples": extent.samples,
                "batch_size": extent.batch_size,
                "lengths": list(extent.lengths) if extent.lengths else None,
                "unit": extent.unit,
                "vocabulary": extent.vocabulary,
                "judges": [_check(check) for check in checks if check.inputs == name],
            }
        )
    return {
        "inputs": inputs,
        "any_batch": outcome.assessed.is_batch_invariant,
        "empty_inputs": list(outcome.timed.empty_inputs),
    }
