"""T5 and Whisper from one command, in the loaders that their users run.

Needs the hub. Optimum's tests need `pip install optimum-onnx`, and the browser's Chromium and npm.
"""

import itertools
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from models.tiny import outputs

import bitwright
from bitwright.backends import REFERENCE
from bitwright.data.audio.features import extractor
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.model.writing.generator import Generator
from bitwright.records import DataOptions
from bitwright.records.generation import NOTHING, Rules
from bitwright.sources.resolve import resolve_model

pytestmark = pytest.mark.heavy
BROWSER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chromium.py"))
in_chromium, install = BROWSER["in_chromium"], BROWSER["install"]
WHO, DOES = (
    ("A child", "The old pilot", "My neighbour", "A grey cat"),
    ("paints", "repairs", "is selling", "sees"),
)
SENTENCES = [
    " ".join(x) for x in itertools.product(WHO, DOES, ("a boat.", "three red bicycles.", "the last train."))
]
PROMPTS = [f"translate English to German: {text}" for text in SENTENCES]
MOST = 12


def hum(number):
    """Two seconds of something like vowels. Whatever Whisper makes of it, every loader must make the same."""
    time = np.arange(32000) / 16000
    pitch = 2 * np.pi * (110 + 7 * number) * time + 9 * np.sin(5 * time)
    return (sum(np.sin(n * pitch) / n for n in range(1, 20)) * np.sin(4 * time) ** 2 / 4).astype(np.float32)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    home = tmp_path_factory.mktemp("t5") / "out"
    bitwright.quantize("google-t5/t5-small", PROMPTS, effort="quick", target="web").save(home)
    return home


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    home = tmp_path_factory.mktemp("whisper")
    for number in range(8):
        soundfile.write(home / f"{number}.flac", hum(number), 16000)
    bitwright.quantize("openai/whisper-tiny", home, 5, effort="quick", target="web", language="en").save(
        home / "out"
    )
    return home / "out"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    pytest.importorskip("playwright")
    if not (shutil.which("chromium") and shutil.which("npm")):
        pytest.skip("Chromium and npm are not installed")
    return install(Path(os.environ.get("BITWRIGHT_NODE_PROJECT") or tmp_path_factory.mktemp("node")))


def ours(folder, given):
    with resolve_model(folder, None, DataOptions()) as source:
        data_options, tokenizer, text = source.data_options, Tokenizer(folder), isinstance(given, str)
        rules = Rules.of(data_options.generation_config, None if text else "en")
        generator = Generator(*map(REFERENCE.open, source.graphs), rules)
    ids = np.array([tokenizer.encode(given)[0]]) if text else None
    inputs = (
        {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if text
        else {"input_features": extractor(data_options)(given)[None]}
    )
    (tokens,) = generator.write(generator.encode(inputs), MOST)
    return tokenizer.decode(tokens[tokens != NOTHING].tolist()).strip()


def test_optimum_translates_as_we_do(t5):
    model = pytest.importorskip("optimum.onnxruntime").ORTModelForSeq2SeqLM.from_pretrained(t5)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(t5)
    (tokens,) = model.generate(**tokenizer(PROMPTS[0], return_tensors="pt"), max_new_tokens=MOST)
    assert tokenizer.decode(tokens, skip_special_tokens=True) == ours(t5, PROMPTS[0])
    assert "Kind" in ours(t5, PROMPTS[0])


def test_optimum_transcribes_as_we_do(whisper):
    model = pytest.importorskip("optimum.onnxruntime").ORTModelForSpeechSeq2Seq.from_pretrained(whisper)
    processor = pytest.importorskip("transformers").AutoProcessor.from_pretrained(whisper)
    features = processor(hum(9), sampling_rate=16000, return_tensors="pt")
    (tokens,) = model.generate(**features, language="en", task="transcribe", max_new_tokens=MOST)
    assert processor.decode(tokens, skip_special_tokens=True).strip() == ours(whisper, hum(9)) != ""


def test_chromium_translates_as_we_do(t5, project):
    (found,) = in_chromium(project, t5, "text2text-generation", PROMPTS[:1], max_new_tokens=MOST)["result"]
    assert found["generated_text"] == ours(t5, PROMPTS[0])


def test_chromium_transcribes_as_we_do(whisper, project):
    options = {"language": "en", "task": "transcribe", "max_new_tokens": MOST}
    found = in_chromium(project, whisper, "automatic-speech-recognition", hum(9).tolist(), **options)[
        "result"
    ]
    assert found["text"].strip() == ours(whisper, hum(9)) != ""


def test_chromium_embeds_as_we_do(project, tmp_path):
    bitwright.quantize("Xenova/all-MiniLM-L6-v2", SENTENCES, effort="quick", target="web").save(
        home := tmp_path / "out"
    )
    found = np.array(
        in_chromium(project, home, "feature-extraction", SENTENCES[:4], pooling="mean")["result"]
    )
    wanted = [row["last_hidden_state"].mean(0) for row in outputs(home, SENTENCES[:4], samples_per_run=1)[0]]
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)
