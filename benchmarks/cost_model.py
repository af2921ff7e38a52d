"""Fits the cost model in runtime/speeds.py to this processor, and prints the figures to put there.

    python benchmarks/cost_model.py [wasm]

It times small synthetic models on one thread, each under several recipes, and finds the price of each kind of
work that predicts those times best. With `wasm` they run in onnxruntime-web, under Node.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from chromium import install
from common import print_table
from scipy.optimize import least_squares
from synthetic import Model, chain, convolutions, encoder, lookup, recurrent

from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.onnx_runtime.profile import profile
from bitwright.backends.onnx_runtime.session import Session
from bitwright.backends.processor import processor
from bitwright.backends.timing import latencies
from bitwright.graph.save import embed_weights
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of
from bitwright.recipes.catalog import FLOAT
from bitwright.recipes.encoder import Encoder
from bitwright.records import Tensors
from bitwright.stages import build, calibrate, prepare, smooth
from bitwright.stages.measure.latency import Latency
from bitwright.support.cache import Cache

PRODUCTS = ("8bit-static", "8bit-token", "8bit-nbits")
MODELS: list[tuple[Callable[[], Model], tuple[str, ...]]] = [
    *((partial(encoder, 2, *shape), PRODUCTS) for shape in ((256, 32), (320, 256), (512, 96), (1024, 160))),
    (partial(encoder, 6, 640, 1), PRODUCTS),  # which waits for memory
    (partial(encoder, 4, 64, 2), PRODUCTS[:1]),  # and this one for calls
    *(
        (partial(chain, op), PRODUCTS[:1])
        for op in ("Add", "Transpose", "LayerNormalization", "Gelu", "Softmax")
    ),
    *((partial(convolutions, *shape), PRODUCTS[:1]) for shape in ((64, 48, 3), (256, 12, 3), (96, 48, 1))),
    *((partial(convolutions, *shape), PRODUCTS[:1]) for shape in ((640, 12, 1), (192, 32, 3, 192))),
    (recurrent, ("8bit-dynamic",)),
    (lookup, ("8bit-float", "3bit-float")),
]
Predict = Callable[[Processor], float]
_IN_WASM = """
import { readFileSync } from 'node:fs';
import * as ort from 'onnxruntime-web';
ort.env.wasm.numThreads = 1;
const [files, inputs] = JSON.parse(readFileSync(0)), feeds = {}, runs = [];
for (const [name, type, values, shape] of inputs) feeds[name] = new ort.Tensor(type, values, shape);
for (const file of files) runs.push([await ort.InferenceSession.create(readFileSync(file)), []]);
for (const begun = performance.now(); runs[0][1].length < 5 || performance.now() < begun + 1500; )
  for (const [session, times] of runs) {
    const start = performance.now();
    await session.run(feeds);
    times.push((performance.now() - start) / 1000);
  }
console.log(JSON.stringify(runs.map(([, times]) => times)));
"""


def in_wasm(files: list[Path], inputs: Tensors) -> list[float]:
    given = [(name, x.dtype.name, x.ravel().tolist(), x.shape) for name, x in inputs.items()]
    times = subprocess.check_output(
        ["node", "--no-liftoff", "--input-type=module", "-e", _IN_WASM],
        cwd=install(Path("build", "node")),
        input=json.dumps([list(map(str, files)), given]).encode(),
    )
    return list(np.median(json.loads(times), axis=1))


def natively(files: list[Path], inputs: Tensors) -> list[float]:
    return latencies([partial(Session(file, 1), inputs) for file in files], 1.0)


def observations(
    make: Callable[[], Model], names: tuple[str, ...], wasm: bool
) -> Iterator[tuple[Predict, float]]:
    model, data = make()
    request = request_of({"effort": "quick"}, "error")
    with (
        open_inputs(model, data, request, None) as (_, prepared, split),
        tempfile.TemporaryDirectory() as home,
    ):
        task, none = prepare.survey(prepared, split, request.metric, 1), Cache(prepared.scratch)
        statistics = calibrate.calibrate(prepared, split, task, request.settings, none).statistics
        coder = Encoder(smoothed := smooth.smooth(prepared, statistics, task, none), request.target, none)
        nodes = profile(build.build(coder, {}), task.timed, prepared.scratch)
        latency = Latency(smoothed, task.shapes, nodes, processor_class(), 1)
        menus = {layer.name: request.target.menu(layer, smoothed) for layer in prepared.layers}
        plans = [
            {layer: menu.get(name, FLOAT) for layer, menu in menus.items()} for name in ("float", *names)
        ]
        files = [Path(home, f"{number}.onnx") for number in range(len(plans))]
        for choices, file in zip(plans, files, strict=True):
            onnx.save(embed_weights(build.build(coder, choices), prepared.scratch), file)

        def predict(choices: dict, kind: Processor) -> float:
            priced = replace(latency, processor=kind)
            return priced.other_seconds() + sum(priced.seconds(x, choices[x.name]) for x in prepared.layers)

        seconds = (in_wasm if wasm else natively)(files, task.timed)
        yield from zip([partial(predict, choices) for choices in plans], seconds, strict=True)


def main(name: str | None = None) -> None:
    seen, own = [pair for row in MODELS for pair in observations(*row, name == "wasm")], processor_class(name)
    start = np.log(list(own.nanoseconds.values()))

    def misses(logs: np.ndarray) -> np.ndarray:
        kind = replace(own, nanoseconds=dict(zip(own.nanoseconds, np.exp(logs), strict=True)))
        return np.log([predict(kind) / seconds for predict, seconds in seen])

    # A slight pull towards today's figures settles the prices that these models cannot tell apart.
    fitted = least_squares(lambda logs: np.append(misses(logs), 0.1 * (logs - start)), start).x
    print(f"{processor()}, class {own.name}: {len(seen)} timings\n")
    rows = zip(own.nanoseconds, np.exp(start), np.exp(fitted), strict=True)
    print_table(("work", "ns today", "ns fitted"), [(x, f"{old:.3g}", f"{new:.3g}") for x, old, new in rows])
    for name, logs in (("today", start), ("fitted", fitted)):
        off = np.expm1(np.abs(misses(logs)))
        print(f"{name}: off by {np.median(off):.0%} in the median, and {off.max():.0%} at most")


if __name__ == "__main__":
    main(*sys.argv[1:])
