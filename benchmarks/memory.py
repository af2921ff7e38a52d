"""Peak memory on a model over 2 GB with external data, and with ten times the calibration data."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import BITWRIGHT, print_table, watch
from onnx import helper

WIDTH, INNER = 2048, 4096


def write_model(folder: Path, blocks: int) -> Path:
    """Residual feed-forward blocks with random weights, written a tensor at a time."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for block in range(blocks):
            for name, shape in ((f"up{block}", (WIDTH, INNER)), (f"down{block}", (INNER, WIDTH))):
                raw = (rng.standard_normal(shape, np.float32) * np.float32(0.5 / shape[0] ** 0.5)).tobytes()
                tensor = onnx.TensorProto(
                    name=name,
                    dims=shape,
                    data_type=onnx.TensorProto.FLOAT,
                    data_location=onnx.TensorProto.EXTERNAL,
                )
                for key, value in (
                    ("location", "weights.bin"),
                    ("offset", file.tell()),
                    ("length", len(raw)),
                ):
                    tensor.external_data.add(key=key, value=str(value))
                file.write(raw)
                weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"x{block}", f"up{block}"], [f"a{block}"]),
                helper.make_node("Tanh", [f"a{block}"], [f"b{block}"]),
                helper.make_node("MatMul", [f"b{block}", f"down{block}"], [f"c{block}"]),
                helper.make_node("Add", [f"x{block}", f"c{block}"], [f"x{block + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["N", "T", WIDTH]) for n in (0, blocks)
    )
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def measure(label: str, blocks: int, files: int, tokens: int) -> list[object]:
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(1)
        model, out = write_model(folder, blocks), folder / "out.onnx"
        (folder / "data").mkdir()
        for number in range(files):
            np.savez(
                folder / "data" / f"{number}.npz", x0=rng.standard_normal((8, tokens, WIDTH), np.float32)
            )
        flags = ["--metric=error", "--effort=quick", "--prefer=speed", "-o", out]
        found = watch([*BITWRIGHT, "quantize", model, "--data", folder / "data", *flags], folder / "log")
        if found["exit"]:
            raise SystemExit((folder / "log").read_text())
        size = json.loads(Path(f"{out}.report.json").read_text())["size"]
        data = sum(path.stat().st_size for path in (folder / "data").iterdir())
        figures = (
            size["float_bytes"] / 1e9,
            data / 1e9,
            size["smaller"],
            found["peak"] / 1e9,
            found["peak"] / size["float_bytes"],
        )
        return [label, *(f"{figure:.2f}" for figure in figures), f"{found['seconds']:.0f}"]


if __name__ == "__main__":
    rows = [
        measure("256 samples", 1, 32, 32),
        measure("2,560 samples", 1, 320, 32),
        measure("over 2 GB", 34, 8, 2),
    ]
    print_table(("job", "model GB", "data GB", "smaller", "peak GB", "peak / model", "seconds"), rows)
