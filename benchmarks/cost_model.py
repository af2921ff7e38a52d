"""Fits the cost model to this processor, and prints the figures to put in backends/cost_model.py.

It times small synthetic models on one thread, each under several recipes, and finds the price of each kind of
work that predicts those times best. With `wasm` they run in onnxruntime-web, under Node.
"""

import argparse
import json
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from chromium import install
from common import HOME, print_table
from scipy.optimize import least_squares
from synthetic import Model, chain, convolutions, encoder, lookup, recurrent

from bitwright.backends import REFERENCE
from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.processor import host
from bitwright.backends.timing import latencies
from bitwright.graph.save import embed_weights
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
from bitwright.support.cache import Cache

# The pull of the fit towards today's figures. It settles the prices that the models cannot tell apart.
PULL = 0.1
NATIVE_SECONDS = 1.0  # of timing, for all plans of one model

STATIC = ("8bit-static",)
PRODUCTS = ("8bit-static", "8bit-token", "8bit-nbits")
# Each model, with the recipes that it is timed under beside float.
MODELS: list[tuple[Callable[[], Model], tuple[str, ...]]] = [
    (partial(encoder, blocks=2, width=256, tokens=32), PRODUCTS),
    (partial(encoder, blocks=2, width=320, tokens=256), PRODUCTS),
    (partial(encoder, blocks=2, width=512, tokens=96), PRODUCTS),
    (partial(encoder, blocks=2, width=1024, tokens=160), PRODUCTS),
    (partial(encoder, blocks=6, width=640, tokens=1), PRODUCTS),  # which waits for memory
    (partial(encoder, blocks=4, width=64, tokens=2), STATIC),  # and this one for calls
    (partial(chain, "Add"), STATIC),
    (partial(chain, "Transpose"), STATIC),
    (partial(chain, "LayerNormalization"), STATIC),
    (partial(chain, "Gelu"), STATIC),
    (partial(chain, "Softmax"), STATIC),
    (partial(convolutions, channels=64, side=48, kernel=3), STATIC),
    (partial(convolutions, channels=256, side=12, kernel=3), STATIC),
    (partial(convolutions, channels=96, side=48, kernel=1), STATIC),
    (partial(convolutions, channels=640, side=12, kernel=1), STATIC),
    (partial(convolutions, channels=192, side=32, kernel=3, groups=192), STATIC),
    (recurrent, ("8bit-dynamic",)),
    (lookup, ("8bit-float", "3bit-float")),
]

TIME_IN_WASM = """
import { readFileSync } from 'node:fs';
import * as ort from 'onnxruntime-web';
ort.env.wasm.numThreads = 1;
const [files, inputs] = JSON.parse(readFileSync(0));
const feeds = {};
for (const [name, type, values, shape] of inputs) feeds[name] = new ort.Tensor(type, values, shape);
const runs = [];
for (const file of files) runs.push([await ort.InferenceSession.create(readFileSync(file)), []]);
const deadline = performance.now() + 1500;
while (runs[0][1].length < 5 || performance.now() < deadline)
  for (const [session, times] of runs) {
    const start = performance.now();
    await session.run(feeds);
    times.push((performance.now() - start) / 1000);
  }
console.log(JSON.stringify(runs.map(([, times]) => times)));
"""

Timer = Callable[[Sequence[Path], Tensors], list[float]]
"""Gives each file's seconds for one call on the inputs."""


@dataclass(frozen=True)
class Timing:
    """One plan's measured seconds, with what predicts them."""

    latency: Latency
    choices: Choices
    seconds: float

    def predict(self, processor: Processor) -> float:
        """Estimate the seconds as the search would, at this processor's prices."""
        latency = replace(self.latency, processor=processor)
        layers = latency.smoothed.prepared.layers
        in_layers = sum(latency.seconds(layer, self.choices[layer.name]) for layer in layers)
        return latency.other_seconds() + in_layers


def time_natively(files: Sequence[Path], inputs: Tensors) -> list[float]:
    calls = [partial(REFERENCE.open(file, threads=1), inputs) for file in files]
    return latencies(calls, NATIVE_SECONDS)


