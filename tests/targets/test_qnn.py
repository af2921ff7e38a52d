"""`--target qnn`, on Qualcomm's simulator."""

from collections import Counter

import numpy as np
import onnx
import pytest
from graphs import Net, language_model, relative, resnet, run
from models import pairs
from recipes.staging import build, rounding_for, smoothed_model
from recipes.test_catalog import convolution, product_in_blocks, reference
from targets.encoders import TOKENS, WORDS, encoder, one_by_one

import bitwright
from bitwright.recipes.catalog import RECIPES
from bitwright.recipes.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
(QNN,) = (target for target in TARGETS if target.name == "qnn")
AT_THE_EDGES = {"QuantizeLinear", "DequantizeLinear", "Cast"}


def shapes_of(model):
    return {x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in model.graph.input}


def error_of(model, net, samples=8):
    calls = one_by_one(net.data(samples))
    found = np.concatenate([run(model, inputs, optimize=False) for inputs in calls])
    return relative(found, np.concatenate([run(net.model(), inputs) for inputs in calls]))


def built(net, recipe_name, data=None, **options):
    """With one recipe for all products and convolutions. It is not verified."""
    (recipe,) = (recipe for recipe in RECIPES if str(recipe) == recipe_name)
    with smoothed_model(net.model(), data or net.data(), target="qnn", **options) as smoothed:
        layers = [layer for layer in smoothed.prepared.layers if recipe.takes(layer, smoothed)]
        return build({layer.name: recipe for layer in layers}, rounding_for(smoothed, QNN), smoothed, QNN)


def activation_types(model):
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    return Counter(onnx.numpy_helper.to_array(constants[node.input[2]]).dtype.name for node in nodes)


@pytest.mark.parametrize("picks_mask", [False, True])
def test_an_encoder_runs_wholly_on_the_npu(needs, picks_mask):
    needs("qnn")
    net = encoder(picks_mask=picks_mask)
    result = bitwright.quantize(net.model(), net.data(), metric="error", target="qnn", effort="quick")
    onnx.checker.check_model(result.model, full_check=True)
    assert shapes_of(result.model) == {"input_ids": [1, TOKENS], "attention_mask": [1, TOKENS]}
    device = result.report["runtime"]["device"]
    assert set(device["on_cpu"]) <= AT_THE_EDGES
    assert sum(device["on_cpu"].values()) <= 3
    assert device["error"] < 5
    assert result.report["speed"]["faster"] is None
    assert error_of(result.model, net) < 0.06


def test_convolutions_of_both_widths_run_on_the_npu(needs):
    needs("qnn")
    net = resnet()
    names = [node.name for node in net.nodes if node.op_type == "Conv"]
    recipes = ["8bit-a16", "8bit-a8", "6bit-a8", "6bit-a16", "8bit-a8", "8bit-a8"]
    plan = bitwright.Plan(dict(zip(names, recipes, strict=True)))
    result = bitwright.quantize(net.model(), net.data(), 10, plan=plan, target="qnn", effort="quick")
    device = result.report["runtime"]["device"]
    assert device["on_cpu"] == {"QuantizeLinear": 1, "DequantizeLinear": 1}
    assert device["error"] < 1.5 * device["cpu_error"]
    assert activation_types(result.model).keys() == {"uint8", "uint16"}


@pytest.mark.heavy
def test_a_tied_embedding_is_stored_once_and_compiles(needs):
    needs("qnn")
    net = language_model()
    report = bitwright.quantize(net.model(), net.data(48), 5, target="qnn", effort="quick").report
    assert set(report["runtime"]["device"]["on_cpu"]) <= AT_THE_EDGES
    assert report["size"]["smaller"] > 3


def test_the_search_gives_16_bits_to_the_layer_that_needs_them(needs):
    needs("qnn")
    net = Net()
    x = net.op("Relu", net.linear(net.input("x", "N", 8, 128), 128, 128, name="calm"))
    # A large offset that the next product cancels takes up all of an 8-bit range.
    weights = net.random(128, 128, scale=128**-0.5)
    shifted = net.op("MatMul", net.op("Add", x, 60.0), weights - weights.mean(axis=0), name="delicate")
    net.output(shifted, "N", 8, 128)
    result = bitwright.quantize(net.model(), net.data(), 8, target="qnn", effort="quick", prefer="speed")
    assert result.plan.layers["calm"] == "8bit-a8"
    assert not result.plan.layers["delicate"].endswith("a8")


@pytest.mark.parametrize("make", [encoder, resnet])
def test_wider_activations_lose_less(no_start, make):
    net = make()
    narrow, wide = (built(net, recipe) for recipe in ("8bit-a8", "8bit-a16"))
    assert error_of(wide, net) < 0.8 * error_of(narrow, net) < 0.05
    assert activation_types(narrow)["uint8"] > activation_types(wide)["uint8"]


