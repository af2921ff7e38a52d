"""Default results on labelled tasks whose inputs are unlike the samples, beside ONNX Runtime's quantizer.

    python benchmarks/labelled.py YARDSTICK [CASE ...]

YARDSTICK is the folder of the reference suite, whose labelled.py runs the command on a hub id and scores any
ONNX file of that model. Finished rows are kept in build/bench; delete one to measure it again.
"""

import json
import subprocess
import sys
from pathlib import Path

from common import BITWRIGHT, print_table

FOLDER = Path("build", "bench").absolute()
MODELS = {
    "search": "sentence-transformers/all-MiniLM-L6-v2",
    "search_from_captions": "sentence-transformers/all-MiniLM-L6-v2",
    "languages": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "answers": "distilbert/distilbert-base-cased-distilled-squad",
}
QUANTIZERS = ("default", "--no-stress", "ort_dynamic")
COLUMNS = {
    "claimed": "reported drop %",
    "expected": "expected drop %",
    "drop": "labelled drop %",
    "smaller": "smaller",
}


def peer_file(case: str) -> Path:
    """ONNX Runtime's dynamic int8, of the float export that bitwright measures."""
    name = MODELS[case].partition("/")[2]
    exported = FOLDER / f"{name}.onnx"
    quantized = FOLDER / f"{name}.ort_dynamic.onnx"
    if not quantized.exists():
        subprocess.run([*BITWRIGHT, "export", MODELS[case], "-o", exported], check=True, stdout=sys.stderr)
        peers = Path(__file__).with_name("peers.py")
        subprocess.run([sys.executable, peers, "ort_dynamic", exported, "", quantized], check=True)
    return quantized


def figures(yardstick: Path, case: str, quantizer: str) -> dict[str, float]:
    kept = FOLDER / f"labelled.{case}.{quantizer.lstrip('-')}.json"
    if not kept.exists():
        flags: list[str | Path] = []
        if quantizer == "ort_dynamic":
            flags = ["--score", peer_file(case)]
        elif quantizer != "default":
            flags = [quantizer]
        printed = subprocess.check_output(
            [sys.executable, yardstick / "labelled.py", case, *flags], text=True
        )
        kept.write_text(printed.splitlines()[-1])
    return json.loads(kept.read_text())


def main(yardstick: str, *cases: str) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in cases or MODELS:
        for quantizer in QUANTIZERS:
            found = figures(Path(yardstick), case, quantizer)
            rows.append([case, f"`{quantizer}`", *(f"{found[x]:.2f}" if x in found else "" for x in COLUMNS)])
    print_table(("case", "quantizer", *COLUMNS.values()), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
