"""1-D and transposed convolutions, against the runtime's own."""

import numpy as np
import pytest
from graphs import Net, kernels, relative, run, session
from recipes.staging import build, rounding_for, smoothed_model

from bitwright.recipes.targets import TARGETS


def one_layer(kind, weight_shape, has_bias=True, opset=17, **attributes):
    net = Net(opset=opset)
    channels = weight_shape[0] if kind == "ConvTranspose" else weight_shape[1] * attributes.get("group", 1)
    outputs = weight_shape[1] * attributes.get("group", 1) if kind == "ConvTranspose" else weight_shape[0]
    operands = [net.input("x", "N", channels, "T"), net.random(*weight_shape, scale=0.1)]
    if has_bias:
        operands.append(net.random(outputs))
    net.output(net.op(kind, *operands, name="layer", **attributes), "N", outputs, "U")
    net.sound = lambda samples, steps: {"x": net.random(samples, channels, steps)}
    return net


def written(net, recipe, data=None):
    """The model with this recipe, or None if its layer cannot have it."""
    with smoothed_model(net.model(), data or net.sound(16, 40)) as smoothed:
        (layer,) = smoothed.prepared.layers
        assert layer.name == "layer"
        offered = TARGETS[0].recipes_for(layer, smoothed)
        if recipe not in offered:
            return None
        return build({"layer": offered[recipe]}, rounding_for(smoothed, TARGETS[0]), smoothed, TARGETS[0])


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        (16, {"strides": [8], "pads": [4, 4]}),
        (12, {"strides": [4], "pads": [1, 3], "output_padding": [2]}),
        (5, {"strides": [5], "has_bias": False, "opset": 13}),
        (4, {}),
    ],
)
def test_a_transposed_convolution_is_respelt_exactly_and_can_run_in_integers(taps, attributes):
    net = one_layer("ConvTranspose", (32, 24, taps), **attributes)
    exact, in_integers = written(net, "float"), written(net, "8bit-token")
    assert "MatMulIntegerToFloat" in kernels(in_integers)
    for sound in (net.sound(3, 17), net.sound(1, 1)):
        assert relative(run(exact, sound), run(net.model(), sound)) < 1e-6
        assert relative(run(in_integers, sound), run(net.model(), sound)) < 0.02
    nothing = net.sound(0, 8)
    assert run(exact, nothing).shape == run(in_integers, nothing).shape == run(net.model(), nothing).shape


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [3]},
        {"strides": [4], "group": 2},
        {"strides": [4], "dilations": [2]},
        {"strides": [4], "output_padding": [1]},
        {"strides": [4], "auto_pad": "SAME_UPPER"},
    ],
)
def test_any_other_transposed_convolution_is_only_stored_smaller(attributes):
    net = one_layer("ConvTranspose", (32, 24, 8), **attributes)
    assert written(net, "8bit-token") is None
    sound = net.sound(2, 9)
    assert relative(run(written(net, "8bit-float"), sound), run(net.model(), sound)) < 0.02


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        (1, {}),
        (1, {"strides": [2], "has_bias": False}),
        (3, {"strides": [2], "pads": [0, 1], "opset": 13}),
        (5, {"dilations": [3], "pads": [6, 6]}),
    ],
)
def test_patches_follow_the_window_at_any_length(taps, attributes):
    net = one_layer("Conv", (48, 32, taps), **attributes)
    made = written(net, "8bit-token")
    assert "Conv" not in kernels(made)
    for sound in (net.sound(2, 33), net.sound(1, 4)):
        assert relative(run(made, sound), run(net.model(), sound)) < 0.02
    nothing = net.sound(0, 8)
    assert session(made).run(None, nothing)[0].shape == run(net.model(), nothing).shape


@pytest.mark.parametrize("attributes", [{"group": 2}, {"auto_pad": "SAME_UPPER", "strides": [2]}])
def test_groups_and_pads_that_follow_the_length_are_widened_but_not_cut_into_patches(attributes):
    net = one_layer("Conv", (48, 32, 4), **attributes)
    assert written(net, "8bit-token") is None
    made = written(net, "8bit-widened")
    assert kernels(made)["DequantizeLinear"] == 1, "the weights must stay int8 until they are used"
    sound = net.sound(2, 21)
    assert relative(run(made, sound), run(net.model(), sound)) < 0.02


@pytest.mark.parametrize("outputs", [47, 48])
def test_ten_bits_lose_a_quarter_of_what_eight_do(outputs):
    net = one_layer("Conv", (outputs, 31, 3))
    sound = net.sound(4, 30)
    made = [written(net, f"{bits}bit-widened") for bits in (8, 10)]
    at_eight, at_ten = (relative(run(model, sound), run(net.model(), sound)) for model in made)
    assert at_ten == pytest.approx(at_eight / 4, rel=0.15)
    assert not kernels(made[1]).keys() & {"Gather", "Cast"}, "the low bits unpack once, at load"


def test_a_quiet_passage_keeps_its_detail_with_a_range_for_each_patch():
    net = one_layer("Conv", (48, 32, 3), has_bias=False)
    loudness = np.where(np.arange(64) < 32, 1, 0.003).astype(np.float32)
    data, sound = ({"x": net.sound(count, 64)["x"] * loudness} for count in (32, 4))
    quiet = run(net.model(), sound)[..., 32:]
    errors = [
        relative(run(written(net, f"8bit-{k}", data), sound)[..., 32:], quiet) for k in ("token", "static")
    ]
    assert errors[0] < 0.1 < 0.5 < errors[1]


@pytest.mark.parametrize(("groups", "is_joined"), [(24, True), (4, False)])
def test_a_group_norm_with_a_group_for_each_channel_becomes_one_node(groups, is_joined):
    net = Net()
    features = net.conv(net.input("x", "N", 32, "T"), 24, 32, 3, name="layer")
    grouped = net.op("Reshape", features, np.array([0, groups, -1]))
    normal = net.op("InstanceNormalization", grouped, net.random(groups), net.random(groups), epsilon=0.1)
    back = net.op("Reshape", normal, net.op("Shape", features))
    net.output(net.op("Add", net.op("Mul", back, net.random(24, 1)), net.random(24, 1)), "N", 24, "U")

    sound = {"x": net.random(16, 32, 17)}
    exact = written(net, "float", sound)
    assert ("Reshape" not in kernels(exact)) == is_joined
    assert relative(run(exact, sound), run(net.model(), sound)) < 1e-6
