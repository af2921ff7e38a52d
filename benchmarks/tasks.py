"""One command from a model's name and raw examples, scored on labelled data that the command never saw.

    python benchmarks/tasks.py DATA [TASK ...]

DATA holds the public sets: stsb/, imagenet/ and wikitext2/. The float scores and all preprocessing come from
transformers, so that a fault in bitwright's export or readers counts as a loss.
"""

import csv
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from common import BITWRIGHT, print_table, watch
from PIL import Image
from scipy.special import log_softmax
from scipy.stats import spearmanr

Model = Callable[[dict[str, np.ndarray]], np.ndarray]
PHOTOS_SHOWN, WINDOW, WINDOWS = 256, 128, 128


def in_torch(model: torch.nn.Module) -> Model:
    @torch.no_grad()
    def run(batch: dict[str, np.ndarray]) -> np.ndarray:
        return model(**{name: torch.from_numpy(x) for name, x in batch.items()})[0].numpy()

    model.float().eval()
    return run


def in_runtime(folder: Path) -> Model:
    session = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx")

    def run(batch: dict[str, np.ndarray]) -> np.ndarray:
        feed = {}
        for given in session.get_inputs():
            if given.name.startswith("past_key_values"):
                _, heads, _, width = given.shape
                feed[given.name] = np.zeros((len(batch["input_ids"]), heads, 0, width), np.float32)
            else:
                feed[given.name] = batch[given.name]
        return session.run([session.get_outputs()[0].name], feed)[0]

    return run


class Sentences:
    name, measure, sign = "Xenova/all-MiniLM-L6-v2", "STS-B test Spearman", 1
    original, kind = "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel

    def __init__(self, data: Path, folder: Path) -> None:
        dev, self.test = (
            list(csv.reader((data / "stsb" / f"{part}.csv").read_text("utf-8").splitlines()))
            for part in ("dev", "test")
        )
        unseen = {text for row in self.test for text in row[:2]}
        self.examples = folder / "sentences.txt"
        self.examples.write_text("\n".join(row[0] for row in dev if row[0] not in unseen), "utf-8")

    def score(self, model: Model) -> float:
        tokenizer, similarities = transformers.AutoTokenizer.from_pretrained(self.original), []
        for row in self.test:
            batch = dict(tokenizer(row[:2], padding=True, return_token_type_ids=True, return_tensors="np"))
            a, b = (model(batch) * batch["attention_mask"][..., None]).sum(1)
            similarities.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
        return spearmanr(similarities, [float(row[2]) for row in self.test])[0]


class Photographs:
    name = original = "microsoft/resnet-50"
    measure, sign, kind = "ImageNet top-1", 1, transformers.AutoModelForImageClassification

    def __init__(self, data: Path, folder: Path) -> None:
        files = list(np.random.default_rng(0).permutation(sorted((data / "imagenet").glob("*.jpg"))))
        self.examples, self.test = folder / "photos", files[PHOTOS_SHOWN:]
        self.examples.mkdir()
        for number, file in enumerate(files[:PHOTOS_SHOWN]):
            shutil.copyfile(file, self.examples / f"{number}.jpg")

    def score(self, model: Model) -> float:
        processor = transformers.ConvNextImageProcessorPil.from_pretrained(self.original)
        batches = (dict(processor(Image.open(f).convert("RGB"), return_tensors="np")) for f in self.test)
        return np.mean(
            [model(x).argmax() == int(f.name[:3]) for x, f in zip(batches, self.test, strict=True)]
        )


class Articles:
    name = original = "HuggingFaceTB/SmolLM2-135M-Instruct"
    measure, sign, kind = "WikiText-2 test perplexity", -1, transformers.AutoModelForCausalLM

    def __init__(self, data: Path, folder: Path) -> None:
        self.examples, self.test = data / "wikitext2" / "valid.txt", data / "wikitext2" / "test.txt"

    def score(self, model: Model) -> float:
        ids = transformers.AutoTokenizer.from_pretrained(self.original)(self.test.read_text("utf-8"))
        losses, places = [], np.arange(WINDOW)[None]
        for start in np.linspace(0, len(ids["input_ids"]) - WINDOW, WINDOWS, dtype=int):
            window = np.array([ids["input_ids"][start : start + WINDOW]])
            batch = {"input_ids": window, "attention_mask": np.ones_like(window), "position_ids": places}
            losses.append(-log_softmax(model(batch)[0, :-1], axis=-1)[places[0, :-1], window[0, 1:]])
        return np.exp(np.mean(losses))


TASKS = {task.__name__.lower(): task for task in (Sentences, Photographs, Articles)}


def measure(name: str, data: Path) -> list[object]:
    with tempfile.TemporaryDirectory() as scratch:
        task, out, log = TASKS[name](data, Path(scratch)), Path(scratch, "out"), Path(scratch, "log")
        found = watch([*BITWRIGHT, "quantize", task.name, "--data", task.examples, "-o", out], log)
        print(log.read_text(), file=sys.stderr)
        if found["exit"]:
            raise SystemExit(found["exit"])
        report = json.loads((out / "onnx" / "model.onnx.report.json").read_text())
        before, after = map(task.score, (in_torch(task.kind.from_pretrained(task.original)), in_runtime(out)))
    figures = 100 * task.sign * (1 - after / before), report["size"]["smaller"], report["speed"]["faster"]
    cost = f"{found['seconds']:.0f}", f"{found['peak'] / 2**30:.1f}"
    return [task.name, task.measure, f"{before:.4f}", f"{after:.4f}", *(f"{x:.2f}" for x in figures), *cost]


if __name__ == "__main__":
    print_table(
        ("model", "score", "float", "quantized", "drop %", "smaller", "faster", "seconds", "GiB"),
        [measure(name, Path(sys.argv[1])) for name in sys.argv[2:] or TASKS],
    )
