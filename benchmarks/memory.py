"""Peak memory with ten times the calibration data, and on a model of over 2 GB with external data."""

import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from common import make_parser, parse, print_table, quantize
from onnx import helper

WIDTH = 2048
INNER_WIDTH = 4096
SAMPLES_A_FILE = 8
WEIGHTS_FILE = "weights.bin"


@dataclass(frozen=True)
class Job:
    """The blocks of a synthetic model, the files of its samples, and the tokens of each sample."""

    label: str
    blocks: int
    files: int
    tokens: int


CASES = {
    "few_samples": Job("256 samples", blocks=1, files=32, tokens=32),
    "many_samples": Job("2,560 samples", blocks=1, files=320, tokens=32),
    "large_model": Job("over 2 GB", blocks=34, files=8, tokens=2),
}


def append_weight(
    file: BinaryIO, name: str, shape: tuple[int, int], rng: np.random.Generator
) -> onnx.TensorProto:
    """Write a random (inputs, outputs) matrix at the end of the weights' file, and give its reference."""
    values = rng.standard_normal(shape, np.float32) * np.float32(0.5 / shape[0] ** 0.5)
    tensor = onnx.TensorProto(
        name=name, dims=shape, data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value=WEIGHTS_FILE)
    tensor.external_data.add(key="offset", value=str(file.tell()))
    tensor.external_data.add(key="length", value=str(values.nbytes))
    file.write(values.tobytes())
    return tensor


def write_model(folder: Path, blocks: int) -> Path:
    """Write residual feed-forward blocks with random weights, one tensor at a time."""
    rng = np.random.default_rng(0)
    nodes = []
    weights = []
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for block in range(blocks):
            weights.append(append_weight(file, f"up{block}", (WIDTH, INNER_WIDTH), rng))
            weights.append(append_weight(file, f"down{block}", (INNER_WIDTH, WIDTH), rng))
            nodes += [
                helper.make_node("MatMul", [f"x{block}", f"up{block}"], [f"a{block}"]),
                helper.make_node("Tanh", [f"a{block}"], [f"b{block}"]),
                helper.make_node("MatMul", [f"b{block}", f"down{block}"], [f"c{block}"]),
                helper.make_node("Add", [f"x{block}", f"c{block}"], [f"x{block + 1}"]),
            ]
    first = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["N", "T", WIDTH])
    last = helper.make_tensor_value_info(f"x{blocks}", onnx.TensorProto.FLOAT, ["N", "T", WIDTH])
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def write_samples(folder: Path, job: Job) -> Path:
    """Write a folder of .npz files of random samples."""
    rng = np.random.default_rng(1)
    samples = folder / "samples"
    samples.mkdir()
    for number in range(job.files):
        values = rng.standard_normal((SAMPLES_A_FILE, job.tokens, WIDTH), np.float32)
        np.savez(samples / f"{number}.npz", x0=values)
    return samples


def measure(job: Job, folder: Path) -> dict[str, float]:
    """Quantize a job's model. Its inputs are large, so they are not kept."""
    out = folder / "out.onnx"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model = write_model(Path(scratch), job.blocks)
        samples = write_samples(Path(scratch), job)
        data_bytes = sum(file.stat().st_size for file in samples.iterdir())
        usage = quantize(model, samples, out, "--metric=error", "--effort=quick", "--prefer=speed")
    size = json.loads(Path(f"{out}.report.json").read_text("utf-8"))["size"]
    return {"model_bytes": size["float_bytes"], "data_bytes": data_bytes, "smaller": size["smaller"], **usage}


def main() -> None:
    options = parse(make_parser(__doc__, CASES), "memory")
    rows = []
    for case in options.cases:
        figures = options.results.keep(case, partial(measure, CASES[case]))
        row = [
            CASES[case].label,
            f"{figures['model_bytes'] / 1e9:.2f}",
            f"{figures['data_bytes'] / 1e9:.2f}",
            f"{figures['smaller']:.2f}",
            f"{figures['peak'] / 1e9:.2f}",
            f"{figures['peak'] / figures['model_bytes']:.2f}",
            f"{figures['seconds']:.0f}",
        ]
        rows.append(row)
    print_table(("job", "model GB", "data GB", "smaller", "peak GB", "peak / model", "seconds"), rows)


if __name__ == "__main__":
    main()
