"""Results load under the runtime's own cure for saturation, which rewrites each weight's zero point."""

import onnxruntime as ort
import pytest
from graphs import Net, recurrent, relative, replay, resnet, run

import bitwright


def square():
    net = Net()
    x = net.op("Relu", net.linear(net.input("x", "N", 96), 96, 96))
    return net.output(net.linear(x, 96, 96), "N", 96)


@pytest.mark.parametrize(
    ("make", "recipe", "target"),
    [
        (resnet, "8bit-static", "onnxruntime"),
        (square, "8bit-static", "onnx"),
        (square, "8bit-token", "onnxruntime"),
        (recurrent, "8bit-dynamic", "onnxruntime"),
    ],
)
def test_x64quantprecision(make, recipe, target):
    net = make()
    if make is recurrent:
        plan = bitwright.Plan(dict.fromkeys("wr", recipe))
        model = bitwright.quantize(net.model(), net.data(32), 1000, metric="error", plan=plan).model
    else:
        model = replay(net, recipe, net.data(32), target=target).model
    options, inputs = ort.SessionOptions(), net.data(4)
    options.add_session_config_entry("session.x64quantprecision", "1")
    found = ort.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]
    assert relative(found, run(model, inputs)) < 0.015
