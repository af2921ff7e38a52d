"""The parts that the reports of several jobs share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from bitwright._version import __version__
from bitwright.backends.processor import host
from bitwright.metrics import MetricSet
from bitwright.model.drivers.base import Call, Loop
from bitwright.records import Score
from bitwright.records.findings import DeviceCheck, RuntimeNeeds
from bitwright.records.voice import GIVEN_PROSODY
from bitwright.report import types

T = TypeVar("T")


def jsonable(content: T) -> T:
    """Copy a report with nothing but JSON's types. A figure that is not finite becomes None."""
    copy: T = _json_value(content)
    return copy


def _json_value(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if hasattr(value, "item"):  # one of NumPy's numbers
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def heading(kind: str) -> types.Heading:
    """The first keys of a file in the format `bitwright-KIND`."""
    return {"format": f"bitwright-{kind}", "version": types.VERSION, "bitwright": __version__}


def metric_info(metrics: MetricSet) -> types.MetricInfo:
    return {
        "name": metrics.name,
        "why": metrics.why,
        "description": metrics.description,
        "readings": list(metrics.metric_names),
    }


def accuracy(metrics: MetricSet, score: Score, with_budgets: bool = True) -> types.Accuracy:
    """Lay out a score: the leading criterion's figures, and then each one's own.

    Args:
        metrics: The criteria.
        score: Their joint score.
        with_budgets: Whether their budgets apply.
    """
    criteria: list[types.CriterionDetails] = []
    for criterion, part in metrics.verdicts(score):
        criteria.append(
            {
                "metric": criterion.metric.name,
                "outputs": list(criterion.metric.subjects),
                "budget": criterion.budget if with_budgets else None,
                "drop": part.drop,
                "upper_bound": part.upper,
                "details": dict(part.details),
            }
        )
    leader = criteria[0]
    details: dict[str, float | None] = {}
    for entry in criteria:
        if entry["outputs"] == leader["outputs"]:
            for name, value in entry["details"].items():
                details.setdefault(name, value)
    return {
        "drop": leader["drop"],
        "upper_bound": leader["upper_bound"],
        "details": details,
        "samples": score.samples,
        "judges": criteria,
    }


def processor() -> types.ProcessorInfo:
    """This machine's."""
    return {"name": host().name, "dot_product": host().dot_product}


def timing(faster: float | None, call: Call, loops: Sequence[Loop], threads: int) -> types.Timing:
    """Lay out a speed-up with what was timed: a call, any loops within it, and the threads."""
    own_inputs = {name: array for name, array in call.inputs.items() if name != GIVEN_PROSODY}
    return {
        "faster": faster,
        "threads": threads,
        "decoding": call.is_cached_step,
        "steps": max((loop.steps for loop in loops), default=None),
        "input_shapes": {name: list(array.shape) for name, array in own_inputs.items()},
        "processor": processor(),
    }


def runtime_needs(needs: RuntimeNeeds) -> types.RuntimeNeeds:
    major, minor = needs.oldest
    return {"oldest": f"{major}.{minor}", "opset": needs.opset, "ir_version": needs.ir_version}


def device_check(check: DeviceCheck | None) -> types.DeviceCheck | None:
    if check is None:
        return None
    return {
        "name": check.name,
        "version": check.version,
        "emulated": check.is_emulated,
        "calls": check.calls,
        "cpu_error": check.cpu_error,
        "error": check.error,
        "nodes": check.nodes,
        "on_cpu": dict(check.on_cpu),
    }
