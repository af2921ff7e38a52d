"""Small random models with the inputs, outputs and configs of those in the guides, and data for them.

A folder on disk comes before a hub id of the same name, so the guides' commands run as they are written.
"""

import csv

import numpy as np
import onnx
import soundfile
from data.samples import VOCABULARY, bert_folder, sentences
from graphs import Net
from models import pairs, voices
from models.tiny import put
from PIL import Image

WIDTH = 64
RATE = 16000
SAMPLES = 48


def _token_vectors(net):
    ids = net.input("input_ids", "N", "T", dtype=np.int64)
    net.input("attention_mask", "N", "T", dtype=np.int64)
    vectors = net.op("Gather", net.random(len(VOCABULARY), WIDTH), ids)
    return net.op("Tanh", net.linear(vectors, WIDTH, WIDTH))


def _save_text_model(net, folder, **config):
    folder.parent.mkdir()
    bert_folder(folder, model_max_length=32)
    put(folder / "config.json", {"model_type": "bert", "hidden_size": WIDTH, **config})
    onnx.save(net.model(), folder / "model.onnx")


def write_reviews(home, texts):
    with (home / "reviews.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])


def search(home):
    net = Net()
    vectors = _token_vectors(net)
    net.input("token_type_ids", "N", "T", dtype=np.int64)
    net.output(vectors, "N", "T", WIDTH, name="last_hidden_state")
    _save_text_model(net, home / "sentence-transformers/all-MiniLM-L6-v2")
    (home / "documents.txt").write_text("\n".join(sentences(SAMPLES)), "utf-8")


def classifier(home):
    net = Net()
    first_word = net.op("Gather", _token_vectors(net), np.array(1), axis=1)
    net.output(net.linear(first_word, WIDTH, 2), "N", 2, name="logits")
    folder = home / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    _save_text_model(net, folder, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    write_reviews(home, sentences(SAMPLES))


def _cell_features(net, pixels, side):
    """[N, cells, WIDTH], for square cells of this side."""
    features = net.op("Tanh", net.conv(pixels, WIDTH, 3, side, side, strides=[side, side]))
    rows = net.op("Reshape", features, np.array([0, WIDTH, -1]))
    return net.op("Transpose", rows, perm=[0, 2, 1])


def _detr(folder):
    net = Net()
    cells = _cell_features(net, net.input("pixel_values", "N", 3, "H", "W"), side=8)
    queries = net.op("Gather", cells, np.arange(16), axis=1)
    net.output(net.op("Mul", net.linear(queries, WIDTH, 4), 8.0), "N", 16, 4, name="logits")
    net.output(net.op("Sigmoid", net.linear(queries, WIDTH, 4)), "N", 16, 4, name="pred_boxes")
    put(folder / "config.json", {"model_type": "detr", "id2label": {0: "cat", 1: "dog", 2: "car"}})
    size = {"shortest_edge": 32, "longest_edge": 64}
    put(folder / "preprocessor_config.json", {"image_processor_type": "DetrImageProcessor", "size": size})
    onnx.save(net.model(), folder / "model.onnx")


def yolo(home):
    net = Net()
    cells = _cell_features(net, net.input("images", 1, 3, 64, 64), side=8)
    boxes = net.op("Mul", net.op("Sigmoid", net.linear(cells, WIDTH, 4)), 64.0)
    scores = net.op("Sigmoid", net.op("Mul", net.linear(cells, WIDTH, 3), 8.0))
    predictions = net.op("Transpose", net.op("Concat", boxes, scores, axis=2), perm=[0, 2, 1])
    onnx.save(net.output(predictions, 1, 7, 64, name="output0").model(), home / "yolo.onnx")


def detector(home):
    _detr(home / "facebook/detr-resnet-50")
    yolo(home)
    rng = np.random.default_rng(0)
    (home / "photos").mkdir()
    for name in ["photo.jpg", *(f"photos/{number}.png" for number in range(SAMPLES))]:
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(home / name)


def voice(home):
    folder = home / "rhasspy/piper-voices/en/en_US/ljspeech/medium"
    folder.mkdir(parents=True)
    voices.save(folder, name="en_US-ljspeech-medium.onnx")
    (home / "sentences.txt").write_text("\n".join(voices.sentences(16)))


def speech(home):
    (home / "openai").mkdir()
    folder = pairs.folder(
        home / "openai/whisper-tiny", lang_to_id={"<|en|>": 6}, task_to_id={"transcribe": 9}
    )
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}
    put(folder / "preprocessor_config.json", extractor | {"sampling_rate": RATE})

    net = Net()
    frames = net.op("Transpose", net.input("input_features", "N", 80, 100), perm=[0, 2, 1])
    net.output(net.op("Tanh", net.linear(frames, 80, WIDTH)), "N", 100, WIDTH, name="last_hidden_state")
    onnx.save(net.model(), folder / "encoder_model.onnx")

    (home / "clips").mkdir()
    seconds = np.arange(RATE) / RATE
    for number in range(SAMPLES):
        pitch = 200 + 40 * number
        soundfile.write(home / f"clips/{number}.wav", np.sin(2 * np.pi * pitch * seconds) / 4, RATE)
