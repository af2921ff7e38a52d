"""The time to quantize: by a model's depth, for a large model, and again from a cache.

python benchmarks/depth.py YARDSTICK [SECTION ...]
"""

import csv
import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import BITWRIGHT, print_table, watch
from synthetic import encoder


def quantize(home: Path, model: object, data: Path, *flags: object) -> tuple[float, str]:
    """Seconds, and GiB."""
    found = watch([*BITWRIGHT, "quantize", model, "--data", data, "-o", home / "out", *flags], home / "log")
    print((home / "log").read_text(), file=sys.stderr)
    assert found["exit"] == 0
    return found["seconds"], f"{found['peak'] / 2**30:.1f}"


def depth(home: Path, _: Path) -> None:
    rows, model, data = [], home / "model.onnx", home / "data.npz"
    for blocks in (6, 15, 30, 60):
        made, samples = encoder(blocks, 256, 32, samples=256)
        onnx.save(made, model)
        np.savez(data, **samples)
        seconds, memory = quantize(home, model, data, "--metric=error", "--max-drop=10")
        rows.append((blocks, f"{seconds:.0f}", f"{seconds / blocks:.1f}", memory))
    print_table(("blocks", "seconds", "seconds a block", "GiB"), rows)


def large(home: Path, yardstick: Path) -> None:
    rows = list(csv.reader((yardstick / "../data/stsb/dev.csv").read_text("utf-8").splitlines()))
    with (data := home / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("premise", "hypothesis"), *(row[:2] for row in rows[::3])])
    columns = "--text-column=premise", "--text-column=hypothesis"
    seconds, memory = quantize(home, model := "facebook/bart-large-mnli", data, *columns)
    print_table(("model", "seconds", "GiB"), [(model, f"{seconds:.0f}", memory)])


def cached(home: Path, yardstick: Path) -> None:
    sys.path.insert(0, str(yardstick))
    case = importlib.import_module("score").ROOT / "distilbert"
    job = home, case / "model.onnx", case / "calib.npz", "--cache", home / "cache"
    rows = [
        (flag, f"{quantize(*job, flag)[0]:.0f}")
        for flag in ("--max-drop=1", "--max-drop=0.5", "--prefer=size", "--max-size=30MB")
    ]
    print_table(("distilbert, in turn", "seconds"), rows)


def main(yardstick: str, *wanted: str) -> None:
    for section in (depth, large, cached):
        if section.__name__ in wanted or not wanted:
            with tempfile.TemporaryDirectory() as home:
                section(Path(home), Path(yardstick))


if __name__ == "__main__":
    main(*sys.argv[1:])
