"""Lays out what the stages found as the plain data of a report."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx
import onnxruntime as ort

from bitwright._version import __version__
from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split
from bitwright.errors import BudgetError
from bitwright.events import assumptions, fallbacks
from bitwright.graph import protos
from bitwright.graph.prepare import Prepared
from bitwright.metrics import Panel
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices, Recipe, unchanged
from bitwright.recipes.costs import Benchmark, Explanation, Trial, Verified
from bitwright.recipes.plan import Plan
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import AnalysisConfig, Layer, Score, Settings
from bitwright.runtime.processor import processor
from bitwright.runtime.speeds import processor_class
from bitwright.runtime.versions import oldest_runtime

VERSION = 1
# Set by hand. A shorter run is mostly the runtime's overhead, and small peaks differ by chance.
_MISJUDGED, _BRIEF_SECONDS, _PEAK_NOISE = 1.25, 1e-3, 8 << 20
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


def scored_on(task: Task, split: Split) -> Data:
    metric = task.metric
    return {
        "metric": {
            "name": metric.name,
            "why": metric.why,
            "description": metric.description,
            "readings": metric.readings,
        },
        "data": {"samples": split.total, "skipped": split.skipped},
        "assumed": assumptions(),
        "warnings": split.notes,
    }


def accuracy(metric: Panel, score: Score, budgets: bool = True) -> Data:
    """The leading judge's figures, and then each one's own."""
    verdicts = metric.verdicts(score)
    judges = [
        {
            "metric": judge.metric.name,
            "outputs": judge.metric.subjects,
            "budget": judge.budget if budgets else None,
            "drop": own.drop,
            "upper_bound": own.upper,
            "details": own.details,
        }
        for judge, own in verdicts
    ]
    lead = {key: judges[0][key] for key in ("drop", "upper_bound", "details")}
    return lead | {"samples": score.samples, "judges": judges}


def verdict(metric: Panel, score: Score, strict: bool, asked: bool) -> Data:
    """Of a comparison, which has one only if a budget was asked for."""
    if not asked:
        return {"budget": None, "passed": None, "failure": None}
    passed = not metric.objections(score, strict)
    failure = None if passed else f"Model B {metric.complaint(score, strict)}"
    return {"budget": metric.budget, "passed": passed, "failure": failure}


def setup(
    name: str, task: Task, split: Split, calibrated: Calibrated, config: AnalysisConfig, settings: Settings
) -> Data:
    """What was asked, of which data."""
    found: Data = heading("analysis") | {"model": {"name": name}} | scored_on(task, split)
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
        "graph": f"{layer.graph}.onnx" if layer.graph else None,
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
        "model": found["model"] | {"bytes": smoothed.prepared.original.nbytes, "layers": len(layers)},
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


def _certainty(metric: Panel, score: Score, reach: Mapping[str, int], effort: str) -> Data:
    """More samples help only as far as an effort would score them."""
    needed = metric.samples_needed(score)
    within = not metric.objections(score, strict=True)
    enough = next((name for name, most in reach.items() if needed and needed <= most), None)
    return {
        "bound_within_budget": within,
        "samples_needed": needed if within or enough == effort else None,
        "settled_by": {"samples": needed, "effort": enough} if enough and not within else None,
    }


def _rung(trial: Trial, metric: Panel, strict: bool) -> Data:
    scores = accuracy(metric, trial.score)
    judges = [{key: judge[key] for key in ("metric", "drop", "upper_bound")} for judge in scores["judges"]]
    passed = not (metric.objections(trial.score, strict) or trial.rejected)
    rare = trial.rare and {
        key: accuracy(metric, trial.rare)[key] for key in ("drop", "upper_bound", "samples")
    }
    own = {"bytes": trial.nbytes, "passed": passed, "chosen": False, "seconds": None, "judges": judges}
    return {"drop": scores["drop"], "upper_bound": scores["upper_bound"], "rare_tokens": rare} | own


def result(
    rows: list[Data],
    prepared: Prepared,
    explained: Explanation,
    verified: Verified,
    metric: Panel,
    settings: Settings,
) -> Data:
    """What `quantize` adds to the analysis."""
    chosen, score, float_bytes = verified.chosen, verified.chosen.score, prepared.original.nbytes
    sizes = {"float_bytes": float_bytes, "bytes": chosen.nbytes, "smaller": float_bytes / chosen.nbytes}
    return heading("report") | {
        "passed": True,
        "budget": metric.budget,
        "accuracy": accuracy(metric, score) | _certainty(metric, score, verified.reach, settings.effort),
        "size": sizes | {"left_in_float": _left_in_float(rows, unchanged(prepared).bits, chosen.nbytes)},
        "recipes": Counter(map(str, chosen.choices.values())),
        "trials": [{"drop": trial.score.drop, "bytes": trial.nbytes} for trial in explained.trials],
        "ladder": [
            _rung(rung, metric, settings.strict)
            | {"chosen": rung is chosen, "seconds": verified.seconds.get(at)}
            for at, rung in enumerate(verified.rungs)
        ],
    }


def refusal(error: BudgetError, rungs: Sequence[Trial], metric: Panel, strict: bool) -> Data:
    """What `quantize` adds to the setup where it has no result."""
    return heading("report") | {
        "passed": False,
        "failure": str(error),
        "closest": error.closest,
        "budget": metric.budget,
        "accuracy": accuracy(metric, rungs[-1].score) if rungs else None,
        "ladder": [_rung(rung, metric, strict) for rung in rungs],
        "fallbacks": fallbacks(),
    }


def disappointments(
    timed: Benchmark, explained: Explanation, chosen: Choices, settings: Settings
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
    before, after = (side["peak_bytes"] or 0 for side in (timed.float_loading, timed.loading))
    if before and after > before + _PEAK_NOISE:
        notes.append(
            f"The result peaks at {after / before:.2f} times the float model's memory. Packed weights that "
            "compute in float are the usual cause; --max-memory sets a limit."
        )
    return notes


def speed(task: Task, threads: int, before: float, after: float) -> Data:
    shapes = {name: array.shape for name, array in task.timed.items()}
    setting = {
        "threads": threads,
        "decoding": task.decoding,
        "steps": task.writing and task.writing.steps,
        "input_shapes": shapes,
        "processor": processor(),
    }
    return {"faster": before / after} | setting


def in_use(
    graphs: Iterable[onnx.ModelProto], prepared: Prepared, choices: Choices, timed: Benchmark, task: Task
) -> Data:
    """What the result takes to load and run."""
    times = {
        "float_seconds": timed.float_seconds,
        "seconds": timed.seconds,
        "rewritten_seconds": timed.rewritten_seconds,
    }
    unpacks = any(choices[layer.name].storage.unpacks and layer.op != "Gather" for layer in prepared.layers)
    return {
        "speed": times | speed(task, timed.threads, timed.float_seconds, timed.seconds),
        "loading": {"float": timed.float_loading, "quantized": timed.loading, "unpacks": unpacks},
        "runtime": versions(max(graphs, key=oldest_runtime)) | {"verified_with": ort.__version__},
    }


def versions(model: onnx.ModelProto) -> Data:
    oldest = ".".join(map(str, oldest_runtime(model)))
    return {"oldest": oldest, "opset": protos.opset(model), "ir_version": model.ir_version}
