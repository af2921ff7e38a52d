"""Every storage, kernel and target on the lists, against its reference implementation and the real runtime.

A new one is tested by being listed. If no model here suits it, its test fails and asks for one.
"""

import os
import runpy
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, kernels, recurrent, relative, run
from onnx import numpy_helper
from recipes.staging import build, rounding_for, smoothed_model

from bitwright.backends.onnx_runtime.versions import oldest_runtime
from bitwright.graph.save import embed_weights
from bitwright.recipes.catalog import IN_FLOAT, RECIPES
from bitwright.recipes.kernels.matmul import MatMulKernel
from bitwright.recipes.kernels.patches import PerPatch
from bitwright.recipes.storage.base import Form
from bitwright.recipes.targets import TARGETS

ABSENT_IN_BROWSERS = {onnx.TensorProto.INT16, onnx.TensorProto.UINT16, onnx.TensorProto.DOUBLE}
LOAD_AS_TRANSFORMERS_JS_DOES = """
import { readFileSync } from 'node:fs';
import * as ort from 'onnxruntime-web/webgpu';
const build = `${process.cwd()}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify`;
Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary: readFileSync(`${build}.wasm`) });
ort.env.wasm.wasmPaths = { mjs: `${build}.mjs` };
for (const file of process.argv.slice(1))
  await ort.InferenceSession.create(readFileSync(file), { executionProviders: ['wasm'] })
    .catch((error) => console.log(file, error.message));
"""


def product():
    net = Net()
    return net.output(net.op("MatMul", net.input("x", "N", 24, 150), net.random(150, 200)), "N", 24, 200)


def uneven_product():
    """With a few large channels, and no constant before it to fold their smoothing into."""
    net = product()
    gains = np.where(np.arange(150) % 50, 1, 6).astype(np.float32)
    data = net.data
    net.data = lambda count: {"x": data(count)["x"] * gains}
    return net


def product_in_blocks():
    net = Net()
    return net.output(net.linear(net.input("x", "N", 24, 160), 160, 200), "N", 24, 200)


def convolution():
    net = Net()
    return net.output(net.conv(net.input("x", "N", 24, 6, 6), 96, 24, 3, 3), "N", 96, 4, 4)


def sound():
    net = Net()
    return net.output(net.conv(net.input("x", "N", 24, 36), 96, 24, 9), "N", 96, 28)


def table(rows=400):
    net = Net()
    net.data = lambda count=96: {"ids": net.rng.zipf(1.2, (count, 5)) % rows}
    ids = net.input("ids", "N", 5, dtype=np.int64)
    return net.output(net.op("Gather", net.random(rows, 70), ids), "N", 5, 70)


def vocabulary():
    return table(5000)


@pytest.fixture(scope="module")
def smoothed_models():
    with ExitStack() as stack:
        found = []
        makers = product, uneven_product, product_in_blocks, convolution, sound, table, vocabulary, recurrent
        for net in (make() for make in makers):
            found.append((stack.enter_context(smoothed_model(net.model(), net.data(256))), net.data(32)))
        yield found


def reference(smoothed, encodings, inputs):
    """The float model on the weights that the storage says it holds."""
    model = onnx.ModelProto()
    model.CopyFrom(smoothed.prepared.graphs[0].proto)
    tensors = {t.name: t for t in embed_weights(model, smoothed.prepared.scratch).graph.initializer}
    for encoded in encodings:
        layer, values = encoded.layer, encoded.restore()
        tensors[layer.weight].CopyFrom(numpy_helper.from_array(layer.from_matrix(values), layer.weight))
        if encoded.shift is not None:
            bias = tensors[layer.sites[0].bias]
            bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + encoded.shift, bias.name))
    return run(model, inputs)


def most_error(recipe):
    """Against the reference, which leaves only what rounding the activations loses."""
    if not recipe.integer:
        return 1e-5
    # A kernel that does not smooth takes only `uneven_product`, whose large channels then set the range for
    # all. There it measures 0.039, and the same kernel with smoothing 0.010.
    return 0.03 if recipe.kernel.smooths else 0.05


