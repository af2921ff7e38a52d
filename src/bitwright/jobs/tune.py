"""Times the runtime's kernels on this machine, and fits the cost model to them."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bitwright.backends import REFERENCE
from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.measured import as_content
from bitwright.backends.processor import host
from bitwright.backends.timing import latencies
from bitwright.graph.save import embed_weights, save
from bitwright.jobs import steps
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of
from bitwright.jobs.surveying import survey
from bitwright.recipes.catalog import FLOAT, Choices
from bitwright.recipes.rewrite import build_files
from bitwright.recipes.rounding import Rounding
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.records import Tensors
from bitwright.stages.measure.latency import Latency, estimate_latency
from bitwright.stages.tune.fit import Timing, fit, misses
from bitwright.stages.tune.suite import CASES, Case
from bitwright.support.cache import Cache
from bitwright.support.errors import BitwrightWarning
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, atomic_write, check_writable

USUAL_FILE = "processor.json"
_SECONDS = 0.5  # of timing, for all plans of one model
_STAGE = "time the kernels"

Timer = Callable[[Sequence[Path], Tensors], list[float]]
"""Gives each file's seconds for one call on the inputs."""


def tune(out: PathLike = USUAL_FILE, *, progress: Progress | None = None) -> dict[str, object]:
    """Time ONNX Runtime's kernels on this machine, and write their costs to a file for `tune_for`.

    Run it where your model will run, while the machine is otherwise idle.

    Args:
        out: The JSON file to write.
        progress: Called with a stage's name, the steps done and the steps in all.

    Returns:
        The file's content. Its `median_miss` is the share by which the costs miss the times that they were
        fitted to, and is large if the machine was busy.

    Raises:
        OutputError: If the file cannot be written.
    """
    check_writable(out)
    timings = time_cases(time_natively, progress)
    fitted = fit(timings, processor_class())
    content = as_content(fitted)
    content["processor"] = host().name
    content["onnxruntime"] = REFERENCE.version
    content["median_miss"] = round(float(np.median(misses(timings, fitted))), 3)
    with atomic_write(out) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())
    return content


def time_cases(timer: Timer, progress: Progress | None = None) -> list[Timing]:
    """Time each synthetic model in float and under each of its recipes."""
    timings = []
    for done, case in enumerate(CASES):
        if progress:
            progress(_STAGE, done, len(CASES))
        with warnings.catch_warnings(action="ignore", category=BitwrightWarning):  # of so few samples
            timings += time_case(case, timer)
    if progress:
        progress(_STAGE, len(CASES), len(CASES))
    return timings


def time_natively(files: Sequence[Path], inputs: Tensors) -> list[float]:
    """The `Timer` for ONNX Runtime on one thread."""
    return latencies([partial(REFERENCE.open(file, threads=1), inputs) for file in files], _SECONDS)


def time_case(case: Case, timer: Timer) -> list[Timing]:
    """Time one model in float and under each of its recipes."""
    model, samples = case.make()
    request = request_of({"effort": "quick", "stress": False}, metric="error")
    target = request.target
    with open_inputs(model, samples, request, None) as inputs:
        surveyed = survey(inputs.prepared, inputs.split, request)
        calibrated, _ = steps.calibrate(surveyed, request)
        smoothed = steps.smooth(surveyed, calibrated)
        scratch = smoothed.prepared.scratch
        # Without Hessians weights are rounded to nearest, which is quick, and runs as fast.
        without_hessians = replace(smoothed, statistics=replace(smoothed.statistics, sources=scratch.cache()))
        encode = Rounding(without_hessians, target.saturates, Cache(scratch)).encode
        latency = estimate_latency(encode, smoothed, target, surveyed.scenario, request.settings)

        plans = [
            _plan_with(name, smoothed, target, request.settings.tune_for) for name in ("float", *case.recipes)
        ]
        files = []
        for choices in plans:
            (graph,) = build_files(choices, encode, smoothed, target).values()
            files.append(scratch.new_path(".onnx"))
            save(embed_weights(graph, scratch), files[-1], {})
        all_seconds = timer(files, surveyed.scenario.call.inputs)
    return [
        Timing(partial(_predict, latency, choices), seconds)
        for choices, seconds in zip(plans, all_seconds, strict=True)
    ]


def _plan_with(name: str, smoothed: Smoothed, target: Target, processor: str | None) -> Choices:
    """Give the recipe to each layer that takes it, as this class spells it, and leave the others in float."""
    choices = {}
    for layer in smoothed.prepared.layers:
        recipes = target.recipes_for(layer, smoothed)
        spellings = [recipes.get(name), recipes.get(name.replace("static", "signed"))]
        offered = [recipe for recipe in spellings if recipe and recipe.kernel.is_offered_on(processor)]
        choices[layer.name] = offered[0] if offered else FLOAT
    return choices


def _predict(latency: Latency, choices: Choices, processor: Processor) -> float:
    priced = replace(latency, processor=processor)
    layers = priced.smoothed.prepared.layers
    return priced.other_seconds() + sum(priced.seconds(layer, choices[layer.name]) for layer in layers)
