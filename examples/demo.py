"""Quantize a real sentence encoder or, without a network, a small classifier trained on the spot."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
SENTENCES = Path(__file__).with_name("sentences.txt")
FOLDER = Path("build", "demo")


def sentence_encoder() -> list[str]:
    """Download the model, and return the arguments that quantize it."""
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx", revision=REVISION)
    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json", revision=REVISION)
    return [model, "--data", str(SENTENCES), "--tokenizer", tokenizer]


def small_classifier() -> list[str]:
    """Train a classifier of ten noisy clusters, and return the arguments that quantize it.

    Its hidden layer is random, and its last layer is fitted by ridge regression.
    """
    rng = np.random.default_rng(0)
    label = rng.integers(0, 10, 6000)
    centres = 0.3 * rng.standard_normal((10, 256))
    x = (centres[label] + rng.standard_normal((6000, 256))).astype(np.float32)
    first = (rng.standard_normal((256, 1024)) / 16).astype(np.float32)
    hidden = np.maximum(x[:5000] @ first, 0)
    targets = 8 * np.eye(10)[label[:5000]]
    last = np.linalg.solve(hidden.T @ hidden + 100 * np.eye(1024), hidden.T @ targets).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "first"], ["product"], "hidden"),
            helper.make_node("Relu", ["product"], ["features"]),
            helper.make_node("MatMul", ["features", "last"], ["logits"], "classifier"),
        ],
        "clusters",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 256])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(first, "first"), numpy_helper.from_array(last, "last")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    onnx.save(model, FOLDER / "clusters.onnx")
    np.savez(FOLDER / "clusters.npz", x=x[5000:], label=label[5000:])
    return [str(FOLDER / "clusters.onnx"), "--data", str(FOLDER / "clusters.npz")]


def main() -> int:
    FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        arguments = sentence_encoder()
        print(f"Quantizing {REPOSITORY} on the sentences in {SENTENCES.name}.", flush=True)
    except Exception as error:  # the hub's client has many ways to say that it cannot be reached
        print(f"Cannot download {REPOSITORY} ({type(error).__name__}): is there no network?")
        print("Quantizing a small classifier, trained on the spot, instead.", flush=True)
        arguments = small_classifier()
    command = [sys.executable, "-m", "bitwright", "quantize", *arguments, "-o", str(FOLDER / "model.onnx")]
    return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
