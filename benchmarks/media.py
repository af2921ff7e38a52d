"""A voice, a speech recognizer and a detector, each scored on its own task beside ONNX Runtime's quantizers.

    voice     a Piper voice, quantized on 128 sentences; whisper-tiny's word error rate on 60 others
    listen    wav2vec2-base-960h, quantized on some of LibriSpeech's speakers; the word error rate on others
    boxes     DETR, quantized on 200 ImageNet photographs; its average precision at IoU 0.5 on COCO's labels

The reported drop is the one that bitwright holds against its budget, without labels.
`faster` and `lighter` are against the float file, for one sample on one thread.
"""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    BITWRIGHT,
    CommandError,
    Options,
    Usage,
    add_only,
    make_parser,
    parse,
    print_table,
    quantize,
    run_peer,
    watch,
)
from suite import data as public
from suite import media_tasks as tasks
from suite.runtime import Arrays, cold_start, median_latencies, stored_bytes

QUANTIZERS = ["default", "ort_dynamic", "ort_static"]
PEER_SAMPLES = 8
TIMED_ROUNDS = 5
MODEL = "model.onnx"


def write_sentences(data: Path, folder: Path) -> tuple[Path, Iterator[Arrays]]:
    sentences = tasks.captions(data, "dev", 128)
    path = folder / "sentences.txt"
    path.write_text("\n".join(sentences), "utf-8")
    return path, tasks.voice_inputs(sentences)


def find_clips(data: Path, folder: Path) -> tuple[Path, Iterator[Arrays]]:
    clips = public.shuffle(tasks.clips(data, "calib"))
    return clips[0].parent, tasks.listener_inputs(clips)


def copy_photographs(data: Path, folder: Path) -> tuple[Path, Iterator[Arrays]]:
    photographs = sorted(public.locate(data, "imagenet").glob("*.jpg"))[::5]
    path = folder / "photographs"
    path.mkdir()
    for photograph in photographs:
        shutil.copy(photograph, path)
    return path, tasks.detector_inputs(photographs)


@dataclass(frozen=True)
class Case:
    """A model; what gives its samples, as a user has them and as the model's inputs; and what scores it."""

    name_on_hub: str
    samples: Callable[[Path, Path], tuple[Path, Iterator[Arrays]]]
    score: Callable[[Path, Path], float]
    dynamic_peer: str = "ort_dynamic_products"
    """Which leaves convolutions in float, unless the model has no other layers."""


CASES = {
    "voice": Case(f"{tasks.VOICES}/{tasks.VOICE}", write_sentences, tasks.score_voice, "ort_dynamic"),
    "listen": Case(tasks.LISTENER, find_clips, tasks.score_listener),
    "boxes": Case(tasks.DETECTOR, copy_photographs, tasks.score_detector),
}


def prepare(case: Case, data: Path, folder: Path) -> dict[str, str]:
    """Export the float model with its configs, and write the samples. The peers' go into `inputs`."""
    exported = folder / (MODEL if case.name_on_hub.endswith(".onnx") else "exported")
    watch([*BITWRIGHT, "export", case.name_on_hub, "-o", exported], folder / "log.txt")
    samples, all_inputs = case.samples(data, folder)
    (folder / "inputs").mkdir()
    for number, inputs in zip(range(PEER_SAMPLES), all_inputs, strict=False):
        np.savez(folder / f"inputs/{number:02}.npz", **inputs)
    graph = next(folder.rglob(MODEL))
    return {
        "model": str(exported),
        "graph": str(graph),
        "samples": str(samples),
        "inputs": str(folder / "inputs"),
    }


def run_quantizer(case: Case, quantizer: str, given: dict[str, str], folder: Path) -> Usage:
    peers = {"ort_dynamic": case.dynamic_peer, "ort_static": "ort_static_extremes"}
    if quantizer in peers:
        return run_peer(peers[quantizer], Path(given["graph"]), folder / MODEL, Path(given["inputs"]))
    return quantize(given["model"], Path(given["samples"]), folder / MODEL)


def reported_drop(model: Path) -> str:
    """Give the cell of what bitwright's own check found. The peers check nothing."""
    report = Path(f"{model}.report.json")
    return f"{json.loads(report.read_text('utf-8'))['accuracy']['drop']:.2f}" if report.exists() else ""


def costs(models: Sequence[Path], given: dict[str, str]) -> list[list[float]]:
    """Give how many times smaller, faster and lighter than the float model each one is."""
    inputs = dict(np.load(Path(given["inputs"], "00.npz")))
    files = [Path(given["graph"]), *models]
    seconds = median_latencies(files, inputs, TIMED_ROUNDS)
    peaks = [cold_start(file, inputs)["peak_bytes"] for file in files]
    figures = np.array([list(map(stored_bytes, files)), seconds, peaks]).T
    return (figures[0] / figures[1:]).tolist()


def measure(name: str, quantizers: Sequence[str], options: Options) -> list[list[str]]:
    """Give a case's rows."""
    case = CASES[name]
    results = options.results
    given = results.keep(f"{name}/float", partial(prepare, case, options.data))
    float_score = results.keep(
        f"{name}/float.score", lambda _: case.score(Path(given["graph"]), options.data)
    )
    rows = [[name, "float", "", f"{float_score:.2f}"]]

    models = {}
    for quantizer in quantizers:
        try:
            results.keep(f"{name}/{quantizer}", partial(run_quantizer, case, quantizer, given))
            models[quantizer] = results.root / name / quantizer / MODEL
        except CommandError as error:
            print(error, file=sys.stderr)
            rows.append([name, f"`{quantizer}`", "failed"])
    made = [f"{name}/{quantizer}" for quantizer in models]
    ratios = results.keep(
        f"{name}/costs.{'.'.join(models)}", lambda _: costs(list(models.values()), given), made
    )

    for (quantizer, model), key, own_ratios in zip(models.items(), made, ratios, strict=True):
        score = results.keep(f"{key}.score", lambda _, model=model: case.score(model, options.data), [key])
        rows.append(
            [
                name,
                f"`{quantizer}`",
                reported_drop(model),
                *(f"{figure:.2f}" for figure in (score, *own_ratios)),
            ]
        )
    return rows


def main() -> None:
    parser = make_parser(__doc__, CASES)
    add_only(parser, QUANTIZERS)
    options = parse(parser, "media")
    rows = []
    for name in options.cases:
        rows += measure(name, options.only, options)
    print_table(("case", "quantizer", "reported drop %", "score %", "smaller", "faster", "lighter"), rows)


if __name__ == "__main__":
    main()
