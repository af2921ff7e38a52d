"""`--tune-for arm` writes convolutions that XNNPACK takes."""

import re
import shutil
import subprocess

import onnx
import pytest
from graphs import relative, replay, resnet, run

import bitwright

pytestmark = [
    pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning"),
    pytest.mark.usefixtures("no_benchmark"),
]
# The last release that runs XNNPACK on a desktop without being built from source.
WITH_XNNPACK = "onnxruntime-web@1.16.3"
LOG_THE_PLACEMENT = """
delete globalThis.fetch; // or it would fetch its own file
const ort = require('onnxruntime-web');
Object.assign(ort.env, { logLevel: 'verbose' }).wasm.numThreads = 1;
const model = require('fs').readFileSync(process.argv[1]);
const options = { executionProviders: ['xnnpack'], logSeverityLevel: 0, logVerbosityLevel: 1 };
ort.InferenceSession.create(model, options);
"""


def zero_point_types(model):
    constants = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    return {constants[node.input[2]] for node in model.graph.node if node.op_type == "QuantizeLinear"}


@pytest.mark.parametrize(
    ("processor", "kind"), [("arm", onnx.TensorProto.INT8), ("avx2", onnx.TensorProto.UINT8)]
)
def test_the_processor_decides_the_type_of_the_activations(processor, kind):
    net = resnet()
    result = bitwright.quantize(net.model(), net.data(), tune_for=processor, effort="quick")
    assert zero_point_types(result.model) == {kind}


def test_a_phones_user_is_told_what_the_ort_format_undoes():
    assert ".ort" in str(replay(resnet(), "4bit-signed", tune_for="arm"))
    assert ".ort" not in str(replay(resnet(), "8bit-signed", tune_for="arm"))


def test_signed_codes_stand_for_the_same_values():
    net = resnet()
    data = net.data()
    signed, unsigned = (replay(net, recipe, data).model for recipe in ("8bit-signed", "8bit-static"))
    assert relative(run(signed, data, optimize=False), run(unsigned, data, optimize=False)) < 1e-6


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
def test_xnnpack_takes_every_convolution(tmp_path):
    subprocess.run(["npm", "install", "--prefix", tmp_path, "--ignore-scripts", WITH_XNNPACK], check=True)
    taken = {}
    for recipe in ("8bit-signed", "4bit-signed", "8bit-static"):
        onnx.save(replay(resnet(), recipe, runtime="1.16").model, tmp_path / "model.onnx")
        command = ["node", "-e", LOG_THE_PLACEMENT, "model.onnx"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        taken[recipe] = len(
            re.findall(r"\] +QLinearConv \(XnnpackExecutionProvider", log.stdout + log.stderr)
        )
    assert taken == {"8bit-signed": 6, "4bit-signed": 6, "8bit-static": 0}
