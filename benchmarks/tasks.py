"""One command from a model's name and raw examples, scored on labelled data that the command never saw.

The float scores and all preprocessing come from transformers, so that a fault in bitwright's export or
readers counts as a loss. `smaller` and `faster` are those of bitwright's own report.
"""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import Options, make_parser, parse, print_table, quantize, usage_cells
from PIL import Image
from scipy.special import log_softmax
from suite import data as public
from suite.runtime import Arrays, open_session
from suite.scores import percent_lost, rank_correlation, unit_length

WINDOW_TOKENS = 128
WINDOWS = 128

Model = Callable[[Arrays], np.ndarray]  # from a batch to its first output


def in_torch(module: torch.nn.Module) -> Model:
    module.float().eval()

    @torch.no_grad()
    def run(batch: Arrays) -> np.ndarray:
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        return module(**tensors)[0].numpy()

    return run


def in_runtime(path: Path) -> Model:
    """Open an ONNX model. A decoder gets an empty cache."""
    session = open_session(path)
    first_output = session.get_outputs()[0].name

    def run(batch: Arrays) -> np.ndarray:
        feed = {}
        for given in session.get_inputs():
            if given.name.startswith("past_key_values"):
                _, heads, _, width = given.shape
                feed[given.name] = np.zeros((len(batch["input_ids"]), heads, 0, width), np.float32)
            else:
                feed[given.name] = batch[given.name]
        return session.run([first_output], feed)[0]

    return run


class Task(ABC):
    """A model, and the labelled data in the folder `data` that scores it.

    Attributes:
        hub_id: The model that bitwright gets.
        original: The same model, as transformers loads it.
        auto_class: The class that loads it.
        score_name: What `score` measures.
        lower_is_better: Whether a rise in the score is a loss.
    """

    hub_id: str
    original: str
    auto_class: type
    score_name: str
    lower_is_better = False

    def __init__(self, data: Path) -> None:
        self.data = data

    @abstractmethod
    def examples(self, folder: Path) -> Path:
        """Give the path of the raw examples for bitwright, after writing them into `folder` if need be."""

    @abstractmethod
    def score(self, model: Model) -> float:
        """Score a model on data other than the examples."""


class Sentences(Task):
    hub_id = "Xenova/all-MiniLM-L6-v2"
    original = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class = transformers.AutoModel
    score_name = "STS-B test Spearman"

    def examples(self, folder: Path) -> Path:
        path = folder / "sentences.txt"
        path.write_text("\n".join(public.read_untested_sentences(self.data)), "utf-8")
        return path

    def score(self, model: Model) -> float:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.original)
        pairs = public.read_pairs(self.data, "test")
        cosines = []
        for pair in pairs:
            texts = [pair.first, pair.second]
            batch = dict(tokenizer(texts, padding=True, return_token_type_ids=True, return_tensors="np"))
            unpadded = model(batch) * batch["attention_mask"][:, :, None]
            first, second = unit_length(unpadded.sum(axis=1))
            cosines.append(first @ second)
        return rank_correlation(np.array(cosines), np.array([pair.similarity for pair in pairs]))


class Photographs(Task):
    hub_id = "microsoft/resnet-50"
    original = hub_id
    auto_class = transformers.AutoModelForImageClassification
    score_name = "ImageNet top-1"

    def examples(self, folder: Path) -> Path:
        """The copies are renamed, since the photographs' own names give their classes away."""
        shown, _ = public.split_photographs(self.data)
        copies = folder / "photos"
        copies.mkdir()
        for number, photograph in enumerate(shown):
            shutil.copyfile(photograph, copies / f"{number}.jpg")
        return copies

    def score(self, model: Model) -> float:
        processor = transformers.ConvNextImageProcessorPil.from_pretrained(self.original)
        _, scored = public.split_photographs(self.data)
        is_right = []
        for photograph in scored:
            batch = dict(processor(Image.open(photograph).convert("RGB"), return_tensors="np"))
            is_right.append(model(batch).argmax() == public.class_of(photograph))
        return float(np.mean(is_right))


class Articles(Task):
    hub_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = hub_id
    auto_class = transformers.AutoModelForCausalLM
    score_name = "WikiText-2 test perplexity"
    lower_is_better = True

    def examples(self, folder: Path) -> Path:
        return public.locate(self.data, "wikitext2/valid.txt")

    def score(self, model: Model) -> float:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.original)
        tokens = tokenizer(public.read_wikitext(self.data, "test"))["input_ids"]
        places = np.arange(WINDOW_TOKENS)
        losses = []
        for start in np.linspace(0, len(tokens) - WINDOW_TOKENS, WINDOWS, dtype=int):
            window = np.array([tokens[start : start + WINDOW_TOKENS]])
            batch = {
                "input_ids": window,
                "attention_mask": np.ones_like(window),
                "position_ids": places[None],
            }
            log_probabilities = log_softmax(model(batch)[0, :-1], axis=1)
            losses.append(-log_probabilities[places[:-1], window[0, 1:]])
        return float(np.exp(np.mean(losses)))


CASES = {"sentences": Sentences, "photographs": Photographs, "articles": Articles}


def score_both(task: Task, model: Path, folder: Path) -> dict[str, float]:
    """Score the float model in torch, and bitwright's result in ONNX Runtime."""
    original = task.auto_class.from_pretrained(task.original)
    return {"float": task.score(in_torch(original)), "quantized": task.score(in_runtime(model))}


def measure(case: str, options: Options) -> list[str]:
    """Give a case's row of the table."""
    task = CASES[case](options.data)
    results = options.results
    usage = results.keep(case, lambda folder: quantize(task.hub_id, task.examples(folder), folder / "out"))
    model = results.root / case / "out" / "onnx" / "model.onnx"
    scores = results.keep(f"{case}.scores", partial(score_both, task, model), needs=[case])
    report = json.loads(Path(f"{model}.report.json").read_text("utf-8"))
    drop = percent_lost(scores["quantized"], scores["float"])
    if task.lower_is_better:
        drop = -drop
    return [
        task.hub_id,
        task.score_name,
        f"{scores['float']:.4f}",
        f"{scores['quantized']:.4f}",
        f"{drop:.2f}",
        f"{report['size']['smaller']:.2f}",
        f"{report['speed']['faster']:.2f}",
        *usage_cells(usage),
    ]


def main() -> None:
    options = parse(make_parser(__doc__, CASES), "tasks")
    rows = [measure(case, options) for case in options.cases]
    print_table(
        ("model", "score", "float", "quantized", "drop %", "smaller", "faster", "seconds", "GiB"), rows
    )


if __name__ == "__main__":
    main()
