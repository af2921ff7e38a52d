"""The serialized form: what onnx_ir cannot hold, and that a frozen model stays as it is."""

import numpy as np
import onnx
import pytest
from graphs import Net, error, mlp
from onnx import TensorProto, helper, numpy_helper

import bitwright
from bitwright import InputError, Plan
from bitwright.graph import parts, serialized

pytestmark = pytest.mark.usefixtures("no_benchmark")


def sparse_model(as_constant=False, flat_indices=True):
    net = Net()
    weight = net.random(128, 96) * (net.rng.random((128, 96)) < 0.5)
    indices = np.flatnonzero(weight) if flat_indices else np.argwhere(weight)
    values = numpy_helper.from_array(weight[weight != 0], "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), weight.shape)
    name = net.op("Constant", sparse_value=sparse) if as_constant else "w"
    model = net.output(net.op("MatMul", net.input("x", "N", 128), name, name="dense"), "N", 96).model()
    if not as_constant:
        model.graph.sparse_initializer.append(sparse)
    return model, net.data()


@pytest.mark.parametrize(("as_constant", "flat_indices"), [(False, True), (True, False)])
def test_a_sparse_weight_is_a_layer_like_any_other(as_constant, flat_indices):
    model, data = sparse_model(as_constant, flat_indices)
    result = bitwright.quantize(model, data, 5, metric="error", plan=Plan({"dense": "8bit-float"}))
    assert 0 < error(model, result.model, data) < 0.02


@pytest.mark.parametrize(("shape", "words"), [((2, 2), "does not fit"), ((2**20, 2**20), "over the limit")])
def test_a_bad_sparse_weight_is_refused(shape, words):
    model, _ = sparse_model()
    model.graph.sparse_initializer[0].dims[:] = shape
    with pytest.raises(InputError, match=words):
        bitwright.inspect(model)


def test_a_tensor_that_is_made_twice_is_refused_by_name():
    model = mlp().model()
    model.graph.node.append(helper.make_node("Relu", ["x"], ["y"]))
    with pytest.raises(InputError, match=r"corrupt.*'y'"):
        bitwright.inspect(model)


def test_a_model_that_gives_maps_can_be_read_and_keeps_their_type():
    net = mlp()
    maps = net.op("ZipMap", "y", classlabels_int64s=list(range(96)), domain="ai.onnx.ml")
    one_map = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(1, None))
    net.outputs.append(helper.make_value_info(maps, helper.make_sequence_type_proto(one_map)))
    model = net.model()
    assert serialized.view(model).graph[-1].op_type == "ZipMap"
    assert model == net.model()


def test_renaming_keeps_the_order_of_weights_and_leaves_the_frozen_model_alone():
    net = Net()
    total = net.op("Add", net.input("x", 1), net.weight(1.0, "w"))
    frozen = net.output(net.op("Mul", total, net.weight(2.0, "e/w")), 1).model()
    model = serialized.editable(frozen)
    parts.rename(model.graph, lambda name: f"e/{name}")
    renamed = serialized.serialize(model)
    onnx.checker.check_model(renamed)
    assert [tensor.name for tensor in renamed.graph.initializer] == ["e/w", "e/e/w"]
    assert frozen == net.model()
