"""bitwright beside ONNX Runtime's quantizer and NNCF on five real models.

    python benchmarks/models.py YARDSTICK [CASE[:ROW] ...]

YARDSTICK is the folder of the reference suite, which builds the cases (build.py) and scores results on test
data that no quantizer sees (score.py). Finished rows are kept in build/bench; delete one to measure it again.
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
from common import BITWRIGHT, print_table, watch

import bitwright

FOLDER = Path("build", "bench")
ROWS = {
    "minilm": [
        "default",
        "--prefer=speed",
        "--prefer=size",
        "--effort=quick",
        "ort_dynamic",
        "ort_4bit",
        "nncf",
    ],
    "distilbert": ["default", "--prefer=speed", "--effort=quick", "ort_dynamic", "ort_4bit"],
    "resnet50": ["default", "--prefer=speed", "--max-drop=2", "--effort=quick", "ort_static", "nncf"],
    "vit": ["default", "--effort=quick", "ort_dynamic"],
    "smollm": ["default", "--max-drop=5", "--effort=quick", "ort_dynamic", "ort_4bit"],
}
# One recipe for all layers, each followed by the search at that file's size.
for width in (3, 4):
    ROWS["minilm"] += [f"all_{width}bit", f"search_{width}bit"]


def path_of(case: str, row: str) -> Path:
    return FOLDER / f"{case}.{row.lstrip('-')}.onnx"


def command(case: str, row: str, source: Path) -> list[object]:
    model, data, out = source / "model.onnx", source / "calib.npz", path_of(case, row)
    kind, _, width = row.partition("_")
    if kind in ("ort", "nncf"):
        return [sys.executable, Path(__file__).with_name("peers.py"), row, model, data, out]
    flags = [] if row == "default" else [row]
    if kind == "all":
        layers = bitwright.inspect(model)["layers"]
        recipes = {x["name"]: f"{width}-{'float' if x['op'] == 'Gather' else 'static'}" for x in layers}
        bitwright.Plan(recipes).save(out.with_suffix(".json"))
        flags = ["--plan", str(out.with_suffix(".json")), "--max-drop=100"]
    elif kind == "search":
        flags = [f"--max-size={path_of(case, f'all_{width}').stat().st_size}", "--prefer=speed"]
    return [*BITWRIGHT, "quantize", model, "--data", data, "-o", out, *flags]


def measure(case: str, row: str, score: ModuleType) -> None:
    out = path_of(case, row)
    if not out.with_suffix(".result").exists():
        found = watch(command(case, row, score.ROOT / case), out.with_suffix(".log"))
        if found["exit"] == 0:
            found |= list(score.score(case, [out]))[1]
        out.with_suffix(".result").write_text(json.dumps(found))
        print(case, row, found, file=sys.stderr, flush=True)


def table_rows(case: str, score: ModuleType) -> list[list[object]]:
    """Latencies are measured anew, all of a case's models in turn in one run."""
    results = {row: path_of(case, row).with_suffix(".result") for row in ROWS[case]}
    found = {row: json.loads(path.read_text()) for row, path in results.items() if path.exists()}
    made = [row for row, result in found.items() if result["exit"] == 0]
    with np.load(score.ROOT / case / "calib.npz") as data:
        batch = {name: data[name][: score.TIMED_BATCH.get(case, 1)] for name in data}
    seconds = score.latencies(
        [score.ROOT / case / "model.onnx", *(path_of(case, row) for row in made)], batch
    )
    rows = [[case, f"`{row}`", "failed", "", "", "", "", ""] for row in found if row not in made]
    for row, latency in zip(made, seconds[1:], strict=True):
        result = found[row]
        figures = result["expected"], result["drop"], result["smaller"], seconds[0] / latency
        cost = f"{result['seconds']:.0f}", f"{result['peak'] / 2**30:.1f}"
        rows.append([case, f"`{row}`", *(f"{figure:.2f}" for figure in figures), *cost])
    return rows


def main(yardstick: str, *wanted: str) -> None:
    sys.path.insert(0, yardstick)
    score = importlib.import_module("score")
    FOLDER.mkdir(parents=True, exist_ok=True)
    asked = [name.partition(":") for name in wanted or ROWS]
    for case, _, only in asked:
        subprocess.run(
            [sys.executable, Path(yardstick, "build.py"), case], check=True, stdout=subprocess.DEVNULL
        )
        for row in [only] if only else ROWS[case]:
            measure(case, row, score)
    rows = [row for case, _, only in asked if not only for row in table_rows(case, score)]
    print_table(
        ("case", "row", "expected drop %", "labelled drop %", "smaller", "faster", "seconds", "GiB"), rows
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
