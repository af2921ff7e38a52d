"""all-MiniLM-L6-v2 in Chromium: `--target web` beside the int8 file that transformers.js ships.

    python benchmarks/browser.py DATA

DATA has stsb/dev.csv. It needs Chromium and npm.
"""

import csv
import statistics
import sys
from pathlib import Path

from chromium import in_chromium, install
from common import print_table

import bitwright
from bitwright.sources.folder import companions
from bitwright.support.hub import download

MODEL, FOLDER = "Xenova/all-MiniLM-L6-v2", Path("build", "bench")


def main(data: str) -> None:
    rows = csv.reader(Path(data, "stsb", "dev.csv").read_text("utf-8").splitlines())
    texts, project = list(dict.fromkeys(row[0] for row in rows)), install(Path("build", "node"))
    if not (ours := FOLDER / "minilm.web").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        bitwright.quantize(MODEL, texts[8:][::2][:512], target="web", max_length=64).save(ours)
    theirs = download(
        MODEL, lambda files, _: [*companions(files), "onnx/model.onnx", "onnx/model_quantized.onnx"]
    )
    table = []
    for name, folder, dtype in (
        ("float", theirs, "fp32"),
        ("its own int8", theirs, "q8"),
        ("bitwright", ours, "q8"),
    ):
        runs = [
            in_chromium(project, folder, "feature-extraction", texts[:8], dtype, 9, pooling="mean")
            for _ in range(3)
        ]
        first, each = (
            statistics.median(x) for x in ([r["first"] for r in runs], [t for r in runs for t in r["times"]])
        )
        size = runs[0]["bytes"]
        table.append(
            (name, f"{size / 1e6:.1f}", f"{first:.1f}", f"{first + 8 * size / 2e7:.1f}", f"{1e3 * each:.0f}")
        )
    print_table(("file", "MB", "first result, s", "at 20 Mb/s (estimated), s", "8 sentences, ms"), table)


if __name__ == "__main__":
    main(*sys.argv[1:])
