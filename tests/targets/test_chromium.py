"""A folder made with `--target webgpu` runs in transformers.js on Chromium's WebGPU.

BITWRIGHT_NODE_PROJECT may name a folder that has transformers.js already.
"""

import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from graphs import relative, run
from models import chats
from tokenizers import Tokenizer

import bitwright
from bitwright.backends import REFERENCE
from bitwright.data.chat.template import ChatTemplate
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.load import parse
from bitwright.model.writing.replies import Replier

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not (shutil.which("npm") and shutil.which("chromium")), reason="needs npm and Chromium"
    ),
    pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning"),
]
ROOT = Path(__file__).parents[2]
SENTENCES = (ROOT / "examples/sentences.txt").read_text("utf-8").splitlines()


@pytest.fixture(scope="module")
def on_webgpu(needs, tmp_path_factory):
    needs("webgpu")
    chromium = runpy.run_path(str(ROOT / "benchmarks/chromium.py"))
    home = os.environ.get("BITWRIGHT_NODE_PROJECT") or tmp_path_factory.mktemp("node")
    project = chromium["install"](Path(home))

    def call(folder, task, given, **options):
        return chromium["in_chromium"](project, folder, task, given, "fp32", 0, "webgpu", **options)["result"]

    return call


def test_an_embedder(on_webgpu, tmp_path):
    options = {"effort": "quick", "target": "webgpu", "max_length": 32}
    graph = bitwright.quantize("Xenova/all-MiniLM-L6-v2", SENTENCES[:64], **options).save(tmp_path)
    (found,) = on_webgpu(tmp_path, "feature-extraction", SENTENCES[:1], pooling="mean")

    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    encoded = tokenizer.encode(SENTENCES[0])
    ids = np.array([encoded.ids[: sum(encoded.attention_mask)]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert relative(found, run(graph, inputs)[0].mean(axis=0)) < 1e-3


def test_a_chat_of_two_turns(on_webgpu, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    pytest.importorskip("torch").manual_seed(0)
    chats.save_model(pytest.importorskip("transformers"), tmp_path / "llama")
    result = bitwright.quantize(tmp_path / "llama", chats.some_chats(), 6, target="webgpu", effort="quick")
    assert any(recipe.endswith("nbits") for recipe in result.plan.layers.values())
    graph = result.save(tmp_path / "out")
    template = ChatTemplate(tmp_path / "out")
    replier = Replier(REFERENCE.open(graph), signature_of(parse(graph), graph))

    chat = []
    for question in ("w1 w2", "w3"):
        chat.append({"role": "user", "content": question})
        prompt, _ = template.prompt_and_reply(chat)
        (expected,) = replier.write(replier.read(np.array([prompt])), [chats.END], most=4)
        (answer,) = on_webgpu(tmp_path / "out", "text-generation", chat, max_new_tokens=4)
        chat = answer["generated_text"]
        assert chat[-1]["content"].replace(" ", "") == template.decode(expected.tolist())
