"""`--target openvino`, against OpenVINO's own API."""

import subprocess
import sys
from collections import Counter

import onnx
import pytest
from graphs import mlp, relative, replay, resnet, run, write
from targets.encoders import encoder

import bitwright
from bitwright.backends.openvino import session

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")


@pytest.fixture(autouse=True)
def installed(needs):
    needs("openvino")


def in_openvino(model, inputs):
    """Return the output, and the type of the input of each product and convolution that was run."""
    core = session.openvino().Core()
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", session.PRECISION)
    precisions = Counter()
    for node in compiled.get_runtime_model().get_ordered_ops():
        if node.get_rt_info()["layerType"].astype(str) in ("Convolution", "FullyConnected"):
            precisions[node.get_input_element_type(0).get_type_name()] += 1
    return compiled(inputs)[0], precisions


def test_an_encoder_is_checked_and_timed_there():
    net = encoder()
    result = bitwright.quantize(net.model(), net.data(), metric="error", target="openvino", effort="quick")
    runtime = result.report["runtime"]
    assert (runtime["name"], runtime["device"]) == ("OpenVINO", None)
    assert session.openvino().get_version().startswith(runtime["verified_with"])
    assert result.report["speed"]["faster"] > 0
    assert result.report["loading"]["quantized"]["peak_bytes"] > 0
    assert f"Runtime  OpenVINO {runtime['verified_with']}" in str(result)
    assert not {"Flatten", "If"} & {node.op_type for node in result.model.graph.node}

    inputs = net.data(16)
    found, _ = in_openvino(result.model, inputs)
    assert relative(found, run(net.model(), inputs)) < 0.06


def test_convolutions_with_packed_weights_run_in_integers():
    net = resnet()
    first, *others = (node.name for node in net.nodes if node.op_type == "Conv")
    plan = bitwright.Plan({first: "8bit-static"} | dict.fromkeys(others, "4bit-static"))
    result = bitwright.quantize(net.model(), net.data(), 1000, plan=plan, target="openvino", effort="quick")
    inputs = net.data(2)
    found, precisions = in_openvino(result.model, inputs)
    assert precisions["u8"] + precisions["i8"] >= len(others)
    assert relative(found, run(result.model, inputs)) < 0.03


def test_packed_weights_are_refused_where_the_convolution_would_run_in_float():
    with pytest.raises(bitwright.InputError, match="cannot have the recipe 4bit-static"):
        replay(resnet(), "4bit-static", target="openvino")


def test_compare_runs_the_second_model_there(no_benchmark):
    net = mlp()
    portable = replay(net, "8bit-static", target="onnx").model
    comparison = bitwright.compare(net.model(), portable, net.data(), target="openvino")
    assert comparison["runtime"] == "OpenVINO"
    assert 0 < comparison["accuracy"]["drop"] < 5
    assert comparison["speed"]["faster"] > 0

    net.nodes[-1] = onnx.helper.make_node(
        "Scaler", net.nodes[-1].input, ["y"], domain="ai.onnx.ml", offset=[0.0], scale=[1.0]
    )
    with pytest.raises(bitwright.InputError, match=r"Model B: OpenVINO .* cannot load the model"):
        bitwright.compare(mlp().model(), net.model(), net.data(), target="openvino")


def test_a_missing_package_is_named_before_any_work(tmp_path):
    model, data = write(tmp_path, mlp())
    script = "import sys; sys.modules['openvino'] = None; from bitwright.cli import main; main()"
    command = [sys.executable, "-c", script, "quantize", model, "--data", data, "--target", "openvino"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "bitwright[openvino]" in done.stderr
    assert "Traceback" not in done.stderr


def test_it_is_imported_without_its_telemetry():
    script = "import sys; from bitwright.backends.openvino.session import openvino; openvino()"
    script += "; print([name for name in sys.modules if name.startswith('openvino_telemetry')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
