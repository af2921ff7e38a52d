import copy
import dataclasses
import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from bitwright import InputError, NdArrayQTensor, QParams, QuantizationParams, QuantizationType, QuantScheme
from bitwright.tensor.kernels.jit import round_code
from bitwright.tensor.packing import pack_bits, unpack_bits
from bitwright.tensor.rounding import to_codes


@pytest.mark.parametrize(
    ("given", "scale", "zero_point", "values", "codes"),
    [
        ((-10, 10, "int8", True), 0.07874016, 0, [3, 20, -20], [38, 127, -128]),
        ((-1, 3, "uint8", False), 0.01568628, 64, [0, 1, 3], [64, 128, 255]),
        ((-7, 7, "int4", True), 1, 0, [2.5, 3.5, -2.5, -9], [2, 4, -2, -8]),
        ((2, 4, "uint8", False), 0.007843138, -255, [2, 3.5, 4], [0, 191, 255]),
        ((-1, 1, "uint8", True), 1 / 127, 128, [-1, 0, 1, np.inf], [1, 128, 255, 255]),
    ],
)
def test_worked_examples(given, scale, zero_point, values, codes):
    params = QuantizationParams.from_min_max(*given)
    assert (params.scale, params.zero_point) == (pytest.approx(scale, rel=1e-6), zero_point)
    assert params.quantize(values).tolist() == [params.quantize(value) for value in values] == codes


def test_scalars_stay_scalars_and_arrays_stay_arrays():
    params = QuantizationParams.from_min_max(-10, 10, QuantizationType.INT8, True)
    assert type(params.quantize(3)) is int
    assert params.dequantize(38) == pytest.approx(2.992126, rel=1e-6)
    assert params.quantize(np.array(3.0)).shape == ()
    assert params.dequantize(params.quantize(np.ones((2, 3)))).dtype == np.float32


def test_identity_passes_values_at_half_precision():
    params = QuantizationParams.identity()
    assert params == QuantizationParams(1, 0, 0, 1, "float16")
    assert [params.dequantize(params.quantize(x)) for x in (0.5, 0.1, 1e9)] == [
        0.5,
        float(np.float16(0.1)),
        65504,
    ]


@pytest.mark.parametrize("qtype", list(QuantizationType)[:-1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_range_of_no_width_keeps_its_value(qtype, symmetric):
    for value in (0, 5, -0.3, 1e-30, 3e38):
        params = QuantizationParams.from_min_max(value, value, qtype, symmetric)
        assert params.scale > 0
        assert params.dequantize(params.quantize(value)) == pytest.approx(value, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((2, 1), "above max"),
        ((0, np.inf), "finite"),
        ((np.nan, 1), "finite"),
        ((1e9, 1e9 + 1), "32-bit"),
        ((0, 1, "x"), "uint8"),
    ],
)
def test_bad_ranges_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        QuantizationParams.from_min_max(*given)


def test_nan_is_refused_with_its_index():
    with pytest.raises(InputError, match=r"index \(1,\)"):
        QuantizationParams.from_min_max(0, 1).quantize([0, np.nan])


@pytest.mark.parametrize(
    "value", [QuantizationParams.from_min_max(-1, 3), QParams(0.5, 3), QuantScheme("q4f", block=32)]
)
def test_values_are_frozen_and_survive_copying(value):
    assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == value
    assert hash(copy.copy(value)) == hash(value)
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.scale = 2


def onnx_codes(x, scale, zero_point, type_name):
    constants = [
        helper.make_tensor("s", TensorProto.FLOAT, [], [scale]),
        helper.make_tensor("z", getattr(TensorProto, type_name), [], [zero_point]),
    ]
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"]),
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])] for name in "xy"]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ends, constants),
        opset_imports=[helper.make_opsetid("", 21)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]
    return np.rint(values.astype(np.float64) / scale) + zero_point, values


def near_ties(scale):
    ties = ((np.arange(-300, 300) + 0.5) * scale).astype(np.float32)
    return np.concatenate(
        [ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))]
    )


@pytest.mark.parametrize("qtype", list(QuantizationType)[:-1])
def test_codes_agree_with_onnx_runtime(qtype):
    params = QuantizationParams.from_min_max(-1.3, 2.9, qtype)
    x = near_ties(params.scale)
    codes, values = onnx_codes(x, params.scale, params.zero_point, qtype.name)
    assert np.array_equal(params.quantize(x), codes)
    assert np.array_equal(params.dequantize(codes), values)


@pytest.mark.parametrize(("value", "type_name"), [("q8f", "INT8"), ("q4f", "INT4")])
@pytest.mark.parametrize("zero_point", [0, -3])
def test_the_tensor_and_the_pipeline_round_as_onnx_runtime_does(value, type_name, zero_point):
    scale = float(np.float32(0.0371))
    x, scheme = near_ties(scale), QuantScheme(value, mode="affine" if zero_point else "symmetric")
    strategy = NdArrayQTensor(np.zeros(x.shape), scheme, [QParams(scale, zero_point)]).strategy()
    codes, values = onnx_codes(x, scale, zero_point, type_name)
    limits = scheme.value.qmin, scheme.value.qmax
    assert np.array_equal(strategy.quantize(x), codes)
    assert np.array_equal(strategy.dequantize(strategy.quantize(x)), values)
    assert np.array_equal(to_codes(x, scale, *limits, zero_point), codes)
    assert [round_code(each, scale, *limits) for each in x] == to_codes(x, scale, *limits).tolist()


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("shape", [(0,), (3, 0), (1,), (3, 37), (2, 3, 64), (3000, 300)])
def test_packing_agrees_with_numpy(bits, shape):
    codes = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    planes = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    expected = np.packbits(planes.reshape(*shape[:-1], shape[-1] * bits), axis=-1, bitorder="little")
    assert np.array_equal(pack_bits(codes, bits), expected)
    assert np.array_equal(unpack_bits(expected, bits, shape[-1]), codes & (2**bits - 1))
