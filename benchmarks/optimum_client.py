"""The part of generation.py that runs in Optimum's environment. It also needs jiwer and piper-tts.

`build` writes a case's folder: Optimum's export in float/, the peer in ort_dynamic/, and the samples.
`score` runs those two and bitwright's output folder through `generate`, and writes their figures as JSON.
"""

import argparse
import json
import shutil
import time
import wave
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import jiwer
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModel, ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq
from scipy.io import wavfile
from scipy.signal import resample_poly
from suite import data as public
from suite.runtime import session_options, stored_bytes
from transformers import AutoProcessor

ENCODER = "encoder_model.onnx"
DECODER = "decoder_model_merged.onnx"
SAMPLE_PROMPTS = 512
SAMPLE_CLIPS = 192
TEST_INPUTS = 64
SENTENCE_WORDS = range(8, 21)
MAX_NEW_TOKENS = 64
TIMED_TOKENS = 24
WARM_ROUNDS = 2
TIMED_ROUNDS = 10
SAMPLE_RATE = 16_000  # Whisper's
VOICES = (
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "en/en_US/john/medium/en_US-john-medium.onnx",
    "en/en_GB/cori/high/en_GB-cori-high.onnx",
)

Inputs = Mapping[str, torch.Tensor]


class Case(ABC):
    """A model that writes text.

    Attributes:
        task: Optimum's name for what is exported.
        model_class: Optimum's class that runs the export.
        per_channel: Whether the peer gives each channel its own scale.
        forced_tokens: How many tokens after the first are set by the prompt, and so are not scored.
    """

    task: str
    model_class: type[ORTModel]
    per_channel: bool
    forced_tokens: int

    def __init__(self, hub_id: str, data: Path, folder: Path) -> None:
        self.hub_id = hub_id
        self.data = data
        self.folder = folder
        self.processor = AutoProcessor.from_pretrained(hub_id)

    def sentences(self, part: str, count: int) -> list[str]:
        """Draw distinct ASCII sentences of middling length from a part of STS-B."""
        usable = set()
        for pair in public.read_pairs(self.data, part):
            if pair.first.isascii() and len(pair.first.split()) in SENTENCE_WORDS:
                usable.add(pair.first)
        return public.shuffle(sorted(usable))[:count]

    @abstractmethod
    def write_samples(self) -> None:
        """Write the samples for bitwright into the case's folder, and any files that the test needs."""

    @abstractmethod
    def test_inputs(self) -> list[Inputs]:
        """Give the encoder's inputs for each test, as a batch of one."""

    @abstractmethod
    def generate(self, model: ORTModel, inputs: Inputs, **limits: int) -> torch.Tensor:
        """Decode greedily, and give the tokens with those of the prompt: (1, tokens)."""

    def labelled_scores(self, texts: Sequence[str]) -> dict[str, float]:
        """Score the texts that a model wrote against the truth, where that is known."""
        return {}


class Translation(Case):
    task = "text2text-generation-with-past"
    model_class = ORTModelForSeq2SeqLM
    per_channel = True
    forced_tokens = 0

    def _prompts(self, part: str, count: int) -> list[str]:
        return [f"translate English to German: {sentence}" for sentence in self.sentences(part, count)]

    def write_samples(self) -> None:
        prompts = self._prompts("dev", SAMPLE_PROMPTS)
        (self.folder / "examples.txt").write_text("\n".join(prompts) + "\n", "utf-8")

    def test_inputs(self) -> list[Inputs]:
        return [self.processor(prompt, return_tensors="pt") for prompt in self._prompts("test", TEST_INPUTS)]

    def generate(self, model: ORTModel, inputs: Inputs, **limits: int) -> torch.Tensor:
        return model.generate(**inputs, **limits, num_beams=1, do_sample=False)


