"""Every back end on the list, against NumPy. A new one is tested by being listed."""

import math

import numpy as np
import onnx
import pytest
from graphs import Net, relative

from bitwright.backends import REFERENCE, Mode, RunError
from bitwright.backends.catalog import BACKENDS
from bitwright.recipes.catalog import FLOAT, RECIPES
from bitwright.records import Layer
from bitwright.records.layer import Site
from bitwright.stages.measure.latency import node_work
from bitwright.support.scratch import Scratch

SAMPLES, ROWS, COLUMNS = 8, 64, 96
LAYER = Layer(
    "layer", "MatMul", "matmul", "w", (ROWS, COLUMNS), (0, 1), COLUMNS, sites=(Site("x", "y", "y"),)
)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_a_back_end_answers_truly_for_itself(backend, tmp_path):
    scratch = Scratch(tmp_path)
    net = Net()
    weights = net.random(ROWS, COLUMNS, scale=ROWS**-0.5)
    net.output(net.op("Softmax", net.op("MatMul", net.input("x", "N", ROWS), weights)), "N", COLUMNS)
    model = net.model()
    path = tmp_path / "model.onnx"
    onnx.save(model, path)
    inputs = net.data(SAMPLES)
    powers = np.exp(inputs["x"].astype(np.float64) @ weights)
    expected = powers / powers.sum(axis=1, keepdims=True)

    # It opens and runs the model, in each mode and from memory.
    for session in [*(backend.open(path, mode) for mode in Mode), backend.load(model, scratch, threads=1)]:
        assert session.inputs["x"].shape == ("N", ROWS)
        assert session.outputs["y"].element_type == onnx.TensorProto.FLOAT
        assert relative(session(inputs | {"unused": weights})["y"], expected) < 1e-5
        with pytest.raises(RunError):
            session({"x": inputs["x"][:, 1:]})
    with pytest.raises(RunError):
        backend.open(tmp_path / "missing.onnx")
    installed = tuple(int(part) for part in REFERENCE.version.split(".")[:2])
    assert backend.oldest_version(model) <= installed

    # It lists the nodes that it runs.
    product, softmax = backend.profile(model, inputs, scratch)
    assert (product.op, product.inputs[0], product.values) == ("MatMul", (SAMPLES, ROWS), expected.size)
    assert (softmax.op, softmax.inputs, softmax.values) == ("Softmax", (expected.shape,), expected.size)

    # It measures the model in a fresh process, and tells which odd inputs that took.
    odd_inputs = [{"x": inputs["x"][:0]}, {"x": inputs["x"][:, 1:]}]
    footprint, shapes = backend.footprint([(path, inputs)], scratch, odd_inputs)
    assert footprint.load_seconds > 0
    assert footprint.peak_bytes >= footprint.memory_bytes > 0
    assert shapes == [[[0, COLUMNS]], None]

    # It prices those nodes, and each kernel that it has.
    cost_model = backend.cost_model()
    recipes = [recipe for recipe in RECIPES if backend.has(recipe.kernel.operator, recipe.kernel.domain)]
    assert FLOAT in recipes
    assert any(recipe.integer for recipe in recipes)
    assert not (backend.is_portable and any(recipe.kernel.domain for recipe in recipes))
    assert 0 < cost_model.seconds(node_work(softmax)) < math.inf
    for recipe in recipes:
        few, many = (recipe.kernel.work(LAYER, recipe.storage, positions) for positions in (1, 1000))
        if few:  # attention's work follows from its operands, and not from a layer
            assert 0 < cost_model.seconds(few) < cost_model.seconds(many) < math.inf, recipe
