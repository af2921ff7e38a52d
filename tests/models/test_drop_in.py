"""One command from a hub id to a folder, which other people's loaders then run.

Needs the hub, Node with npm, and `pip install 'sentence-transformers[onnx]<6' 'transformers<5'`.
BITWRIGHT_NODE_PROJECT may name a folder where the npm packages are installed already.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import deep, kernels, replay
from models.tiny import outputs

import bitwright
from bitwright import tuning
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.sources.folder import companions
from bitwright.support.hub import download

pytestmark = pytest.mark.heavy

WHO = ("A child", "The old pilot", "My neighbour", "Every engineer", "A grey cat", "The committee")
DOES = ("paints", "argues about", "quietly repairs", "has never seen", "is selling", "dreams of")
WHAT = ("a wooden boat.", "the tax return.", "three red bicycles in the rain.", "the last train to Oslo.")
SENTENCES = [" ".join(words) for words in itertools.product(WHO, DOES, WHAT)]
ASKED = ["Where is the nearest station?", "Rain.", "Two dogs run across a field of snow at dawn."]

TRANSFORMERS_JS = """
import { env, pipeline } from '@huggingface/transformers';
const [folder, dtype, texts] = process.argv.slice(1);
env.allowRemoteModels = false;
const embed = await pipeline('feature-extraction', folder, { dtype });
console.log(JSON.stringify((await embed(JSON.parse(texts), { pooling: 'mean' })).tolist()));
"""
RUNTIME_WEB = """
import { readFileSync } from 'node:fs';
import * as ort from 'onnxruntime-web';
const [file, rows] = process.argv.slice(1);
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(file), { executionProviders: ['wasm'] });
const found = [];
for (const ids of JSON.parse(rows)) {
  const tensor = (values) => new ort.Tensor('int64', BigInt64Array.from(values, BigInt), [1, ids.length]);
  const { last_hidden_state } = await session.run({
    input_ids: tensor(ids),
    attention_mask: tensor(ids.map(() => 1)),
    token_type_ids: tensor(ids.map(() => 0)),
  });
  found.push(Array.from(last_hidden_state.data));
}
console.log(JSON.stringify(found));
"""
LOG_A_LOAD = """
import { readFileSync } from 'node:fs';
import * as ort from 'onnxruntime-web';
Object.assign(ort.env, { logLevel: 'verbose' }).wasm.numThreads = 1;
await ort.InferenceSession.create(readFileSync(process.argv[1]), { logSeverityLevel: 0 });
console.log(true);
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("drop_in")
    (home / "sentences.txt").write_text("\n".join(SENTENCES))
    command = ["quantize", "Xenova/all-MiniLM-L6-v2", "--data", "sentences.txt", "--effort", "quick"]
    subprocess.run([sys.executable, "-m", "bitwright", *command], cwd=home, check=True)
    return home / "all-MiniLM-L6-v2-quantized"


@pytest.fixture(scope="module")
def rows(folder):
    tokenizer = Tokenizer(folder)
    return [tokenizer.encode(text)[0] for text in ASKED]


@pytest.fixture(scope="module")
def ours(folder, rows):
    """Each text run alone, while the loaders run them as one padded batch."""
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    feeds = (
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in (np.array([row]) for row in rows)
    )
    return np.array([session.run(None, feed)[0][0].mean(0) for feed in feeds])


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node and npm are not installed")
    project = Path(os.environ.get("BITWRIGHT_NODE_PROJECT") or tmp_path_factory.mktemp("node"))
    if not (project / "node_modules").exists():
        packages = ["@huggingface/transformers", "onnxruntime-web"]
        subprocess.run(["npm", "install", "--prefix", project, "--ignore-scripts", *packages], check=True)

    def run(script, *arguments):
        command = ["node", "--input-type=module", "-e", script, *map(str, arguments)]
        done = subprocess.run(command, cwd=project, check=True, stdout=subprocess.PIPE, text=True)
        return json.loads(done.stdout.splitlines()[-1])

    return run


def cosines(left, right):
    left, right = (np.array(side) / np.linalg.norm(side, axis=1, keepdims=True) for side in (left, right))
    return (left * right).sum(1)


def test_sentence_transformers(folder, ours):
    pytest.importorskip("optimum.onnxruntime")
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder), backend="onnx")
    assert cosines(model.encode(ASKED), ours).min() > 0.9999


def test_sentence_transformers_runs_dense_modules_as_they_were_measured(tmp_path):
    pytest.importorskip("optimum.onnxruntime")
    library = pytest.importorskip("sentence_transformers")
    home, wanted = tmp_path / "dense", lambda files, _: [*companions(files), "onnx/model.onnx"]
    first = library.models.Transformer(str(download("Xenova/all-MiniLM-L6-v2", wanted)), backend="onnx")
    modules = [
        first,
        library.models.Pooling(384, "max"),
        library.models.Dense(384, 64),
        library.models.Normalize(),
    ]
    library.SentenceTransformer(modules=modules).save_pretrained(str(home), create_model_card=False)
    bitwright.quantize(home, SENTENCES, effort="quick").save(tmp_path / "out")
    found = [row["sentence_embedding"] for row in outputs(tmp_path / "out", ASKED * 2, samples_per_run=1)[0]]
    model = library.SentenceTransformer(str(tmp_path / "out"), backend="onnx")
    np.testing.assert_allclose(model.encode(ASKED * 2, batch_size=1), found, atol=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "q8"])  # its defaults under Node and in a browser
def test_transformers_js(dtype, folder, ours, node):
    assert cosines(node(TRANSFORMERS_JS, folder, dtype, json.dumps(ASKED)), ours).min() > 0.9999


def test_onnxruntime_web(folder, rows, ours, node):
    found = node(RUNTIME_WEB, folder / "onnx/model.onnx", json.dumps(rows))
    assert cosines([np.reshape(each, (-1, ours.shape[1])).mean(0) for each in found], ours).min() > 0.9999


def test_onnxruntime_web_leaves_nothing_to_unpack_on_a_call(node, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tuning, "LEAST_WEIGHTS_PER_STAGE", 1)
    onnx.save(model := replay(deep(), "3bit-static").model, path := tmp_path / "model.onnx")
    node(LOG_A_LOAD, path)
    (count,) = re.findall(r"All nodes placed on .*Number of nodes: (\d+)", capfd.readouterr().err)
    assert int(count) == kernels(model).total() < len(model.graph.node) / 3
