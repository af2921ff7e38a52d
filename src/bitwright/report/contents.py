"""Lays out what the stages found as the plain data of a report."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx

from bitwright._version import __version__
from bitwright.backends import Backend
from bitwright.backends.cost_model import processor_class
from bitwright.backends.processor import host
from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split
from bitwright.data.stress.vocabulary import UnreadRows
from bitwright.graph import protos
from bitwright.metrics import MetricSet
from bitwright.metrics.checks import SAMPLES, Check, checks_of, complaint
from bitwright.model.drivers.base import Call, Loop
from bitwright.model.prepared import Prepared
from bitwright.model.scenario import Scenario
from bitwright.recipes.catalog import Choices, Recipe, depends_on_batch, unchanged
from bitwright.recipes.costs import Benchmark, Explanation, Trial, Verified
from bitwright.recipes.plan import Plan
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import AnalysisConfig, Layer, Score, Settings
from bitwright.support.errors import BudgetError
from bitwright.support.events import assumptions, fallbacks, warned

VERSION = 1
# Set by hand. A shorter run is mostly the runtime's overhead, and small peaks differ by chance.
_MISJUDGED, _BRIEF_SECONDS, _PEAK_NOISE = 1.25, 1e-3, 8 << 20
_NEAR_BUDGET = 0.4  # of the noise's power that it allows. One bit fewer throughout would quadruple that
Data = dict[str, Any]


def jsonable(value: Any) -> Any:
    """JSON has no infinity, so a figure that is not finite becomes null."""
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def heading(kind: str) -> Data:
    return {"format": f"bitwright-{kind}", "version": VERSION, "bitwright": __version__}


def scored_on(metric: MetricSet, split: Split) -> Data:
    return {
        "metric": {
            "name": metric.name,
            "why": metric.why,
            "description": metric.description,
            "readings": metric.metric_names,
        },
        "data": {"samples": split.total, "skipped": split.skipped},
        "assumed": assumptions(),
        "warnings": warned(),
    }


def accuracy(metric: MetricSet, score: Score, budgets: bool = True) -> Data:
    """The leading judge's figures, and then each one's own."""
    verdicts = metric.verdicts(score)
    criteria: list[Data] = [
        {
            "metric": criterion.metric.name,
            "outputs": criterion.metric.subjects,
            "budget": criterion.budget if budgets else None,
            "drop": own.drop,
            "upper_bound": own.upper,
            "details": own.details,
        }
        for criterion, own in verdicts
    ]
    details: Data = {}
    for criterion in criteria:
        if criterion["outputs"] == criteria[0]["outputs"]:
            details |= {key: value for key, value in criterion["details"].items() if key not in details}
    lead = {key: criteria[0][key] for key in ("drop", "upper_bound")} | {"details": details}
    return lead | {"samples": score.samples, "judges": criteria}


def verdict(metric: MetricSet, score: Score, strict: bool, asked: bool) -> Data:
    """Of a comparison, which has one only if a budget was asked for."""
    if not asked:
        return {"budget": None, "passed": None, "failure": None}
    passed = not metric.objections(score, strict)
    failure = None if passed else f"Model B {complaint(checks_of(metric, score, {}), strict)[1]}"
    return {"budget": metric.budget, "passed": passed, "failure": failure}


def setup(
    name: str,
    metric: MetricSet,
    split: Split,
    calibrated: Calibrated,
    config: AnalysisConfig,
    settings: Settings,
) -> Data:
    """What was asked, of which data."""
    found: Data = heading("analysis") | {"model": {"name": name}} | scored_on(metric, split)
    found["data"]["calibration_samples"] = calibrated.samples
    return found | {
        "budget": config.max_accuracy_drop_percent,
        "config": asdict(config),
        "settings": asdict(settings),
        "cost_model": {"class": settings.tune_for, "source": processor_class(settings.tune_for).source},
    }


def _activations(layer: Layer, smoothed: Smoothed) -> Data | None:
    if not smoothed.observed(layer):
        return None
    seen = smoothed.input_of(layer)
    counts, edges = seen.histogram
    return {
        "counts": counts.tolist(),
        "range": [edges[0], edges[-1]],
        "extremes": [seen.stats.min, seen.stats.max],
        "clip": [seen.params.dequantize(0), seen.params.dequantize(255)],
        "stats": asdict(seen.stats),
    }


def _layer(layer: Layer, smoothed: Smoothed, explained: Explanation, recipe: Recipe | None) -> Data:
    prepared, verdict = smoothed.prepared, explained.verdicts.get(layer.name)
    explicit = (recipe is None or recipe.on_grid) and layer.source in smoothed.factors
    row: Data = {
        "name": layer.name,
        "node": layer.aliases[0],
        "graph": f"{prepared.graph_of(layer).role.stem}.onnx" if layer.graph else None,
        "op": layer.op,
        "shape": () if layer.product else layer.shape,
        "bytes_before": layer.size * (2 if prepared.half else layer.itemsize),
        "smoothed": explicit or not smoothed.statistics.factors.keys().isdisjoint(layer.inputs),
        "sensitivity": verdict and verdict.sensitivity,
        "class": verdict and verdict.level,
        "advice": verdict and verdict.advice,
        "by_width": [
            {"bits": b, "sensitivity": x} for b, x in explained.by_width.get(layer.name, {}).items()
        ],
    }
    if recipe:
        pinned, reason = (
            prepared.pinned.get(layer.name),
            explained.reasons.get(layer.name, "The plan says so."),
        )
        row |= {"recipe": str(recipe), "bits": recipe.bits, "kernel": recipe.kernel.name}
        row |= {
            "bytes_after": recipe.nbytes(layer),
            "reason": f"Kept in float: {pinned}." if pinned else reason,
        }
    return row | {"activations": _activations(layer, smoothed)}


def analysis(
    found: Data,
    smoothed: Smoothed,
    explained: Explanation,
    chosen: Choices | None,
    plan_of: Callable[[Choices], Plan],
) -> Data:
    """What `analyze` adds to the setup, which `quantize` reports too."""
    layers, trials = smoothed.prepared.layers, explained.trials
    front = [
        {
            "estimated_drop": point.drop,
            "estimated_smaller": point.smaller,
            "estimated_faster": point.faster,
            "chosen": point.choices == chosen,
            "recipes": Counter(map(str, point.choices.values())),
            "plan": plan_of(point.choices).to_dict(),
        }
        for point in explained.front
    ]
    return found | {
        "model": found["model"] | {"bytes": smoothed.prepared.model.nbytes, "layers": len(layers)},
        "data": found["data"] | {"search_samples": trials[0].score.samples if trials else 0},
        "front": front,
        "fallbacks": fallbacks(),
        "layers": [_layer(x, smoothed, explained, chosen[x.name] if chosen else None) for x in layers],
    }


def _left_in_float(rows: list[Data], bits: int, nbytes: int) -> list[Data]:
    groups: dict[str, Data] = {}
    for row in (row for row in rows if row["bits"] >= bits and row["bytes_before"]):
        group = groups.setdefault(row["reason"], {"reason": row["reason"], "bytes": 0, "layers": []})
        group["bytes"] += row["bytes_after"]
        group["layers"].append(row["name"])
    rest = max(nbytes - sum(row["bytes_after"] for row in rows), 0)
    small = "Biases, norms and the graph itself: too small to gain from quantizing."
    return [*groups.values(), {"reason": small, "bytes": rest, "layers": []}]


def _certainty(metric: MetricSet, verified: Verified, effort: str) -> Data:
    """More samples help only as far as an effort would score them."""
    chosen = verified.chosen
    checks = checks_of(metric, chosen.score, chosen.stress)
    unconfirmed = list(dict.fromkeys(check.inputs for check in checks if not check.is_confirmed))
    needed = metric.samples_needed(chosen.score) if unconfirmed[:1] in ([], [SAMPLES]) else None
    enough = next((name for name, most in verified.reach.items() if needed and needed <= most), None)
    return {
        "bound_within_budget": not unconfirmed,
        "samples_needed": needed if not unconfirmed or enough == effort else None,
        "settled_by": {"samples": needed, "effort": enough} if enough and unconfirmed else None,
        "unconfirmed_on": [inputs for inputs in unconfirmed if inputs != SAMPLES],
    }


def _limit(metric: MetricSet, verified: Verified) -> Data | None:
    """The check that the next smaller plan failed, or else the one that the result nearly fails."""
    place = verified.trials.index(verified.chosen)
    trial = verified.trials[min(place + 1, len(verified.trials) - 1)]

    def used(check: Check) -> float:
        return math.inf if check.score.failure else check.used(check.score.upper, power=2)

    worst = max(checks_of(metric, trial.score, trial.stress), key=used)
    if used(worst) < _NEAR_BUDGET:
        return None
    return {
        "metric": worst.criterion.metric.name,
        "inputs": worst.inputs,
        "is_stress": worst.inputs != SAMPLES,
    }


def _figures(check: Check) -> Data:
    return {
        "metric": check.criterion.metric.name,
        "outputs": check.criterion.metric.subjects,
        "budget": check.budget,
        "drop": check.score.drop,
        "upper_bound": check.score.upper,
        "carried_over": check.score.is_carried_over,
    }


def _rung(trial: Trial, metric: MetricSet) -> Data:
    checks = checks_of(metric, trial.score, trial.stress)
    own = [_figures(check) for check in checks if check.inputs == SAMPLES]
    unread = trial.stress.get(UnreadRows.name)
    return {
        "drop": own[0]["drop"],
        "upper_bound": own[0]["upper_bound"],
        "judges": own,
        "stress": [_figures(check) | {"inputs": check.inputs} for check in checks if check.inputs != SAMPLES],
        "rare_tokens": unread
        and {x: accuracy(metric, unread)[x] for x in ("drop", "upper_bound", "samples")},
        "bytes": trial.nbytes,
        "seconds": trial.seconds,
        "passed": all(check.is_confirmed for check in checks),
        "chosen": False,
    }


def coverage(metric: MetricSet, verified: Verified, timed: Benchmark) -> Data:
    """The inputs that the result was checked on."""
    chosen = verified.chosen
    checks = checks_of(metric, chosen.score, chosen.stress)
    inputs = [
        {"name": name, **asdict(extent), "judges": [_figures(x) for x in checks if x.inputs == name]}
        for name, extent in verified.extents.items()
    ]
    any_batch = not depends_on_batch(chosen.choices)
    return {"inputs": inputs, "any_batch": any_batch, "empty_inputs": timed.empty_inputs}


def result(
    rows: list[Data],
    prepared: Prepared,
    explained: Explanation,
    verified: Verified,
    metric: MetricSet,
    settings: Settings,
) -> Data:
    """What `quantize` adds to the analysis."""
    chosen, score, float_bytes = verified.chosen, verified.chosen.score, prepared.model.nbytes
    sizes = {"float_bytes": float_bytes, "bytes": chosen.nbytes, "smaller": float_bytes / chosen.nbytes}
    return heading("report") | {
        "passed": True,
        "budget": metric.budget,
        "accuracy": accuracy(metric, score)
        | _certainty(metric, verified, settings.effort)
        | {"limited_by": _limit(metric, verified)},
        "size": sizes | {"left_in_float": _left_in_float(rows, unchanged(prepared).bits, chosen.nbytes)},
        "recipes": Counter(map(str, chosen.choices.values())),
        "trials": [{"drop": trial.score.drop, "bytes": trial.nbytes} for trial in explained.trials],
        "ladder": [
            _rung(rung, metric) | ({"chosen": True, "passed": True} if rung is chosen else {})
            for rung in verified.trials
        ],
    }


def refusal(error: BudgetError, rungs: Sequence[Trial], metric: MetricSet) -> Data:
    """What `quantize` adds to the setup where it has no result."""
    return heading("report") | {
        "passed": False,
        "failure": str(error),
        "closest": error.closest,
        "budget": metric.budget,
        "accuracy": accuracy(metric, rungs[0].score) if rungs else None,
        "ladder": [_rung(rung, metric) for rung in rungs],
        "fallbacks": fallbacks(),
    }


def disappointments(
    timed: Benchmark, explained: Explanation, chosen: Choices, settings: Settings, shares_batches: bool
) -> list[str]:
    """Where the result, as measured here, falls short of the float model or of the estimate."""
    faster, notes = timed.float_seconds / timed.seconds, []
    estimated = next((point.faster for point in explained.front if point.choices == chosen), 0)
    own = processor_class(settings.tune_for) is processor_class()
    if faster < 0.995:
        notes.append(
            f"The result is slower than the float model here: {faster:.2f}x as fast. It only saves space. "
            "Try --prefer speed, or the --batch-size and --threads that you will use."
        )
    elif own and _MISJUDGED * faster < estimated and timed.float_seconds > _BRIEF_SECONDS:
        notes.append(
            f"The result is {faster:.2f}x as fast here, where {estimated:.2f}x was estimated for the "
            f"processor class {settings.tune_for} ({processor_class(settings.tune_for).source}). "
            "The estimate may be off for this model, or the machine busy."
        )
    if depends_on_batch(chosen) and shares_batches:
        notes.append(
            "The dynamic kernel has one range for a whole batch, so a sample's result depends on the others, "
            "and one huge value can ruin them all. Run one sample at a time, or use the token kernel."
        )
    before, after = (side.peak_bytes or 0 for side in (timed.float_loading, timed.loading))
    if before and after > before + _PEAK_NOISE:
        notes.append(
            f"The result peaks at {after / before:.2f} times the float model's memory. Packed weights that "
            "compute in float are the usual cause; --max-memory sets a limit."
        )
    return notes


def processor() -> Data:
    return {"name": host().name, "dot_product": host().dot_product}


def speed(call: Call, loops: Sequence[Loop], threads: int, before: float, after: float) -> Data:
    shapes = {name: array.shape for name, array in call.inputs.items()}
    setting = {
        "threads": threads,
        "decoding": call.is_cached_step,
        "steps": max((loop.steps for loop in loops), default=None),
        "input_shapes": shapes,
        "processor": processor(),
    }
    return {"faster": before / after} | setting


def in_use(
    graphs: Iterable[onnx.ModelProto],
    prepared: Prepared,
    choices: Choices,
    timed: Benchmark,
    scenario: Scenario,
    backend: Backend,
) -> Data:
    """What the result takes to load and run."""
    times = {
        "float_seconds": timed.float_seconds,
        "seconds": timed.seconds,
        "rewritten_seconds": timed.rewritten_seconds,
    }
    unpacks = any(choices[layer.name].storage.unpacks and layer.op != "Gather" for layer in prepared.layers)
    return {
        "speed": times
        | speed(scenario.call, scenario.loops, timed.threads, timed.float_seconds, timed.seconds),
        "loading": {
            "float": asdict(timed.float_loading),
            "quantized": asdict(timed.loading),
            "unpacks": unpacks,
        },
        "runtime": versions(max(graphs, key=backend.oldest_version), backend)
        | {"verified_with": backend.version},
    }


def versions(model: onnx.ModelProto, backend: Backend) -> Data:
    oldest = ".".join(map(str, backend.oldest_version(model)))
    return {"oldest": oldest, "opset": protos.opset(model), "ir_version": model.ir_version}
