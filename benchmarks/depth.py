"""The time to quantize a synthetic transformer, from 6 to 60 blocks.

python benchmarks/depth.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import BITWRIGHT, print_table, watch
from synthetic import encoder


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as home:
        model, data = Path(home, "model.onnx"), Path(home, "data.npz")
        for blocks in (6, 15, 30, 60):
            made, samples = encoder(blocks, 256, 32, samples=256)
            onnx.save(made, model)
            np.savez(data, **samples)
            command = [*BITWRIGHT, "quantize", model, "--data", data, "--metric", "error", "--max-drop", 10]
            found = watch(command, Path(home, "log"))
            assert found["exit"] == 0, Path(home, "log").read_text()
            seconds = found["seconds"]
            rows.append((blocks, f"{seconds:.0f}", f"{seconds / blocks:.1f}", f"{found['peak'] / 2**30:.1f}"))
    print_table(("blocks", "seconds", "seconds a block", "GiB"), rows)


if __name__ == "__main__":
    main()
