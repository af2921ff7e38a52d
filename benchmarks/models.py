"""bitwright beside ONNX Runtime's quantizer and NNCF on five real models.

    python benchmarks/models.py YARDSTICK [CASE ...]

YARDSTICK is the folder of the reference suite, which builds the cases (build.py) and scores results on test
data that no quantizer sees (score.py). Finished rows are kept in build/bench; delete one to measure it again.
"""

import importlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from common import BITWRIGHT, print_table, watch

import bitwright

FOLDER = Path("build", "bench")
_OURS = ["default", "--effort=quick"]
ROWS = {
    "minilm": [
        *_OURS,
        "--prefer=speed",
        "--prefer=size",
        "ort_dynamic",
        "ort_4bit",
        "all_3bit",
        "search_3bit",
    ],
    "distilbert": [*_OURS, "ort_dynamic", "ort_4bit"],
    "resnet50": [*_OURS, "nncf"],
    "vit": [*_OURS, "ort_dynamic"],
    "smollm": [*_OURS, "ort_dynamic"],
}
"""`all_3bit` is one recipe for all layers, and `search_3bit` the search at that file's size."""
SCORES = {
    "expected": "expected drop %",
    "drop": "labelled drop %",
    **{name: name for name in ("smaller", "faster", "lighter", "loads")},
}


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


def make(case: str, row: str, source: Path) -> dict[str, float]:
    kept = path_of(case, row).with_suffix(".result")
    if not kept.exists():
        kept.write_text(json.dumps(watch(command(case, row, source), kept.with_suffix(".log"))))
        print(case, row, kept.read_text(), file=sys.stderr, flush=True)
    return json.loads(kept.read_text())


def table_rows(case: str, score: ModuleType) -> Iterator[list[object]]:
    """All of a case's models are timed in turn, in one run."""
    runs = {row: make(case, row, score.ROOT / case) for row in ROWS[case]}
    made = [row for row, run in runs.items() if run["exit"] == 0]
    _, *scores = score.score(case, [path_of(case, row) for row in made])
    for row, found in zip(made, scores, strict=True):
        cost = f"{runs[row]['seconds']:.0f}", f"{runs[row]['peak'] / 2**30:.1f}"
        yield [case, f"`{row}`", *(f"{found[name]:.2f}" for name in SCORES), *cost]
    yield from ([case, f"`{row}`", "failed"] for row in runs if row not in made)


def in_its_report(case: str) -> list[object]:
    report = json.loads(Path(f"{path_of(case, 'default')}.report.json").read_text())
    speed, (chosen,) = report["speed"], (point for point in report["front"] if point["chosen"])
    figures = speed["faster"], chosen["estimated_faster"], speed["float_seconds"] / speed["rewritten_seconds"]
    return [case, *(f"{figure:.2f}" for figure in figures)]


def main(yardstick: str, *wanted: str) -> None:
    sys.path.insert(0, yardstick)
    score = importlib.import_module("score")
    FOLDER.mkdir(parents=True, exist_ok=True)
    cases = wanted or list(ROWS)
    subprocess.run(
        [sys.executable, Path(yardstick, "build.py"), *cases], check=True, stdout=subprocess.DEVNULL
    )
    rows = [row for case in cases for row in table_rows(case, score)]
    print_table(("case", "row", *SCORES.values(), "seconds", "GiB"), rows)
    print_table(("case", "faster", "estimated", "by exact rewrites alone"), list(map(in_its_report, cases)))


if __name__ == "__main__":
    main(*sys.argv[1:])