@pytest.mark.parametrize(
    ("target", "recipe"),
    [
        pytest.param(target, recipe, id=f"{target.name}-{type(recipe.kernel).__name__}-{recipe}")
        for target in TARGETS
        for recipe in RECIPES
        if target.admits(recipe) and recipe.kernel.reads is not Form.ACTIVATIONS  # see test_attention.py
        if target.backend.runtime == "ONNX Runtime" and not target.backend.device  # see tests/targets
    ],
)
def test_a_recipe_answers_truly_for_itself(smoothed_models, target, recipe):
    kernel = recipe.kernel
    suited = [(s, x) for s, x in smoothed_models if all(recipe.takes(y, s) for y in s.prepared.layers)]
    assert suited, "add a model that this kernel takes"
    for smoothed, inputs in suited:
        rounding = rounding_for(smoothed, target)
        layers = smoothed.prepared.layers
        made = build({layer.name: recipe for layer in layers}, rounding, smoothed, target)
        onnx.checker.check_model(made, full_check=True)
        assert not {x.data_type for x in made.graph.initializer} & ABSENT_IN_BROWSERS
        encodings, found = [rounding.encode(layer, recipe) for layer in layers], run(made, inputs)

        assert relative(found, reference(smoothed, encodings, inputs)) < most_error(recipe)
        if isinstance(kernel, MatMulKernel) and kernel.batch_invariant and not layers[0].window:
            factors = 1 if encodings[0].factors is None else encodings[0].factors
            even = inputs["x"].reshape(-1, layers[0].rows) / factors
            seen = kernel.rounded(even, smoothed.input_of(layers[0], kernel.smooths)) * factors
            assert (
                relative(found, reference(smoothed, encodings, {"x": seen.reshape(inputs["x"].shape)})) < 5e-4
            )
        shared = made.ByteSize() - sum(map(recipe.nbytes, layers))  # codebooks, biases and the graph
        assert -500 < shared < 5000 + 6000 * recipe.storage.unpacks
        assert oldest_runtime(made) == kernel.since(recipe.storage)
        assert {node.domain for node in made.graph.node} == {"", kernel.domain} or not kernel.domain
        assert not (target.backend.is_portable and any(node.domain for node in made.graph.node))
        if recipe.integer:
            ran = kernels(made)
            assert kernel.operator in ran
            assert ran["Gather"] == isinstance(kernel, PerPatch), "but for its peaks', none may be left"
            assert not ran["Cast"], "unpacking must fold away at load"
            assert ran[layers[0].op] == kernel.rotates


@pytest.mark.parametrize(
    "recipe",
    [
        r
        for r in RECIPES
        if (isinstance(r.kernel, MatMulKernel) and not isinstance(r.kernel, PerPatch))
        or r == IN_FLOAT.get(int(r.bits))
    ],
    ids=str,
)
def test_a_storage_estimates_its_error(smoothed_models, recipe):
    smoothed, inputs = smoothed_models[2 if recipe.kernel.rotates else 0]
    rounding = rounding_for(smoothed, TARGETS[0])
    (layer,) = smoothed.prepared.layers
    exact = reference(smoothed, [], inputs)
    lost = np.square(reference(smoothed, [rounding.encode(layer, recipe)], inputs) - exact).mean()
    estimate = rounding.errors(layer, [recipe])[recipe] / 96  # it samples so many columns
    assert lost / 1.4 <= estimate <= (1.4 if recipe.bits > 3 else 2.2) * lost  # the lowest are marked up


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
def test_every_recipe_loads_in_the_smaller_runtime_that_browsers_get(smoothed_models, tmp_path):
    files = []
    for smoothed, _ in smoothed_models:
        layers = smoothed.prepared.layers
        rounding = rounding_for(smoothed, TARGETS[0])
        for recipe in (
            x for x in RECIPES if TARGETS[0].admits(x) and all(x.takes(y, smoothed) for y in layers)
        ):
            files.append(tmp_path / f"{len(files)}-{recipe}.onnx")
            onnx.save(build({x.name: recipe for x in layers}, rounding, smoothed, TARGETS[0]), files[-1])
    install = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chromium.py"))["install"]
    project = install(Path(os.environ.get("BITWRIGHT_NODE_PROJECT") or tmp_path))
    command = ["node", "--input-type=module", "-e", LOAD_AS_TRANSFORMERS_JS_DOES, *files]
    assert len(files) > 100
    assert subprocess.check_output(command, cwd=project, text=True) == ""
