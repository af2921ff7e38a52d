"""The main job on files as users have them, with small models made here."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from data.samples import VOCABULARY, bert_folder, sentences
from onnx import numpy_helper, parser

import bitwright


def model(text, **weights):
    made = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> graph {text}')
    made.graph.initializer.extend(
        numpy_helper.from_array(w.astype(np.float32), n) for n, w in weights.items()
    )
    return made


def test_a_folder_and_a_text_file_give_a_folder(tmp_path):
    rng, home = np.random.default_rng(0), bert_folder(tmp_path / "encoder")
    text = """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 64] last_hidden_state)
        { rows = Gather(table, input_ids) last_hidden_state = MatMul(rows, mix) }"""
    weights = {"table": rng.normal(size=(len(VOCABULARY), 128)), "mix": rng.normal(size=(128, 64))}
    onnx.save(model(text, **weights), home / "model.onnx")
    (home / "config.json").write_text('{"hidden_size": 64}')
    (tmp_path / "texts.txt").write_text("\n".join(sentences(96)), "utf-16")
    command = [
        "quantize",
        "encoder",
        "--data",
        "texts.txt",
        "--pooling",
        "last",
        "--effort",
        "quick",
        "--json",
    ]
    done = subprocess.run([sys.executable, "-m", "bitwright", *command], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metric"]["name"] == "embedding"
    out = tmp_path / "encoder-quantized"
    assert (out / "onnx/model.onnx").stat().st_size < (home / "model.onnx").stat().st_size / 2
    assert json.loads((out / "1_Pooling/config.json").read_text())["pooling_mode_lasttoken"]


def test_a_stream_keeps_its_budget_on_its_own_state():
    rng = np.random.default_rng(0)
    text = """(float[1, 64] x, float[1, 96] state) => (float[1, 32] y, float[1, 96] new_state) {
        fresh = MatMul(x, into) kept = MatMul(state, loop) new_state = Add(fresh, kept)
        y = MatMul(new_state, out) }"""
    loop = 0.98 * np.linalg.qr(rng.normal(size=(96, 96)))[0]  # a long memory, so that errors build up
    original = model(text, into=rng.normal(size=(64, 96)), loop=loop, out=rng.normal(size=(96, 32)))
    result = bitwright.quantize(original, rng.normal(size=(800, 64)), 5, effort="quick", prefer="size")

    def stream(proto):
        session, state = (
            onnxruntime.InferenceSession(proto.SerializeToString()),
            np.zeros((1, 96), np.float32),
        )
        for x in np.random.default_rng(1).standard_normal((200, 1, 64), np.float32):
            y, state = session.run(None, {"x": x, "state": state})
            yield y

    wanted, found = (np.array(list(stream(proto))) for proto in (original, result.model))
    error = 100 * np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    assert error == pytest.approx(result.report["accuracy"]["drop"], rel=0.3)
