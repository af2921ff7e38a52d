"""T5 and Whisper from their hub ids, beside ONNX Runtime's quantizer, as Optimum's `generate` runs them.

The expected drop is exp(KL) - 1 over the tokens that the float model writes for 64 other inputs. `words
changed` compares the two models' greedy texts. Whisper's speech is synthetic, and differs a little each time
that it is built. `smaller` is against the checkpoint, and `faster` is for 24 tokens on one thread.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from common import Options, make_parser, parse, print_table, quantize, usage_cells, watch

COLUMNS = {
    "expected": "expected drop %",
    "changed": "words changed %",
    "wer": "word error rate %",
    "smaller": "smaller",
    "faster": "faster",
}


@dataclass(frozen=True)
class Case:
    """A model, the name of its samples in its work folder, and the flag that bitwright gets."""

    hub_id: str
    samples: str
    flag: str


CASES = {
    "t5": Case("google-t5/t5-small", "examples.txt", "--max-length=64"),
    "whisper": Case("openai/whisper-tiny", "examples", "--language=en"),
}


def measure(name: str, options: Options) -> list[list[str]]:
    """Give the rows of the float model, the peer and bitwright."""
    case = CASES[name]
    source = options.work / name
    client_script = Path(__file__).with_name("optimum_client.py")
    client = [options.optimum_python, client_script, name, case.hub_id, options.data, source]

    if not (source / "ort_dynamic").exists():
        print(f"Building {source}", file=sys.stderr, flush=True)
        source.mkdir(parents=True, exist_ok=True)
        watch([*client, "build"], source / "log.txt")

    usage = options.results.keep(
        name, lambda folder: quantize(case.hub_id, source / case.samples, folder / "out", case.flag)
    )

    def score(folder: Path) -> dict[str, dict[str, float]]:
        ours = options.results.root / name / "out"
        watch([*client, "score", ours, folder / "scores.json"], folder / "log.txt")
        return json.loads((folder / "scores.json").read_text())

    rows = []
    for quantizer, figures in options.results.keep(f"{name}.scores", score, needs=[name]).items():
        row = [name, f"`{quantizer}`"]
        row += [f"{figures[key]:.2f}" if key in figures else "" for key in COLUMNS]
        if quantizer == "default":
            row += usage_cells(usage)
        rows.append(row)
    return rows


def main() -> None:
    parser = make_parser(__doc__, CASES)
    parser.add_argument(
        "--optimum-python",
        required=True,
        metavar="PYTHON",
        help="a Python with Optimum and its older transformers: `make .venv-loaders/.ready` makes one",
    )
    options = parse(parser, "generation")
    rows = []
    for name in options.cases:
        rows += measure(name, options)
    print_table(("case", "quantizer", *COLUMNS.values(), "seconds", "GiB"), rows)


if __name__ == "__main__":
    main()
