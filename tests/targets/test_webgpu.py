"""`--target webgpu` and `webgpu-fp16`, on a Vulkan driver in software."""

import numpy as np
import onnx
import pytest
from graphs import Net, mlp, relative, replay, run
from onnx.reference import ReferenceEvaluator
from recipes.staging import build, rounding_for, smoothed_model
from targets.encoders import encoder

import bitwright
from bitwright.recipes.catalog import IN_FLOAT
from bitwright.recipes.targets import TARGETS
from bitwright.report.html import render_html

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
(HALF,) = (target for target in TARGETS if target.name == "webgpu-fp16")


@pytest.mark.parametrize("target", ["webgpu", "webgpu-fp16"])
def test_an_encoder_runs_on_the_device_and_is_not_timed(needs, target):
    needs(target)
    net = encoder()
    result = bitwright.quantize(net.model(), net.data(), metric="error", target=target, effort="quick")
    report = result.report
    device = report["runtime"]["device"]
    assert device["calls"] >= 4
    assert 0 < device["error"] == pytest.approx(device["cpu_error"], rel=0.05)
    assert set(device["on_cpu"]) <= {"Unsqueeze", "Cast", "Shape", "Gather", "Concat"}, "shapes and the mask"
    assert report["size"]["smaller"] > 3.5

    assert {report["speed"][key] for key in ("faster", "seconds", "float_seconds")} == {None}
    assert {point["estimated_faster"] for point in report["front"]} == {None}
    assert "Speed    not measured" in str(result)
    assert "not timed" in repr(result)
    page = render_html(report)
    assert "measured on the CPU" in page
    assert "as fast" not in page


def test_blocks_stay_packed_on_the_device(needs):
    needs("webgpu")
    result = replay(mlp(), "4bit-nbits", target="webgpu", effort="quick")
    device = result.report["runtime"]["device"]
    assert device["on_cpu"] == {}
    assert device["error"] == pytest.approx(device["cpu_error"], rel=0.02)
    products = [node for node in result.model.graph.node if node.op_type == "MatMulNBits"]
    assert [onnx.helper.get_node_attr_value(node, "accuracy_level") for node in products] == [0, 0, 0]


def test_compare_fails_a_file_that_the_device_would_mostly_not_run(needs, no_benchmark):
    needs("webgpu")
    net = mlp()
    for_the_cpu = replay(net, "8bit-static").model
    comparison = bitwright.compare(net.model(), for_the_cpu, net.data(), 50, target="webgpu")
    assert comparison["device"]["on_cpu"]["MatMulIntegerToFloat"] == 3
    assert comparison["passed"] is False
    assert "3 of its 3 products fall back to the CPU" in comparison["failure"]
    assert comparison["speed"]["faster"] is None


def loud():
    """Its middle is far past float16's largest number, and its ends are ordinary."""
    net = Net()
    x = net.op("Relu", net.linear(net.input("x", "N", 64), 64, 64, name="first"))
    huge = net.op("MatMul", x, net.random(64, 64, scale=3e4), name="rising")
    x = net.op("Mul", net.op("Relu", huge), 1e-5)
    return net.output(net.linear(net.op("Tanh", x), 64, 64, name="last"), "N", 64)


def in_half(net):
    with smoothed_model(net.model(), net.data(), target="webgpu-fp16") as smoothed:
        layers = [layer for layer in smoothed.prepared.layers if layer.kind == "matmul"]
        choices = {layer.name: IN_FLOAT[8] for layer in layers}
        return build(choices, rounding_for(smoothed, HALF), smoothed, HALF)


def result_types(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.value_info}
    return {node.name: types.get(node.output[0]) for node in inferred.node}


def test_what_would_overflow_stays_in_float32(no_start):
    net = loud()
    model = in_half(net)
    types = result_types(model)
    assert types["first"] == types["last"] == onnx.TensorProto.FLOAT16
    assert types["rising"] == onnx.TensorProto.FLOAT
    inputs = net.data(8)
    (found,) = ReferenceEvaluator(model).run(None, inputs)  # which really computes in float16
    assert found.dtype == np.float32
    assert relative(found, run(net.model(), inputs)) < 0.03


def test_a_mask_of_the_lowest_float_does_not_become_nan(no_start):
    net = encoder()
    model = in_half(net)
    types = result_types(model)
    assert {types[node.name] for node in model.graph.node if node.op_type in ("Softmax", "MatMul")} == {
        onnx.TensorProto.FLOAT16
    }
    inputs = net.data(4)
    (found,) = ReferenceEvaluator(model).run(None, inputs)
    assert relative(found, run(net.model(), inputs)) < 0.03
