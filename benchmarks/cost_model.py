"""Fits the cost model to this processor, and prints the figures to put in backends/cost_model.py.

It does what `bitwright tune` does, and shows the class's own figures beside the fitted ones. With `wasm` the
models run in onnxruntime-web, under Node. With `--work`, it then tries the fitted costs on the real models
that models.py has built there.
"""

import argparse
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from chromium import install
from common import HOME, print_table

from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.processor import host
from bitwright.jobs.tune import Timer, time_case, time_cases, time_natively
from bitwright.records import Tensors
from bitwright.stages.tune.fit import fit, misses
from bitwright.stages.tune.suite import Case

RECIPES = ("8bit-static", "8bit-token")
SAMPLES = 6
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


def try_on(folder: Path, timer: Timer, processor: Processor) -> list[str]:
    """Give a real model's row: in float, and with each recipe for all the layers that take it."""
    model = onnx.load(folder / "model.onnx")
    samples = {name: array[:SAMPLES] for name, array in np.load(folder / "calib.npz").items()}
    timings = time_case(Case(lambda: (model, samples), RECIPES), timer)
    return [folder.name, *(f"{timing.predict(processor) / timing.seconds:.2f}" for timing in timings)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "processor", nargs="?", help="the class whose figures to start from (default: this machine's)"
    )
    parser.add_argument("--work", type=Path, metavar="FOLDER", help="where models.py keeps its float models")
    options = parser.parse_args()
    today = processor_class(options.processor)
    timer = time_in_wasm if today.name == "wasm" else time_natively

    timings = time_cases(timer)
    fitted = fit(timings, today)

    print(f"{host().name}, class {today.name}: {len(timings)} timings\n")
    rows = [
        (work, f"{price:.3g}", f"{fitted.nanoseconds[work]:.3g}") for work, price in today.nanoseconds.items()
    ]
    print_table(("work", "ns today", "ns fitted"), rows)
    for name, processor in (("today", today), ("fitted", fitted)):
        errors = misses(timings, processor)
        print(f"{name}: off by {np.median(errors):.0%} in the median, and {errors.max():.0%} at most")
    if options.work:
        print("\nThe estimated time over the measured one:\n")
        rows = [
            try_on(folder, timer, fitted)
            for folder in sorted(options.work.iterdir())
            if (folder / "calib.npz").exists()
        ]
        print_table(("case", "float", *RECIPES), rows)


if __name__ == "__main__":
    main()
