"""Every kernel and storage takes an empty batch or sequence, as the float model does."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import Net
from recipes.staging import build, rounding_for, smoothed_model
from releases import installed

from bitwright.backends.onnx_runtime.versions import oldest_runtime
from bitwright.recipes.catalog import FLOAT, RECIPES
from bitwright.recipes.targets import TARGETS

# In a process of its own, since a kernel may kill it.
RUN = """
import json, sys, numpy as np, onnxruntime as ort
ort.set_default_logger_severity(4)
for file in sys.argv[1:]:
    session = ort.InferenceSession(file, providers=["CPUExecutionProvider"])
    (x,) = session.get_inputs()
    for sizes in ({"N": 0, "T": 5}, {"N": 2, "T": 0}):
        print(file, sizes, file=sys.stderr, flush=True)
        empty = np.zeros([sizes.get(n, n) for n in x.shape], np.int64 if "int" in x.type else np.float32)
        try:
            print(json.dumps(session.run(None, {x.name: empty})[0].shape))
        except Exception as error:
            print(json.dumps(str(error)))
"""


def product(opset):
    net = Net(opset=opset)
    net.output(net.linear(net.input("x", "N", "T", 64), 64, 96), "N", "T", 96)
    return net, {"x": net.random(16, 6, 64) * np.where(np.arange(64) % 20, 1, 9).astype(np.float32)}


def tied_table(opset):
    net = Net(opset=opset)
    table = net.weight(net.random(200, 64))
    rows = net.op("Gather", table, net.input("ids", "N", "T", dtype=np.int64))
    net.output(net.op("MatMul", rows, net.op("Transpose", table, perm=[1, 0])), "N", "T", 200)
    return net, {"ids": net.rng.integers(0, 200, (16, 6))}


def vocabulary(opset):
    net = Net(opset=opset)
    net.output(
        net.op("Gather", net.random(4096, 32), net.input("ids", "N", "T", dtype=np.int64)), "N", "T", 32
    )
    return net, {"ids": net.rng.integers(0, 4096, (16, 6))}


def convolutions(opset):
    net = Net(opset=opset)
    x = net.op("Relu", net.conv(net.input("x", "N", 32, 6, 6), 32, 32, 3, 3, pads=[1] * 4))
    x = net.op("MaxPool", net.op("Add", x, net.conv(x, 32, 32, 3, 3, pads=[1] * 4)), kernel_shape=[2, 2])
    net.output(net.op("GlobalAveragePool", net.conv(x, 32, 32, 3, 3)), "N", 32, 1, 1)
    return net, net.data(16)


def attention(opset):
    net = Net(opset=opset)
    x = net.input("x", "N", 2, "T", 64)
    keys = net.op("Transpose", net.linear(x, 64, 64), perm=[0, 1, 3, 2])
    shares = net.op("Softmax", net.op("Div", net.op("MatMul", x, keys), 8.0))
    net.output(net.op("MatMul", shares, net.op("Tanh", x)), "N", 2, "T", 64)
    return net, {"x": net.random(16, 2, 6, 64)}


def write_each_recipe(make, opset, folder):
    """The float model's file, and then one for each recipe that some of its layers take."""
    net, data = make(opset)
    files = {}
    with smoothed_model(net.model(), data) as smoothed:
        prepared = smoothed.prepared
        rounding = rounding_for(smoothed, TARGETS[0])
        layers = prepared.products or prepared.layers
        for number, recipe in enumerate(RECIPES):
            choices = {x.name: recipe for x in layers if recipe.takes(x, smoothed)}
            if choices and (recipe == FLOAT or recipe.bits in (8, 4, 3, 3.25)):
                model = build(choices, rounding, smoothed, TARGETS[0])
                onnx.save(model, path := folder / f"{number}-{recipe}.onnx")
                files[path] = oldest_runtime(model)
    return files


def check(python, release, make, opset, folder):
    files = [path for path, oldest in write_each_recipe(make, opset, folder).items() if oldest <= release]
    done = subprocess.run([python, "-c", RUN, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-300:]
    results = list(map(json.loads, done.stdout.splitlines()))
    assert len(results) == 2 * len(files) > 2
    for case in range(2):
        wanted, *found = results[case::2]
        if isinstance(wanted, list):
            assert {file.name: x for file, x in zip(files[1:], found, strict=True) if x != wanted} == {}


MODELS = [product, tied_table, vocabulary, convolutions, attention]


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("make", MODELS)
def test_an_empty_input_gives_an_empty_output(make, opset, tmp_path):
    check(sys.executable, (99, 0), make, opset, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("minor", [17, 22])
@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("make", MODELS)
def test_in_older_releases_too(make, opset, minor, tmp_path, tmp_path_factory):
    python = installed(tmp_path_factory.getbasetemp(), minor)
    check(python, (1, minor), make, opset, tmp_path)
