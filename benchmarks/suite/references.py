"""The five reference models, and their samples.

Each is built once into a folder of its own, which needs torch and transformers:

    model.onnx    the float model. bitwright has no part in making it
    calib.npz     the inputs that every quantizer gets
    test.npz      other inputs, and their `label`
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from suite import data as public
from suite.runtime import Arrays
from suite.scores import Classification, Embedding, LanguageModelling, Scorer

CALIBRATION_TEXTS = 512
TEXT_TOKENS = 64  # every sentence is padded or cut to this
WINDOW_TOKENS = 128  # of a language model's samples
CALIBRATION_WINDOWS = 128
TEST_WINDOWS = 64
CROP_SIDE = 224
MAX_TOKENS = 512  # the limit of an export's sequence axis
OPSET = 18


@dataclass(frozen=True)
class Reference:
    """A reference model.

    Attributes:
        hub_id: Its name on the Hugging Face hub.
        auto_class: The transformers class that loads it for export, or None if the hub has it as ONNX.
        make_samples: Takes the hub id and the data's folder, and gives the calibration and test arrays.
        scorer: How its accuracy is measured.
        timed_samples: The size of the batch on which its latency and memory are measured.
    """

    hub_id: str
    auto_class: str | None
    make_samples: Callable[[str, Path], tuple[Arrays, Arrays]]
    scorer: Scorer
    timed_samples: int = 1


def _encode(hub_id: str, texts: Sequence[str], input_names: Sequence[str]) -> Arrays:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(hub_id)
    encoding = tokenizer(
        texts, max_length=TEXT_TOKENS, padding="max_length", truncation=True, return_token_type_ids=True
    )
    return {name: np.asarray(encoding[name], dtype=np.int64) for name in input_names}


def _sentence_samples(hub_id: str, data: Path) -> tuple[Arrays, Arrays]:
    input_names = ["input_ids", "attention_mask", "token_type_ids"]
    sentences = public.shuffle(public.read_untested_sentences(data))
    calibration = _encode(hub_id, sentences[:CALIBRATION_TEXTS], input_names)
    pairs = public.read_pairs(data, "test")
    test = _encode(hub_id, public.sentences_of(pairs), input_names)
    test["label"] = np.repeat([pair.similarity for pair in pairs], 2)
    return calibration, test


def _review_samples(hub_id: str, data: Path) -> tuple[Arrays, Arrays]:
    """Scores on SST-2 are usually given for its dev part, so its test part is the one that calibrates."""
    input_names = ["input_ids", "attention_mask"]
    shown = public.shuffle(public.read_reviews(data, "test"))[:CALIBRATION_TEXTS]
    calibration = _encode(hub_id, [review.text for review in shown], input_names)
    scored = public.read_reviews(data, "dev")
    test = _encode(hub_id, [review.text for review in scored], input_names)
    test["label"] = np.array([review.label for review in scored])
    return calibration, test


def _photograph_samples(
    hub_id: str, data: Path, mean: Sequence[float], std: Sequence[float]
) -> tuple[Arrays, Arrays]:
    shown, scored = public.split_photographs(data)
    calibration = {"pixel_values": _pixels(shown, mean, std)}
    test = {"pixel_values": _pixels(scored, mean, std)}
    test["label"] = np.array([public.class_of(photograph) for photograph in scored])
    return calibration, test


def _pixels(photographs: Sequence[Path], mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """Crop the centre of each square photograph, and normalize it: (photographs, 3, side, side)."""
    pixels = np.empty((len(photographs), 3, CROP_SIDE, CROP_SIDE), np.float32)
    for index, path in enumerate(photographs):
        with Image.open(path) as photograph:
            margin = (photograph.width - CROP_SIDE) // 2
            centre = photograph.crop((margin, margin, margin + CROP_SIDE, margin + CROP_SIDE))
        scaled = np.asarray(centre, np.float32) / 255
        normalized = (scaled - np.float32(mean)) / np.float32(std)
        pixels[index] = np.moveaxis(normalized, 2, 0)
    return pixels


def _article_samples(hub_id: str, data: Path) -> tuple[Arrays, Arrays]:
    calibration = _windows(hub_id, public.read_wikitext(data, "valid"), CALIBRATION_WINDOWS)
    test = _windows(hub_id, public.read_wikitext(data, "test"), TEST_WINDOWS)
    return {"input_ids": calibration}, {"input_ids": test, "label": test}


def _windows(hub_id: str, text: str, count: int) -> np.ndarray:
    """Draw stretches of the text that do not overlap: (count, tokens)."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(hub_id)(text)["input_ids"]
    starts = public.shuffle(range(0, len(tokens) - WINDOW_TOKENS, WINDOW_TOKENS))
    return np.array([tokens[start : start + WINDOW_TOKENS] for start in starts[:count]])


REFERENCES = {
    "minilm": Reference("Xenova/all-MiniLM-L6-v2", None, _sentence_samples, Embedding(), timed_samples=8),
    "distilbert": Reference(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        _review_samples,
        Classification(),
        timed_samples=8,
    ),
    "resnet50": Reference(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        partial(_photograph_samples, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        Classification(),
    ),
    "vit": Reference(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        partial(_photograph_samples, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
        Classification(),
    ),
    "smollm": Reference(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", _article_samples, LanguageModelling()
    ),
}


def build_reference(case: str, data: Path, work: Path) -> Path:
    """Give the folder of a reference model, and build it first if it is not there.

    Args:
        case: A key of `REFERENCES`.
        data: The folder of the public data.
        work: The folder that holds each model's own.
    """
    folder = work / case
    if (folder / "test.npz").exists():
        return folder
    reference = REFERENCES[case]
    calibration, test = reference.make_samples(reference.hub_id, data)
    folder.mkdir(parents=True, exist_ok=True)
    if reference.auto_class is None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(reference.hub_id, "onnx/model.onnx"), folder / "model.onnx")
    else:
        _export_logits(reference.hub_id, reference.auto_class, calibration, folder / "model.onnx")
    np.savez(folder / "calib.npz", **calibration)
    # test.npz marks the folder as whole, so it comes last and at once.
    np.savez(folder / "test.part.npz", **test)
    (folder / "test.part.npz").replace(folder / "test.npz")
    return folder


def _export_logits(hub_id: str, auto_class: str, samples: Arrays, path: Path) -> None:
    """Export a model with torch's own exporter, for any size of batch and any length of text."""
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            named_inputs = dict(zip(samples, inputs, strict=True))
            return self.model(**named_inputs).logits

    pretrained = getattr(transformers, auto_class).from_pretrained(hub_id, attn_implementation="eager")
    pretrained.config.use_cache = False
    free_axes = {0: torch.export.Dim("batch")}
    if "input_ids" in samples:
        free_axes[1] = torch.export.Dim("sequence", max=MAX_TOKENS)
    # The exporter would take an axis of size 1 for a constant.
    example = tuple(torch.from_numpy(array[:2]) for array in samples.values())
    torch.onnx.export(
        Logits(pretrained.float()).eval(),
        example,
        path,
        input_names=list(samples),
        output_names=["logits"],
        dynamic_shapes={"inputs": (free_axes,) * len(samples)},
        opset_version=OPSET,
        external_data=False,
        verbose=False,
    )
