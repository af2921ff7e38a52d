"""Each target beside its runtime's own tool, run one sample at a time in that runtime.

WebGPU and QNN are emulated unless the machine has them, so they get fewer samples and no timing. WebGPU needs
a Vulkan driver, and for `webgpu-fp16` one with float16, such as that of a recent Mesa.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import CommandError, Options, Usage, make_parser, parse, print_table, quantize, run_peer
from suite.devices import Run, in_openvino, on_device
from suite.references import REFERENCES, build_reference
from suite.runtime import TIMED_ROUNDS, WARM_ROUNDS, Arrays, stored_bytes

TARGETS = ("openvino", "webgpu", "webgpu-fp16", "qnn")
CASES = [f"{model}-{target}" for target in TARGETS for model in ("minilm", "resnet50")]
PEERS = {"openvino": "nncf", "webgpu": "ort_4bit", "webgpu-fp16": "ort_float16", "qnn": "ort_qnn"}
WITHOUT_PEER = ("resnet50-webgpu",)  # ONNX Runtime's 4-bit quantizer leaves convolutions as they are
SAMPLES = {"openvino": 400, "minilm": 128, "resnet50": 32}  # the last two are for devices
HEADER = ("target", "model", "quantizer", "expected drop %", "agreement", "smaller", "faster", "on the CPU")


def speed_up(in_float: Run, quantized: Run, sample: Arrays) -> float:
    """Give the ratio of two models' median times. They take turns."""
    timings: dict[Run, list[float]] = {in_float: [], quantized: []}
    for _ in range(WARM_ROUNDS + TIMED_ROUNDS):
        for run, seconds in timings.items():
            start = time.perf_counter()
            run(sample)
            seconds.append(time.perf_counter() - start)
    before, after = (statistics.median(seconds[WARM_ROUNDS:]) for seconds in timings.values())
    return before / after


def measure(name: str, target: str, source: Path, model: Path) -> dict[str, float]:
    """Score a model in a target's runtime, against the float model in `source` on ONNX Runtime's CPU."""
    scorer = REFERENCES[name].scorer
    count = SAMPLES.get(target, SAMPLES[name])
    inputs = {key: array[:count] for key, array in np.load(source / "test.npz").items()}
    labels = inputs.pop("label")
    samples = [{key: array[place : place + 1] for key, array in inputs.items()} for place in range(count)]
    float_model = source / "model.onnx"

    figures = {"smaller": stored_bytes(float_model) / stored_bytes(model)}
    if target == "openvino":
        run = in_openvino(model, samples[0])
        figures["faster"] = speed_up(in_openvino(float_model, samples[0]), run, samples[0])
    else:
        run, figures["on_cpu"] = on_device(target, model, samples[0])
    predictions = np.concatenate([scorer.summarize(run(sample), sample) for sample in samples])
    return figures | scorer.compare(predictions, scorer.predict(float_model, inputs), labels)


def make_model(quantizer: str, target: str, source: Path, folder: Path) -> Usage:
    out = folder / "model.onnx"
    if quantizer == "bitwright":
        return quantize(source / "model.onnx", source / "calib.npz", out, f"--target={target}")
    return run_peer(quantizer, source / "model.onnx", out, source / "calib.npz")


def row(case: str, quantizer: str, options: Options) -> list[str]:
    name, _, target = case.partition("-")
    source = build_reference(name, options.data, options.work)
    key = f"{case}/{quantizer}"
    cells = [f"`{target}`", name, quantizer]
    try:
        options.results.keep(key, partial(make_model, quantizer, target, source))
    except CommandError as error:
        print(error, file=sys.stderr)
        return [*cells, "failed"]

    model = options.results.root / key / "model.onnx"
    figures = options.results.keep(f"{key}.figures", lambda _: measure(name, target, source, model), [key])
    cells += [f"{figures['expected']:.2f}", f"{figures['agreement']:.3f}", f"{figures['smaller']:.2f}"]
    cells.append(f"{figures['faster']:.2f}" if "faster" in figures else "")
    cells.append(str(figures.get("on_cpu", "")))
    return cells


def main() -> None:
    options = parse(make_parser(__doc__, CASES), "runtimes")
    rows = []
    for case in options.cases:
        rows.append(row(case, "bitwright", options))
        if case not in WITHOUT_PEER:
            rows.append(row(case, PEERS[case.partition("-")[2]], options))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