def time_in_wasm(files: Sequence[Path], inputs: Tensors) -> list[float]:
    tensors = [
        (name, array.dtype.name, array.ravel().tolist(), array.shape) for name, array in inputs.items()
    ]
    printed = subprocess.check_output(
        ["node", "--no-liftoff", "--input-type=module", "-e", TIME_IN_WASM],
        cwd=install(HOME / "models" / "node"),
        input=json.dumps([[str(file) for file in files], tensors]).encode(),
    )
    return np.median(json.loads(printed), axis=1).tolist()


def plan_with(recipe_name: str, smoothed: Smoothed, target: Target) -> Choices:
    """Give the recipe to each layer that takes it, and leave the others in float."""
    choices = {}
    for layer in smoothed.prepared.layers:
        choices[layer.name] = target.recipes_for(layer, smoothed).get(recipe_name, FLOAT)
    return choices


def time_plans(make_model: Callable[[], Model], recipe_names: Sequence[str], timer: Timer) -> list[Timing]:
    """Build one model in float and under each recipe, and time the files."""
    model, samples = make_model()
    request = request_of({"effort": "quick", "stress": False})
    target = request.target
    with open_inputs(model, samples, request, None) as inputs:
        surveyed = survey(inputs.prepared, inputs.split, request)
        calibrated, _ = steps.calibrate(surveyed, request)
        smoothed = steps.smooth(surveyed, calibrated)
        scratch = smoothed.prepared.scratch
        encode = Rounding(smoothed, target.saturates, Cache(scratch)).encode
        latency = estimate_latency(encode, smoothed, target, surveyed.scenario, request.settings)

        plans = [plan_with(name, smoothed, target) for name in ("float", *recipe_names)]
        files = []
        for choices in plans:
            (graph,) = build_files(choices, encode, smoothed, target).values()
            file = scratch.new_path(".onnx")
            onnx.save(embed_weights(graph, scratch), file)
            files.append(file)
        all_seconds = timer(files, surveyed.scenario.call.inputs)
    return [Timing(latency, choices, seconds) for choices, seconds in zip(plans, all_seconds, strict=True)]


def log_misses(timings: Sequence[Timing], processor: Processor) -> np.ndarray:
    """Give the logarithm of each prediction over its measured time: (timings,)."""
    return np.log([timing.predict(processor) / timing.seconds for timing in timings])


def fit(timings: Sequence[Timing], today: Processor) -> Processor:
    """Find the prices that predict the timings best. They are fitted as logarithms, and so stay positive."""
    start = np.log(list(today.nanoseconds.values()))

    def priced_at(log_prices: np.ndarray) -> Processor:
        return replace(today, nanoseconds=dict(zip(today.nanoseconds, np.exp(log_prices), strict=True)))

    def residuals(log_prices: np.ndarray) -> np.ndarray:
        return np.append(log_misses(timings, priced_at(log_prices)), PULL * (log_prices - start))

    return priced_at(least_squares(residuals, start).x)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "processor", nargs="?", help="the class whose figures to start from (default: this machine's)"
    )
    today = processor_class(parser.parse_args().processor)
    timer = time_in_wasm if today.name == "wasm" else time_natively

    timings = []
    for make_model, recipe_names in MODELS:
        timings += time_plans(make_model, recipe_names, timer)
    fitted = fit(timings, today)

    print(f"{host().name}, class {today.name}: {len(timings)} timings\n")
    rows = [
        (work, f"{price:.3g}", f"{fitted.nanoseconds[work]:.3g}") for work, price in today.nanoseconds.items()
    ]
    print_table(("work", "ns today", "ns fitted"), rows)
    for name, processor in (("today", today), ("fitted", fitted)):
        errors = np.expm1(np.abs(log_misses(timings, processor)))
        print(f"{name}: off by {np.median(errors):.0%} in the median, and {errors.max():.0%} at most")


if __name__ == "__main__":
    main()
