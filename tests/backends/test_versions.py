"""The release that a model is said to need is the first that runs it."""

import subprocess
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
from graphs import Net, deep, kernels, mlp, relative, replay, run
from releases import installed

from bitwright import tuning
from bitwright.backends.onnx_runtime.versions import oldest_runtime

RUN = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
np.save(sys.argv[3], session.run(None, dict(np.load(sys.argv[2])))[0])
"""
OPTIMIZE = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
"""
FIRST = {18: 15, 19: 16, 20: 17, 21: 18, 22: 21, 23: 24, 25: 24, 26: 25}


def at_opset(model, opset):
    next(entry for entry in model.opset_import if not entry.domain).version = opset
    model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    return model


@pytest.mark.parametrize(
    ("opset", "kind", "domain", "minor"),
    [
        *((opset, "Relu", "", minor) for opset, minor in FIRST.items()),
        (20, "QLinearMatMul", "", 17),
        (21, "QLinearMatMul", "", 20),
        (19, "DeformConv", "", 25),
        (17, "SparseAttention", "com.microsoft", 19),
        (17, "SparseAttention", "my.own", 15),
    ],
)
def test_what_a_model_needs(opset, kind, domain, minor):
    net = Net()
    model = at_opset(net.output(net.op(kind, net.input("x", 1), domain=domain), 1).model(), opset)
    assert oldest_runtime(model) == min((1, minor), oldest_runtime(at_opset(model, 1000)))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The Python of an environment with the first build of that release."""
    return partial(installed, tmp_path_factory.mktemp("releases"))


@pytest.mark.heavy
@pytest.mark.parametrize("opset", FIRST)
def test_the_named_release_runs_a_result_and_the_one_before_does_not(opset, release, tmp_path):
    net = mlp()
    model, inputs = at_opset(replay(net, "4bit-static").model, opset), net.data(4)
    files = [tmp_path / name for name in ("model.onnx", "inputs.npz", "found.npy")]
    onnx.save(model, files[0])
    np.savez(files[1], **inputs)
    _, minor = oldest_runtime(model)
    subprocess.run([release(minor), "-c", RUN, *files], check=True)
    assert relative(np.load(files[2]), run(model, inputs)) < 0.015
    if minor > 15:
        before = subprocess.run([release(minor - 1), "-c", RUN, *files], capture_output=True, text=True)
        assert "[ONNXRuntimeError]" in before.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("minor", [17, 18, 20, 22, 24])
def test_older_releases_leave_nothing_to_unpack_on_a_call(minor, release, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_WEIGHTS_PER_STAGE", 1)
    onnx.save(model := replay(deep(), "3bit-static").model, path := tmp_path / "model.onnx")
    subprocess.run([release(minor), "-c", OPTIMIZE, path, out := tmp_path / "optimized.onnx"], check=True)
    assert Counter(node.op_type for node in onnx.load(out).graph.node) == kernels(model)
