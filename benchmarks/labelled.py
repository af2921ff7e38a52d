"""One command on a hub id, scored on labelled data that it never saw, beside ONNX Runtime's own int8.

    search                  all-MiniLM-L6-v2, quantized on 500 of Cranfield's documents; NDCG@10 in Cranfield
    search_from_captions    the same, but quantized on STS-B's captions
    languages               a multilingual MiniLM, quantized on English captions; STS-B in its worst language
    answers                 DistilBERT for SQuAD, quantized on half of XQuAD; F1 on the other half

The expected drop is the labelled one without the labels' noise, and is the one to hold against the budget.
`old index` is that drop when new queries search the float model's vectors. `smaller` is against the weights
in float32. `ort_dynamic` quantizes the float export that bitwright starts from, and needs no samples.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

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
from suite.labelled_tasks import FloatModel, score_answers, score_languages, score_search
from suite.runtime import stored_bytes

SAMPLE_DOCUMENTS = 500
GRAPH = "onnx/model.onnx"  # in an output folder
FLAGS = {"default": [], "no_stress": ["--no-stress"]}
QUANTIZERS = [*FLAGS, "ort_dynamic"]
COLUMNS = {
    "reported": "reported drop %",
    "expected": "expected drop %",
    "labelled": "labelled drop %",
    "old_index": "old index %",
    "smaller": "smaller",
}


def write_documents(data: Path, folder: Path) -> Path:
    documents = [text for text in public.shuffle(public.read_cranfield(data, "docs")) if text]
    path = folder / "examples.txt"
    path.write_text("\n".join(documents[:SAMPLE_DOCUMENTS]), "utf-8")
    return path


def write_captions(data: Path, folder: Path) -> Path:
    captions = [pair.first for pair in public.read_pairs(data, "dev")]
    path = folder / "examples.txt"
    path.write_text("\n".join(captions), "utf-8")
    return path


def write_questions(data: Path, folder: Path) -> Path:
    articles, _ = public.split_articles(data)
    path = folder / "examples.json"
    path.write_text(json.dumps({"version": "1.1", "data": articles}), "utf-8")
    return path


@dataclass(frozen=True)
class Case:
    """A model, the function that writes its samples into a folder, and the one that scores an ONNX file."""

    hub_id: str
    write_samples: Callable[[Path, Path], Path]
    score: Callable[[Path, FloatModel, Path], dict[str, float]]


CASES = {
    "search": Case("sentence-transformers/all-MiniLM-L6-v2", write_documents, score_search),
    "search_from_captions": Case("sentence-transformers/all-MiniLM-L6-v2", write_captions, score_search),
    "languages": Case(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", write_captions, score_languages
    ),
    "answers": Case("distilbert/distilbert-base-cased-distilled-squad", write_questions, score_answers),
}
open_float_model = cache(FloatModel)


def run_quantizer(case: Case, quantizer: str, data: Path, folder: Path) -> Usage:
    """Quantize the case's model into `folder / "out"`."""
    out = folder / "out"
    if quantizer in FLAGS:
        return quantize(case.hub_id, case.write_samples(data, folder), out, *FLAGS[quantizer])
    exported = folder / "float.onnx"
    watch([*BITWRIGHT, "export", case.hub_id, "-o", exported], folder / "log.txt")
    (out / GRAPH).parent.mkdir(parents=True)
    return run_peer(quantizer, exported, out / GRAPH)


def score(case: Case, out: Path, options: Options) -> dict[str, float]:
    """Score the model in a quantizer's output folder."""
    model = out / GRAPH
    float_model = open_float_model(case.hub_id, options.work / "labelled")
    figures = case.score(model, float_model, options.data)
    figures["smaller"] = float_model.weight_bytes / stored_bytes(model)
    report = Path(f"{model}.report.json")
    if report.exists():
        figures["reported"] = json.loads(report.read_text("utf-8"))["accuracy"]["drop"]
    return figures


def measure(case_name: str, quantizer: str, options: Options) -> list[str]:
    """Give the cells of one quantizer's figures."""
    case = CASES[case_name]
    results = options.results
    name = f"{case_name}/{quantizer}"
    if quantizer not in FLAGS:  # the peer takes no samples, so the two searches share its result
        name = f"{case.hub_id.partition('/')[2]}/{quantizer}"
    try:
        results.keep(name, partial(run_quantizer, case, quantizer, options.data))
    except CommandError as error:
        print(error, file=sys.stderr)
        return ["failed"]
    out = results.root / name / "out"
    figures = results.keep(f"{name}.scores", lambda _: score(case, out, options), needs=[name])
    return [f"{figures[key]:.2f}" if key in figures else "" for key in COLUMNS]


def main() -> None:
    parser = make_parser(__doc__, CASES)
    add_only(parser, QUANTIZERS)
    options = parse(parser, "labelled")
    rows = []
    for case_name in options.cases:
        for quantizer in options.only:
            rows.append([case_name, f"`{quantizer}`", *measure(case_name, quantizer, options)])
    print_table(("case", "quantizer", *COLUMNS.values()), rows)


if __name__ == "__main__":
    main()
