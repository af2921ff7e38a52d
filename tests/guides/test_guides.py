"""Each guide runs from start to finish, on the commands and code that its page shows.

`make test` uses stand-in models, and the clients that need no further install. The heavy tests use the real
models and every client. They need the hub, Node with npm, the environment `.venv-loaders`, and for the
detector `make bench-data`. BITWRIGHT_LOADERS, BITWRIGHT_NODE_PROJECT and BENCH_DATA may name other folders.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from guides import stand_ins
from guides.pages import ROOT, examples, run
from models import chats

GUIDES = ROOT / "docs/guides"
LOADERS_PYTHON = Path(os.environ.get("BITWRIGHT_LOADERS", ROOT / ".venv-loaders"), "bin/python").absolute()
PHOTOS = Path(os.environ.get("BENCH_DATA", ROOT / "build/bench/data"), "imagenet")
SENTENCES = ROOT / "examples/sentences.txt"
SPEAK = """
import sys, wave
import soundfile
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly

name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, name + ".json")))
for path, text in zip(sys.argv[1::2], sys.argv[2::2]):
    with wave.open(path, "wb") as file:
        voice.synthesize_wav(text, file, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    sound, rate = soundfile.read(path)
    soundfile.write(path, resample_poly(sound, 16000, rate), 16000)
"""


def needs_loaders(example):
    return bool(re.search(r"^from (optimum|sentence_transformers)\b", example.code, re.MULTILINE))


def command_for(example):
    if example.language == "sh":
        return ["bash", "-ec", example.code]
    if example.language == "js":
        return ["node", "--input-type=module", "-e", example.code]
    return [LOADERS_PYTHON if needs_loaders(example) else sys.executable, "-c", example.code]


def follow_with_stand_ins(guide, home):
    """Return what each example in Python printed."""
    printed = []
    for example in examples(GUIDES / guide):
        if example.language == "js" or needs_loaders(example):
            continue
        output = run(command_for(example), home)
        if example.language == "python":
            printed.append(output.strip())
    return printed


def test_search(tmp_path):
    stand_ins.search(tmp_path)
    (best,) = follow_with_stand_ins("search.md", tmp_path)
    assert f'"{best}"' in (GUIDES / "search.md").read_text("utf-8")
    assert (tmp_path / "minilm/onnx/model.onnx.report.html").exists()


def test_classifier(tmp_path):
    stand_ins.classifier(tmp_path)
    (label,) = follow_with_stand_ins("classifier.md", tmp_path)
    assert label in ("NEGATIVE", "POSITIVE")


def test_detector(tmp_path):
    stand_ins.detector(tmp_path)
    objects, shape = follow_with_stand_ins("detector.md", tmp_path)
    assert re.match(r"(cat|dog|car): \d+ x \d+", objects)
    assert shape == "(1, 7, 64)"


def test_speech(tmp_path):
    stand_ins.speech(tmp_path)
    follow_with_stand_ins("speech.md", tmp_path)
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx", "decoder_model_merged.onnx.report.html"):
        assert (tmp_path / "whisper/onnx" / name).exists()


def test_voice(tmp_path):
    stand_ins.voice(tmp_path)
    follow_with_stand_ins("voice.md", tmp_path)
    assert (tmp_path / "hello.wav").stat().st_size > 2000
    assert (tmp_path / "ljspeech.onnx.tokens.txt").exists()


def test_trees(tmp_path):
    _, by_lightgbm, by_runtime = follow_with_stand_ins("trees.md", tmp_path)
    assert by_lightgbm == by_runtime == "[1. 0.]"
    assert (tmp_path / "predictions.csv").read_text().startswith("id,")


def test_the_manual_names_the_releases_that_the_clients_are_tested_with():
    makefile = (ROOT / "Makefile").read_text("utf-8")
    for page in (ROOT / "docs").rglob("*.md"):
        for package, release in re.findall(r"([a-z-]+)(?:\[\w+\])?==(\d[\d.]+)", page.read_text("utf-8")):
            assert f" {package}=={release}" in makefile, page.name


@pytest.fixture(scope="module")
def node_modules(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node and npm are not installed")
    project = Path(os.environ.get("BITWRIGHT_NODE_PROJECT") or tmp_path_factory.mktemp("node"))
    packages = ["@huggingface/transformers", "wavefile"]
    if not all((project / "node_modules" / package).exists() for package in packages):
        subprocess.run(["npm", "install", "--prefix", project, "--ignore-scripts", *packages], check=True)
    return project.absolute() / "node_modules"


@pytest.fixture
def home(tmp_path, node_modules):
    if not LOADERS_PYTHON.exists():
        pytest.skip("Optimum's environment is missing: run `make .venv-loaders/.ready`")
    (tmp_path / "node_modules").symlink_to(node_modules)
    return tmp_path


def follow(guide, home, flags="--effort quick"):
    """Return what each client printed. The flags are added to each command, to shorten it."""
    printed = []
    for example in examples(GUIDES / guide):
        if example.language == "sh":
            run(["bash", "-ec", f"{example.code.strip()} {flags}"], home, offline=False)
        else:
            printed.append(run(command_for(example), home).strip())
    return printed


@pytest.mark.heavy
def test_search_with_minilm(home):
    shutil.copy(SENTENCES, home / "documents.txt")
    assert follow("search.md", home) == ["The train leaves at seven."] * 3


@pytest.mark.heavy
def test_chat_with_smollm(home):
    pytest.importorskip("onnxruntime_genai")
    sentences = SENTENCES.read_text("utf-8").splitlines()[:64]
    chats.save_chats(
        home / "chats.jsonl", [[{"role": "user", "content": f"Explain: {x}"}] for x in sentences]
    )
    for replies in follow("chat.md", home):
        assert "Paris" in replies
        assert "Seine" in replies


@pytest.mark.heavy
def test_classifier_with_distilbert(home):
    stand_ins.write_reviews(home, SENTENCES.read_text("utf-8").splitlines())
    assert ["POSITIVE" in answer for answer in follow("classifier.md", home)] == [True] * 3


@pytest.mark.heavy
def test_detector_with_detr(home):
    if not PHOTOS.exists():
        pytest.skip("The photographs are missing: run `make bench-data`")
    (home / "photos").mkdir()
    for photo in sorted(PHOTOS.glob("20*.jpg")):  # ImageNet's classes 200 to 209 are dogs
        shutil.copy(photo, home / "photos")
    shutil.copy(next(PHOTOS.glob("235_*.jpg")), home / "photo.jpg")
    stand_ins.yolo(home)
    # Ten small photographs hold so few objects that one lost box is a large drop.
    by_runtime, by_node, _ = follow("detector.md", home, "--effort quick --max-drop 25")
    assert "dog" in by_runtime
    assert "dog" in by_node


@pytest.mark.heavy
def test_speech_with_whisper(home):
    (home / "clips").mkdir()
    arguments = ["speech.wav", "The train leaves in the morning."]
    for number, text in enumerate(SENTENCES.read_text("utf-8").splitlines()[:12]):
        arguments += [f"clips/{number}.wav", text]
    run([LOADERS_PYTHON, "-c", SPEAK, *arguments], home, offline=False)
    assert follow("speech.md", home) == ["The train leaves in the morning."] * 2