class Transcription(Case):
    task = "automatic-speech-recognition-with-past"
    model_class = ORTModelForSpeechSeq2Seq
    per_channel = False
    forced_tokens = 3  # the language, the task, and "no timestamps"

    def write_samples(self) -> None:
        synthesize(self.sentences("dev", SAMPLE_CLIPS), self.folder / "examples")
        synthesize(self.sentences("test", TEST_INPUTS), self.folder / "test")

    def test_inputs(self) -> list[Inputs]:
        inputs = []
        for clip in sorted((self.folder / "test").glob("*.wav")):
            rate, pcm = wavfile.read(clip)
            sound = resample_poly(pcm / 2**15, SAMPLE_RATE, rate)
            inputs.append(self.processor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt"))
        return inputs

    def generate(self, model: ORTModel, inputs: Inputs, **limits: int) -> torch.Tensor:
        output = model.generate(
            **inputs,
            **limits,
            num_beams=1,
            do_sample=False,
            language="en",
            task="transcribe",
            return_dict_in_generate=True,  # the plain result leaves out the prompt
        )
        return output["sequences"]

    def labelled_scores(self, texts: Sequence[str]) -> dict[str, float]:
        normalize = self.processor.tokenizer.basic_normalize
        spoken = [normalize(sentence) for sentence in self.sentences("test", TEST_INPUTS)]
        heard = [normalize(text) for text in texts]
        return {"wer": 100 * jiwer.wer(spoken, heard)}


CASES = {"t5": Translation, "whisper": Transcription}


def synthesize(sentences: Sequence[str], folder: Path) -> None:
    """Write a clip of each sentence. Piper's voices take turns."""
    from piper import PiperVoice

    voices = []
    for name in VOICES:
        model = hf_hub_download("rhasspy/piper-voices", name)
        config = hf_hub_download("rhasspy/piper-voices", f"{name}.json")
        voices.append(PiperVoice.load(model, config))
    folder.mkdir(exist_ok=True)
    for number, sentence in enumerate(sentences):
        with wave.open(str(folder / f"{number:03}.wav"), "wb") as clip:
            voices[number % len(voices)].synthesize_wav(sentence, clip)


def build(case: Case) -> None:
    """Fill the case's folder. ort_dynamic/ appears last, and marks it as whole."""
    case.write_samples()
    exported = case.folder / "float"
    main_export(case.hub_id, exported, task=case.task, do_validation=False)
    for graph in list(exported.glob("*.onnx")):
        if graph.name not in (ENCODER, DECODER):  # the decoders that were merged
            graph.unlink()

    peer = case.folder / "ort_dynamic.part"
    shutil.copytree(exported, peer, dirs_exist_ok=True)
    for name in (ENCODER, DECODER):
        quantize_dynamic(
            exported / name,
            peer / name,
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=case.per_channel,
            extra_options={"EnableSubgraph": True},  # a merged decoder computes inside an If
        )
    peer.rename(case.folder / "ort_dynamic")


def graph_bytes(folder: Path) -> int:
    """Add up the two graphs, which lie in the folder or in its onnx/."""
    encoder = next(folder.rglob(ENCODER))
    return stored_bytes(encoder) + stored_bytes(encoder.with_name(DECODER))


def speed_ups(case: Case, models: Mapping[str, ORTModel], tests: Sequence[Inputs]) -> dict[str, float]:
    """Time the models in turn on the first tests, and give each one's median gain over the float model."""
    timings: dict[str, list[float]] = {name: [] for name in models}
    for inputs in tests[: WARM_ROUNDS + TIMED_ROUNDS]:
        for name, model in models.items():
            start = time.perf_counter()
            case.generate(model, inputs, min_new_tokens=TIMED_TOKENS, max_new_tokens=TIMED_TOKENS)
            timings[name].append(time.perf_counter() - start)
    gains = {}
    for name, seconds in timings.items():
        ratios = np.divide(timings["float"], seconds)
        gains[name] = float(np.median(ratios[WARM_ROUNDS:]))
    return gains


def next_token_log_probabilities(
    case: Case, model: ORTModel, tests: Sequence[Inputs], sequences: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Feed a model given (1, tokens) sequences, and give for each a (scored tokens, vocabulary) array."""
    predictions = []
    for inputs, tokens in zip(tests, sequences, strict=True):
        logits = model(**inputs, decoder_input_ids=tokens[:, :-1]).logits[0]
        predictions.append(torch.log_softmax(logits[case.forced_tokens :].double(), dim=1))
    return predictions


def expected_drop(predictions: Sequence[torch.Tensor], float_predictions: Sequence[torch.Tensor]) -> float:
    """Give exp(KL) - 1 in percent, with the divergence averaged over all tokens."""
    divergences = []
    for log_q, log_p in zip(predictions, float_predictions, strict=True):
        divergences.append(torch.sum(log_p.exp() * (log_p - log_q), dim=1))
    return 100 * torch.cat(divergences).mean().expm1().item()


def score(case: Case, ours: Path) -> dict[str, dict[str, float]]:
    """Give the figures of the float model, the peer, and bitwright's output folder."""
    torch.set_num_threads(1)
    folders = {"float": case.folder / "float", "ort_dynamic": case.folder / "ort_dynamic", "default": ours}
    models = {}
    for name, folder in folders.items():
        options = session_options(threads=1)
        models[name] = case.model_class.from_pretrained(folder, use_merged=True, session_options=options)
    tests = case.test_inputs()
    gains = speed_ups(case, models, tests)

    sequences = {}
    texts = {}
    for name, model in models.items():
        sequences[name] = [case.generate(model, inputs, max_new_tokens=MAX_NEW_TOKENS) for inputs in tests]
        texts[name] = [
            case.processor.decode(tokens[0], skip_special_tokens=True) for tokens in sequences[name]
        ]

    checkpoint = Path(hf_hub_download(case.hub_id, "model.safetensors"))
    float_predictions = next_token_log_probabilities(case, models["float"], tests, sequences["float"])
    figures = {}
    for name, model in models.items():
        predictions = float_predictions
        if name != "float":
            predictions = next_token_log_probabilities(case, model, tests, sequences["float"])
        figures[name] = {
            "expected": expected_drop(predictions, float_predictions),
            "changed": 100 * jiwer.wer(texts["float"], texts[name]),
            **case.labelled_scores(texts[name]),
            "smaller": checkpoint.stat().st_size / graph_bytes(folders[name]),
            "faster": gains[name],
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("hub_id")
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("folder", type=Path, help="the case's work folder")
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("build")
    scoring = steps.add_parser("score")
    scoring.add_argument("ours", type=Path, help="bitwright's output folder")
    scoring.add_argument("out", type=Path, help="the JSON file to write")
    options = parser.parse_args()

    case = CASES[options.case](options.hub_id, options.data, options.folder)
    if options.step == "build":
        build(case)
    else:
        options.out.write_text(json.dumps(score(case, options.ours)))


if __name__ == "__main__":
    main()
