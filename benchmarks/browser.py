"""all-MiniLM-L6-v2 in Chromium: `--target web` beside the float and int8 files that transformers.js ships.

It needs Chromium and npm. The page is served from this machine, and the download is added by arithmetic.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

from chromium import in_chromium, install
from common import Options, make_parser, parse, print_table
from huggingface_hub import snapshot_download
from suite.data import read_pairs

import bitwright

MODEL = "Xenova/all-MiniLM-L6-v2"
SHIPPED_FILES = ["*.json", "onnx/model.onnx", "onnx/model_quantized.onnx"]
LABELS = {"float": "float", "int8": "the int8 that transformers.js ships", "web": "bitwright `--target web`"}
TIMED_SENTENCES = 8
SAMPLE_SENTENCES = 512
PAGE_LOADS = 3
CALLS_A_PAGE = 9  # after the first
BITS_A_SECOND = 20e6


def quantize_for_web(sentences: Sequence[str], folder: Path) -> None:
    """Quantize the model into `folder / "out"`, on sentences other than those that are timed."""
    samples = sentences[TIMED_SENTENCES::2][:SAMPLE_SENTENCES]
    bitwright.quantize(MODEL, samples, target="web", max_length=64).save(folder / "out")


def time_in_browser(project: Path, model: Path, dtype: str, sentences: list[str]) -> dict[str, float]:
    """Give the graph's `bytes`, and the median seconds of the `first` result and of a `later` call."""
    first_seconds = []
    later_seconds = []
    for _ in range(PAGE_LOADS):
        run = in_chromium(
            project, model, "feature-extraction", sentences, dtype, CALLS_A_PAGE, pooling="mean"
        )
        first_seconds.append(run["first"])
        later_seconds += run["times"]
    return {
        "bytes": run["bytes"],
        "first": statistics.median(first_seconds),
        "later": statistics.median(later_seconds),
    }


def time_cases(sentences: list[str], options: Options) -> dict[str, dict[str, float]]:
    """Time all the cases in one go, since times from different moments do not compare."""
    project = install(options.work / "node")
    timings = {}
    for case in options.cases:
        if case == "web":
            model = options.results.root / "web" / "out"
        else:
            model = Path(snapshot_download(MODEL, allow_patterns=SHIPPED_FILES))
        dtype = "fp32" if case == "float" else "q8"
        timings[case] = time_in_browser(project, model, dtype, sentences)
    return timings


def main() -> None:
    options = parse(make_parser(__doc__, LABELS), "browser")
    sentences = list(dict.fromkeys(pair.first for pair in read_pairs(options.data, "dev")))
    needs = []
    if "web" in options.cases:
        options.results.keep("web", lambda folder: quantize_for_web(sentences, folder))
        needs.append("web")
    name = f"times.{'+'.join(options.cases)}"
    timings = options.results.keep(name, lambda _: time_cases(sentences[:TIMED_SENTENCES], options), needs)

    rows = []
    for case, timing in timings.items():
        download_seconds = 8 * timing["bytes"] / BITS_A_SECOND
        row = [
            LABELS[case],
            f"{timing['bytes'] / 1e6:.1f}",
            f"{timing['first']:.1f}",
            f"{timing['first'] + download_seconds:.1f}",
            f"{1e3 * timing['later']:.0f}",
        ]
        rows.append(row)
    print_table(("file", "MB", "first result, s", "at 20 Mb/s (estimated), s", "8 sentences, ms"), rows)


if __name__ == "__main__":
    main()
