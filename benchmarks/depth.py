"""The time and memory that quantizing takes: by a model's depth, for a large model, and again from a cache.

6_blocks ... 60_blocks    synthetic encoders of width 256
bart                      facebook/bart-large-mnli on 500 pairs of sentences, with its export
cached                    distilbert four times in a row, with one --cache
"""

import csv
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from common import Options, Usage, make_parser, parse, print_table, quantize, usage_cells
from suite.data import read_pairs
from suite.references import build_reference

from bitwright.stages.tune.synthetic import encoder

LARGE_MODEL = "facebook/bart-large-mnli"
CACHED_RUNS = ("--max-drop=1", "--max-drop=0.5", "--prefer=size", "--max-size=30MB")


def synthetic_encoder(blocks: int, options: Options, folder: Path) -> dict[str, Usage]:
    model, samples = encoder(blocks, width=256, tokens=32, samples=256)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "samples.npz", **samples)
    flags = ["--metric=error", "--max-drop=10"]
    usage = quantize(folder / "model.onnx", folder / "samples.npz", folder / "out.onnx", *flags)
    return {f"{blocks} blocks": usage}


def large_model(options: Options, folder: Path) -> dict[str, Usage]:
    samples = folder / "pairs.csv"
    with samples.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["premise", "hypothesis"])
        for pair in read_pairs(options.data, "dev")[::3]:
            writer.writerow([pair.first, pair.second])
    flags = ["--text-column=premise", "--text-column=hypothesis"]
    return {LARGE_MODEL: quantize(LARGE_MODEL, samples, folder / "out", *flags)}


def cached(options: Options, folder: Path) -> dict[str, Usage]:
    source = build_reference("distilbert", options.data, options.work)
    cache = folder / "cache"
    usages = {}
    for flag in CACHED_RUNS:
        usage = quantize(
            source / "model.onnx", source / "calib.npz", folder / "out.onnx", "--cache", cache, flag
        )
        usages[f"distilbert, one cache, `{flag}`"] = usage
    shutil.rmtree(cache)
    return usages


CASES = {f"{blocks}_blocks": partial(synthetic_encoder, blocks) for blocks in (6, 15, 30, 60)}
CASES |= {"bart": large_model, "cached": cached}


def main() -> None:
    options = parse(make_parser(__doc__, CASES), "depth")
    rows = []
    for case in options.cases:
        usages = options.results.keep(case, partial(CASES[case], options))
        for label, usage in usages.items():
            rows.append([label, *usage_cells(usage)])
    print_table(("model", "seconds", "GiB"), rows)


if __name__ == "__main__":
    main()
