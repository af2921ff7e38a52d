"""T5 and Whisper from their hub ids, beside ONNX Runtime's quantizer, as Optimum runs them.

    python benchmarks/generation.py YARDSTICK PYTHON [CASE ...]

PYTHON has Optimum, which needs an older transformers. Finished results are kept in build/bench.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from common import BITWRIGHT, print_table, watch

FOLDER = Path("build", "bench")
ROOT = Path(os.environ.get("YARDSTICK_DIR", Path.home() / ".cache" / "yardstick"))
CASES = {
    "t5": ("google-t5/t5-small", "examples.txt", ["--max-length=64"]),
    "whisper": ("openai/whisper-tiny", "examples", ["--language=en"]),
}
SCORES = {
    "expected": "expected drop %",
    "changed": "words changed %",
    "wer": "word error rate %",
    "smaller": "smaller",
    "faster": "faster",
}


def main(yardstick: str, python: str, *wanted: str) -> None:
    rows = []
    FOLDER.mkdir(parents=True, exist_ok=True)
    for case in wanted or CASES:
        (model, data, flags), out = CASES[case], FOLDER.resolve() / f"{case}.default"
        subprocess.run(
            [python, "-c", f"import generate; generate.build({case!r})"],
            check=True,
            env=os.environ | {"PYTHONPATH": yardstick},
        )
        if not (kept := out.with_suffix(".result")).exists():
            command = [*BITWRIGHT, "quantize", model, "--data", ROOT / case / data, "-o", out, *flags]
            run = watch(command, log := out.with_suffix(".log"))
            assert run["exit"] == 0, log.read_text()
            kept.write_text(json.dumps(run))
        run, lines = (
            json.loads(kept.read_text()),
            subprocess.check_output([python, Path(yardstick, "generate.py"), case, out]),
        )
        for found in map(json.loads, lines.splitlines()):
            cost = (
                (f"{run['seconds']:.0f}", f"{run['peak'] / 2**30:.1f}")
                if found["model"] == out.name
                else ("", "")
            )
            rows.append([case, found["model"], *(found.get(name, "") for name in SCORES), *cost])
    print_table(("case", "quantizer", *SCORES.values(), "seconds", "GiB"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