@pytest.mark.parametrize("make", [product_in_blocks, convolution])
def test_each_recipe_computes_with_the_weights_that_it_says_it_holds(no_start, make):
    net = make()
    (inputs,) = one_by_one(net.data(1))
    with smoothed_model(net.model(), net.data(), target="qnn") as smoothed:
        rounding = rounding_for(smoothed, QNN)
        (layer,) = smoothed.prepared.layers
        recipes = [recipe for recipe in QNN.recipes_for(layer, smoothed).values() if recipe.integer]
        assert len(recipes) == 12
        for recipe in recipes:
            model = build({layer.name: recipe}, rounding, smoothed, QNN)
            onnx.checker.check_model(model, full_check=True)
            expected = reference(smoothed, [rounding.encode(layer, recipe)], inputs)
            most = 3e-4 if recipe.kernel.is_wide else 0.03
            assert relative(run(model, inputs, optimize=False), expected) < most, recipe


def test_every_operator_on_floats_lies_between_quantized_tensors(no_start):
    model = onnx.shape_inference.infer_shapes(built(encoder(), "8bit-a16"), strict_mode=True)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    on_floats = [
        node
        for node in model.graph.node
        if node.op_type not in AT_THE_EDGES and types.get(node.output[0]) == onnx.TensorProto.FLOAT
    ]
    assert {"LayerNormalization", "Gelu", "Softmax"} <= {node.op_type for node in on_floats}
    assert not {"Pow", "Erf", "Flatten"} & {node.op_type for node in on_floats}
    for node in on_floats:
        assert makers[node.input[0]] == "DequantizeLinear", node.name
        readers = {other.op_type for other in model.graph.node if node.output[0] in other.input}
        assert readers == {"QuantizeLinear"}, node.name


def mask_depth(net):
    with smoothed_model(net.model(), net.data(), target="qnn") as smoothed:
        (graph,) = smoothed.prepared.graphs
        (softmax,) = (node for node in graph.proto.graph.node if node.op_type == "Softmax")
        inputs = one_by_one(net.data(1))[0] | {"attention_mask": np.eye(1, TOKENS, dtype=np.int64)}
        found = smoothed.prepared.open([graph.proto])(inputs)["y"]
        assert relative(found, run(net.model(), inputs)) < 1e-4
        return -smoothed.ranges[softmax.input[0]][0]


def test_a_mask_is_as_deep_as_the_scores_need(no_start):
    assert mask_depth(encoder()) < 100
    assert 300 < mask_depth(encoder(sharpness=50)) < 5000


@pytest.mark.parametrize("picks_mask", [False, True])
def test_padding_is_masked_though_no_sample_had_any(no_start, picks_mask):
    net = encoder(picks_mask=picks_mask)
    unpadded = {
        "input_ids": net.rng.integers(1, WORDS, (64, TOKENS)),
        "attention_mask": np.ones((64, TOKENS), int),
    }
    assert error_of(built(net, "8bit-a16", unpadded), net) < 0.02


@pytest.mark.parametrize("shape", ["2x12", (2, 12), {"input_ids": (2, 12)}, ["attention_mask=2,12"]])
def test_a_shape_is_spelt_in_any_way_and_reaches_inputs_that_share_its_axes(no_start, shape):
    assert shapes_of(built(encoder(), "8bit-a16", shape=shape)) == {
        "input_ids": [2, 12],
        "attention_mask": [2, 12],
    }


def test_the_shape_is_found_in_data_that_can_be_read_only_once(no_start):
    net = encoder()
    batches = (net.data(8) for _ in range(6))
    assert shapes_of(built(net, "8bit-a16", batches))["input_ids"] == [1, TOKENS]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "1x0"}, "cannot be read"),
        ({"shape": "1x3x224"}, "fits no input"),
        ({"shape": "ids=1x12"}, "fits no input"),
        ({"shape": ["input_ids=1x12", "attention_mask=1x16"]}, "'T' is given the lengths 12 and 16"),
        ({"tune_for": "arm"}, "--tune-for is for CPUs"),
        ({"threads": 4}, "--threads is for CPUs"),
    ],
)
def test_settings_that_do_not_fit_are_refused(no_start, options, message):
    net = encoder()
    with pytest.raises(bitwright.InputError, match=message):
        bitwright.quantize(net.model(), net.data(), target="qnn", **options)


def test_a_model_that_writes_is_refused(no_start, tmp_path):
    with pytest.raises(bitwright.InputError, match="token by token"):
        bitwright.quantize(pairs.folder(tmp_path), ["a text"] * 8, target="qnn")
