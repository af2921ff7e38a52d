"""How the runtime treats weights that compute in float, which decides its peak memory."""

import json
from pathlib import Path

import onnxruntime
from graphs import Net, relative, run
from recipes.staging import build, rounding_for, smoothed_model

from bitwright.recipes.targets import TARGETS


def throughout(net, recipe, data):
    with smoothed_model(net.model(), data) as smoothed:
        layers = smoothed.prepared.layers
        choices = {layer.name: TARGETS[0].recipes_for(layer, smoothed)[recipe] for layer in layers}
        return build(choices, rounding_for(smoothed, TARGETS[0]), smoothed, TARGETS[0])


def test_each_weight_is_widened_only_when_its_layer_is_due(tmp_path):
    net = Net()
    hidden = net.input("x", "N", 64)
    for _ in range(3):
        hidden = net.op("Softsign", net.op("MatMul", hidden, net.random(64, 64, scale=0.2)))
    net.output(hidden, "N", 64)
    data = {"x": net.random(32, 64)}

    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(throughout(net, "8bit-widened", data).SerializeToString(), options)
    session.run(None, data)
    events = json.loads(Path(session.end_profiling()).read_text())
    order = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
    assert [name for name in order if name != "Reshape"] == 3 * ["DequantizeLinear", "MatMul", "Softsign"]


def test_a_recurrent_weight_is_not_moved_about_in_float():
    net = Net()
    steps = net.op("Transpose", net.input("x", "N", 5, 48), perm=[1, 0, 2])
    weights = [net.random(2, 3 * 32, width, scale=0.2) for width in (48, 32)]
    states = net.op("GRU", steps, *weights, hidden_size=32, direction="bidirectional")
    net.output(net.op("Transpose", states, perm=[2, 0, 1, 3]), "N", 5, 2, 32)
    data = {"x": net.random(32, 5, 48)}

    made = throughout(net, "8bit-float", data)
    maker = {node.output[0]: node.op_type for node in made.graph.node}
    (gru,) = (node for node in made.graph.node if node.op_type == "GRU")
    assert [maker[name] for name in gru.input[1:3]] == ["Mul", "Mul"]
    assert relative(run(made, data), run(net.model(), data)) < 0.02
