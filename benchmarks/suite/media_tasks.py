"""Scores a voice, a speech recognizer and a detector on their own tasks, in their own libraries' terms."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from PIL import Image
from scipy.signal import resample_poly
from scipy.special import softmax

from suite import data as public
from suite.runtime import Arrays, open_session

VOICES = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LISTENER = "facebook/wav2vec2-base-960h"
DETECTOR = "facebook/detr-resnet-50"
TRANSCRIBER = "openai/whisper-tiny"
RATE = 16_000  # at which both recognizers hear
SAME_OBJECT = 0.5  # the IoU from which a box counts as found


def _run(model: Path, samples: Iterator[Arrays], outputs: Sequence[str]) -> Iterator[list[np.ndarray]]:
    session = open_session(model)
    for inputs in samples:
        yield session.run(list(outputs), inputs)


# A voice


def captions(data: Path, part: str, count: int) -> list[str]:
    """Pick so many whole sentences of a middling length from a part of STS-B, evenly in sorted order."""
    firsts = {pair.first for pair in public.read_pairs(data, part)}
    fitting = sorted(text for text in firsts if text.startswith("A ") and 40 < len(text) < 90)
    return fitting[:: len(fitting) // count][:count]


def _speaker(model: Path | str):
    from piper import PiperVoice

    return PiperVoice.load(model, hf_hub_download(VOICES, f"{VOICE}.json"))


def voice_inputs(sentences: Sequence[str]) -> Iterator[Arrays]:
    """Give what Piper feeds the voice for each sentence."""
    speaker = _speaker(hf_hub_download(VOICES, VOICE))
    config = speaker.config
    scales = np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32)
    for sentence in sentences:
        ids = np.array([speaker.phonemes_to_ids(speaker.phonemize(sentence)[0])])
        yield {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}


def score_voice(model: Path, data: Path) -> float:
    """Give the percent of words that a recognizer gets wrong in 60 sentences which the voice speaks."""
    import jiwer
    import transformers

    transformers.logging.set_verbosity_error()
    speaker = _speaker(model)
    recognizer = transformers.pipeline("automatic-speech-recognition", TRANSCRIBER)
    sentences = captions(data, "test", 60)
    heard = []
    for sentence in sentences:
        sound = np.concatenate([chunk.audio_float_array for chunk in speaker.synthesize(sentence)])
        resampled = resample_poly(sound, RATE, speaker.config.sample_rate)
        settings = {"language": "en", "max_new_tokens": 40, "num_beams": 1}
        heard.append(recognizer(resampled, generate_kwargs=settings)["text"])
    normalize = recognizer.tokenizer.normalize
    return 100 * jiwer.wer(list(map(normalize, sentences)), list(map(normalize, heard)))


# A speech recognizer


def clips(data: Path, part: str) -> list[Path]:
    """List the clips of a part of LibriSpeech: calib or test."""
    return sorted(public.locate(data, f"librispeech/{part}").glob("*.flac"))


def listener_inputs(files: Sequence[Path]) -> Iterator[Arrays]:
    """Give what transformers feeds the recognizer for each clip."""
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(LISTENER)
    for file in files:
        sound, rate = soundfile.read(file)
        yield {"input_values": extractor(sound, sampling_rate=rate, return_tensors="np").input_values}


def score_listener(model: Path, data: Path) -> float:
    """Give the percent of words that it gets wrong, of speakers whom no quantizer has heard."""
    import jiwer
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(LISTENER)
    with public.locate(data, "librispeech/transcripts.tsv").open(encoding="utf-8") as table:
        said = {Path(row["file"]).name: row["transcription"] for row in csv.DictReader(table, delimiter="\t")}
    files = clips(data, "test")
    results = _run(model, listener_inputs(files), ["logits"])
    heard = [tokenizer.decode(logits[0].argmax(axis=-1)) for (logits,) in results]
    return 100 * jiwer.wer([said[file.name] for file in files], heard)


# A detector


def detector_inputs(files: Sequence[Path]) -> Iterator[Arrays]:
    """Give what transformers feeds the detector for each photograph."""
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(DETECTOR)
    for file in files:
        yield {"pixel_values": processor(Image.open(file).convert("RGB"), return_tensors="np").pixel_values}


def _corners(boxes: np.ndarray) -> np.ndarray:
    centres, sizes = np.split(boxes, 2, axis=-1)
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def _overlaps(found: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """The IoU of boxes that are given by their centres and sizes, as (found, labelled)."""
    first = _corners(found)[:, None]
    second = _corners(labelled)[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    common = sides.clip(0).prod(axis=-1)
    areas = found[:, None, 2:].prod(axis=-1) + labelled[None, :, 2:].prod(axis=-1)
    return common / (areas - common)


def _hits(scores: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
    """Flag the boxes that find an object. The surest choose first, and each object is found once."""
    hits = np.zeros(len(scores), bool)
    for box in np.argsort(-scores):
        if overlaps[box].max(initial=0) >= SAME_OBJECT:
            hits[box] = True
            overlaps[:, overlaps[box].argmax()] = 0
    return hits


def score_detector(model: Path, data: Path) -> float:
    """Give its average precision on COCO's labels, in percent, with all classes pooled."""
    import transformers

    coco = public.locate(data, "coco")
    number_of = transformers.AutoConfig.from_pretrained(DETECTOR).label2id
    names = re.findall(r"\d+: (.+)", (coco / "classes.yaml").read_text("utf-8"))
    model_classes = np.array([number_of[name] for name in names])
    files = sorted(coco.glob("images/*.jpg"))
    results = _run(model, detector_inputs(files), ["logits", "pred_boxes"])

    all_scores = []
    all_hits = []
    objects = 0
    for file, (logits, boxes) in zip(files, results, strict=True):
        labels = np.array((coco / f"labels/{file.stem}.txt").read_text().split(), float).reshape(-1, 5)
        chances = softmax(logits[0], axis=-1)[:, :-1]  # the last class is "no object"
        same_class = chances.argmax(axis=1)[:, None] == model_classes[labels[:, 0].astype(int)]
        all_scores.append(chances.max(axis=1))
        all_hits.append(_hits(all_scores[-1], same_class * _overlaps(boxes[0], labels[:, 1:])))
        objects += len(labels)

    hits = np.concatenate(all_hits)[np.argsort(-np.concatenate(all_scores))]
    precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
    return 100 * float(precisions[hits].sum()) / objects
