"""Models as people really have them."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from graphs import Net, error, kernels, mlp, relative, replay, run, session
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import InferenceSession

import bitwright
from bitwright.records.settings import EFFORTS
from bitwright.stages import smooth


def masked(net, hide):
    x, keep = net.input("x", "N", 10, 96), net.input("mask", "N", 10, dtype=np.int64)
    query, key, value = (net.linear(x, 96, 96) for _ in range(3))
    scores = net.op("Mul", net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1])), 0.1)
    visible = net.op("Cast", net.op("Unsqueeze", keep, np.array([1])), to=TensorProto.BOOL)
    shares = net.op("Softmax", net.op("Where", visible, scores, hide), axis=-1)
    net.output(net.op("Add", x, net.linear(net.op("MatMul", shares, value), 96, 96)), "N", 10, 96)

    def data(count=96):
        mask = (np.arange(10) < net.rng.integers(1, 11, (count, 1))).astype(np.int64)
        return {"x": net.random(count, 10, 96), "mask": mask}

    net.data = data


def minus_infinity_mask(net):
    masked(net, -np.inf)


def causal_mask_constant(net):
    x = net.input("x", "N", 64, 128)
    scores = net.op("Add", net.linear(x, 128, 64), np.triu(np.full((64, 64), -np.inf, np.float32), 1))
    mixed = net.op("MatMul", net.op("Softmax", scores, axis=-1), x)
    net.output(net.op("Add", x, net.linear(net.linear(mixed, 128, 256), 256, 128)), "N", 64, 128)


def huge_bias_on_faint_weights(net):
    kernel, bias = net.random(64, 32, 3, 3, scale=0.06), net.random(64)
    kernel[5] *= 1e-10
    kernel[9] = 0
    net.output(net.op("Conv", net.input("x", "N", 32, 6, 6), kernel, bias), "N", 64, 4, 4)


def bias_that_dwarfs_the_other_channels(net):
    bias = net.random(64, scale=0.1)
    bias[7] = 3000
    x = net.op("Conv", net.input("x", "N", 32, 6, 6), net.random(64, 32, 3, 3, scale=0.06), bias)
    net.output(net.op("Tanh", x), "N", 64, 4, 4)


def channels_of_very_unequal_size(net):
    sizes = np.geomspace(0.01, 100, 48).astype(np.float32)[:, None, None]
    x = net.op("Mul", net.input("x", "N", 48, 5, 5), sizes)
    net.output(net.op("Conv", x, net.random(64, 48, 3, 3) / sizes), "N", 64, 3, 3)


def raw_features(net):
    sizes = np.geomspace(0.001, 1000, 96).astype(np.float32)
    net.output(net.op("MatMul", net.input("x", "N", 96), net.random(96, 128) / sizes[:, None]), "N", 128)
    net.data = lambda count=96: {"x": net.random(count, 96) * sizes}


def weights_with_outliers(net):
    weights = net.random(192, 128)
    weights[net.rng.random(weights.shape) < 0.004] *= 30
    net.output(net.op("MatMul", net.input("x", "N", 192), weights), "N", 128)


def dead_input_and_layer(net):
    x = net.input("x", "N", 128)
    silent = net.linear(net.op("Relu", net.op("Neg", net.op("Abs", x))), 128, 96)
    zero = net.op("MatMul", x, np.zeros((128, 96), np.float32))
    net.output(net.op("Sum", net.linear(x, 128, 96), silent, zero), "N", 96)


def weight_shared_by_two_products(net):
    weight, x = net.weight(net.random(160, 160, scale=0.08)), net.input("x", "N", 160)
    net.output(net.op("MatMul", net.op("Tanh", net.op("MatMul", x, weight)), weight), "N", 160)


def weight_used_both_ways(net):
    weight = net.weight(net.random(192, 96, scale=0.08))
    code = net.op("MatMul", net.input("x", "N", 192), weight)
    net.output(net.op("Gemm", code, weight, transB=1, alpha=0.5), "N", 192)


def weight_written_twice(net):
    table = net.random(400, 64)
    x = net.op("Gather", table, net.input("ids", "N", 6, dtype=np.int64))
    net.output(net.op("MatMul", x, table.T.copy()), "N", 6, 400)
    net.data = lambda count=96: {"ids": net.rng.integers(0, 400, (count, 6))}
    net.least = 6


def weight_on_the_left(net):
    net.output(net.op("MatMul", net.random(128, 160), net.input("x", "N", 160, 4)), "N", 128, 4)


def batched_weights(net):
    net.output(net.op("MatMul", net.input("x", "N", 4, 3, 64), net.random(4, 64, 80)), "N", 4, 3, 80)


def gemm_with_everything(net):
    x = net.op("Transpose", net.input("x", "N", 150))
    weight, bias = net.random(101, 150), net.random(1, 101)
    net.output(net.op("Gemm", x, weight, bias, transA=1, transB=1, alpha=-0.5, beta=3.0), "N", 101)


def constants_behind_chains(net):
    half = numpy_helper.from_array(net.random(96, 192).astype(np.float16))
    weight = net.op("Transpose", net.op("Cast", net.op("Constant", value=half), to=TensorProto.FLOAT))
    net.output(net.op("MatMul", net.input("x", "N", 192), net.op("Mul", weight, 0.1)), "N", 96)
    net.least = 1.7


def batch_norms(net):
    x = net.op("Conv", net.input("x", "N", 32, 6, 6), net.random(64, 32, 3, 3))
    x = net.op("BatchNormalization", x, *(net.random(64) for _ in range(3)), 200 + net.random(64))
    x = net.op("Relu", net.op("Add", net.op("Mul", x, net.random(64, 1, 1)), net.random(1, 64, 1, 1)))
    net.output(net.conv(x, 64, 64, 1, 1), "N", 64, 4, 4)


def three_spatial_axes(net):
    x = net.conv(
        net.input("x", "N", 16, 4, 5, 6), 48, 16, 3, 3, 3, pads=[1, 0, 2, 0, 1, 0], strides=[1, 2, 1]
    )
    net.output(x, "N", 48, 3, 2, 6)


def transposed_convolution(net):
    net.output(
        net.op("ConvTranspose", net.input("x", "N", 64, 7), net.random(64, 32, 8), group=2), "N", 64, 14
    )


def recurrent(net):
    x = net.op("Transpose", net.input("x", "N", 5, 48), perm=[1, 0, 2])
    weights = net.random(2, 192, 48, scale=0.1), net.random(2, 192, 64, scale=0.1)
    states = net.op("GRU", x, *weights, hidden_size=64, direction="bidirectional")
    net.output(net.op("Transpose", states, perm=[2, 0, 1, 3]), "N", 5, 2, 64)


def einsum_and_a_learned_offset(net):
    x = net.op("Add", net.input("x", "N", 50, 96), net.random(1, 50, 96))
    net.output(net.op("Einsum", x, net.random(96, 4, 24), equation="ntd,dhk->nthk"), "N", 50, 4, 24)


def double_precision(net):
    net.dtype = np.float64
    net.output(net.linear(net.input("x", "N", 128), 128, 96), "N", 96)


def half_precision(net):
    net.dtype = np.float16
    hidden = net.norm(net.linear(net.input("x", "N", 128), 128, 256), 256)
    net.output(net.linear(hidden, 256, 96), "N", 96)
    net.least = 1.7


def old_opset(net):
    net.opset = 9
    x = net.op("Clip", net.conv(net.input("x", "N", 64, 4, 4), 64, 64, 3, 3), min=0.0, max=6.0)
    x = net.op("Upsample", x, np.array([1, 1, 2, 2], np.float32))
    net.output(net.op("Softmax", net.conv(x, 4, 64, 1, 1), axis=1), "N", 4, 4, 4)


def weights_in_a_scan(net):
    body = Net(1, prefix="body.")
    state = body.op("Add", body.input("state", "N", 128), body.linear(body.input("step", "N", 128), 128, 128))
    body.output(state, "N", 128, name="next")
    x = net.input("x", "N", 3, 128)
    first = net.op("ReduceMean", x, axes=[1], keepdims=0)
    net.output(net.op("Scan", first, x, body=body.graph(), num_scan_inputs=1, scan_input_axes=[1]), "N", 128)


def weights_in_a_function(net):
    inner = Net(1, prefix="inner.")
    constant = inner.op("Constant", value=numpy_helper.from_array(inner.random(128, 128)))
    result = inner.op("MatMul", "in", constant)
    function = helper.make_function(
        "mine", "Dense", ["in"], [result], inner.nodes, [helper.make_opsetid("", 17)]
    )
    net.output(net.op("Dense", net.input("x", "N", 128), domain="mine"), "N", 128)
    model = net.model()
    model.functions.append(function)
    net.model = lambda: model


def sequences_between_layers(net):
    parts = net.op("SplitToSequence", net.linear(net.input("x", "N", 2, 64), 64, 64), axis=1)
    x = net.op("SequenceAt", parts, np.array(0))
    for _ in range(12):
        x = net.op("Add", x, net.op("Mul", net.linear(x, 64, 64), 0.1))
    net.output(net.op("Add", x, net.op("SequenceAt", parts, np.array(1))), "N", 1, 64)


def fused_attention(net):
    x = net.op("SimplifiedLayerNormalization", net.input("x", "N", 6, 96), 1 + net.random(96, scale=0.1))
    weight, bias = net.random(96, 288, scale=0.05), net.random(288, scale=0.1)
    x = net.op("Attention", x, weight, bias, num_heads=4, domain="com.microsoft")
    net.output(net.linear(net.op("FastGelu", x, domain="com.microsoft"), 96, 96), "N", 6, 96)
    net.standard = False


def grouped_query_attention(net):
    x = net.input("x", 1, 6, 128)
    query, key, value = (net.linear(x, 128, width) for width in (128, 64, 64))
    lengths = np.array([5], np.int32), np.array(6, np.int32)
    heads = {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft", "outputs": 3}
    mixed = net.op("GroupQueryAttention", query, key, value, "", "", *lengths, **heads)[0]
    net.output(net.op("Add", x, net.linear(mixed, 128, 128)), 1, 6, 128)
    net.test_size = 1


def hostile_names(net):
    x = net.op("MatMul", net.input('x"\n', "N", 128), net.weight(net.random(128, 128), "q0"), name="q1")
    x = net.op("MatMul", x, net.weight(net.random(128, 128), "q1"), name="")
    net.output(net.op("MatMul", x, net.random(128, 96), name='"\x1b[2J</script>\\'), "N", 96, name="q2")


CASES = [
    *(minus_infinity_mask, causal_mask_constant, huge_bias_on_faint_weights, dead_input_and_layer),
    *(weight_shared_by_two_products, weight_used_both_ways, weight_written_twice, weight_on_the_left),
    *(batched_weights, gemm_with_everything, constants_behind_chains, batch_norms, three_spatial_axes),
    *(transposed_convolution, recurrent, einsum_and_a_learned_offset, double_precision, half_precision),
    *(old_opset, weights_in_a_scan, weights_in_a_function, sequences_between_layers, fused_attention),
    *(grouped_query_attention, hostile_names, bias_that_dwarfs_the_other_channels),
    *(channels_of_very_unequal_size, raw_features, weights_with_outliers),
]


@pytest.mark.parametrize("build", CASES)
def test_shrinks_and_keeps_the_budget(build):
    net = Net()
    build(net)
    model = net.model()
    result = bitwright.quantize(model, net.data(), 5, metric="error", effort="quick")
    assert result.model.ByteSize() < model.ByteSize() / getattr(net, "least", 2.6)
    assert error(model, result.model, net.data(getattr(net, "test_size", 32))) < 0.06
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    assert len(result.plan.layers) == len(result.report["layers"])
    assert "\x1b" not in str(result)
    if getattr(net, "standard", True):
        onnx.checker.check_model(result.model, full_check=True)


def test_indices_and_masks_shrink_without_changing():
    net = Net()
    x = net.linear(net.input("x", "N", 64), 64, 64)
    indices = net.rng.integers(-64, 64, (100, 100))
    mask = np.triu(np.full((100, 100), np.finfo(np.float32).min), 1)
    net.output(net.op("Softmax", net.op("Add", net.op("Gather", x, indices, axis=1), mask)), "N", 100, 100)
    made, inputs = bitwright.quantize(net.model(), net.data(), 5, metric="error").model, net.data(4)
    assert made.ByteSize() < net.model().ByteSize() / 4.5
    assert np.array_equal(run(made, inputs) == 0, run(net.model(), inputs) == 0)
    assert error(net.model(), made, inputs) < 0.05


@pytest.mark.parametrize(("span", "width"), [(30_000, 2), (1_000_000, 3), (2**30, 4), (2**40, 8)])
def test_whole_numbers_are_stored_in_the_bytes_that_they_need(span, width):
    net = Net()
    numbers = net.rng.integers(-span, span, 20_000)
    net.output(net.linear(net.input("x", "N", 64), 64, 64, name="dense"), "N", 64)
    net.output(net.op("Add", net.op("Shape", "x", end=1), numbers), 20_000, name="sums", dtype=np.int64)
    plan, inputs = bitwright.Plan({"dense": "8bit-token"}), net.data(4)
    made = bitwright.quantize(net.model(), net.data(), 5, metric="error", plan=plan).model
    assert made.ByteSize() // len(numbers) == width
    assert np.array_equal(InferenceSession(made.SerializeToString()).run(None, inputs)[1], numbers + 4)


def test_padding_does_not_set_the_ranges():
    net = Net()
    net.input("x", "N", 10, 128), net.input("attention_mask", "N", 10, dtype=np.int64)
    keep = net.op("Unsqueeze", net.op("Cast", "attention_mask", to=TensorProto.FLOAT), np.array([2]))
    net.output(net.op("Mul", net.linear("x", 128, 96, name="dense"), keep), "N", 10, 96)
    mask = (np.arange(10) < net.rng.integers(2, 11, (96, 1))).astype(np.int64)
    data = {"x": np.where(mask[..., None], net.random(96, 10, 128), np.float32(500)), "attention_mask": mask}
    result = bitwright.quantize(
        net.model(), data, 5, metric="error", plan=bitwright.Plan({"dense": "8bit-static"})
    )
    assert result.report["layers"][0]["activations"]["clip"][1] < 6


def test_a_branch_that_the_data_never_takes_keeps_8_bits():
    net, branches = Net(), {}
    hidden = net.linear(net.input("x", "N", 128), 128, 128)
    for name in ("then_branch", "else_branch"):
        branch = Net(len(branches), prefix=name)
        branches[name] = branch.output(branch.linear(hidden, 128, 128), "N", 128, name=name).graph()
    net.output(net.op("If", net.input("usual", dtype=bool), **branches), "N", 128)
    batches = [{"x": net.random(8, 128), "usual": np.array(True)} for _ in range(12)]
    made = bitwright.quantize(net.model(), iter(batches), 5, metric="error", prefer="size").model
    assert made.ByteSize() < net.model().ByteSize() / 3.5
    assert error(net.model(), made, {"x": net.random(16, 128), "usual": np.array(False)}) < 0.05


def test_probabilities_beside_pixel_boxes_survive():
    net = Net()
    hidden = net.op("Relu", net.conv(net.input("x", "N", 32, 4, 4), 96, 32, 3, 3))
    boxes = net.op("Mul", net.op("Sigmoid", net.conv(hidden, 4, 96, 1, 1)), 640.0)
    both = net.op("Concat", boxes, net.op("Sigmoid", net.conv(hidden, 20, 96, 1, 1)), axis=1)
    net.output(net.op("Transpose", net.op("Reshape", both, np.array([0, 24, 4])), perm=[0, 2, 1]), "N", 4, 24)
    made, inputs = bitwright.quantize(net.model(), net.data(), 5, metric="error").model, net.data(32)
    assert relative(run(made, inputs)[..., 4:], run(net.model(), inputs)[..., 4:]) < 0.06


def test_random_numbers_are_not_counted_as_error_and_stay_random():
    net = Net()
    hidden = net.linear(net.input("x", "N", 128), 128, 128)
    net.output(net.linear(net.op("Add", hidden, net.op("RandomNormalLike", hidden)), 128, 96), "N", 96)
    result, inputs = bitwright.quantize(net.model(), net.data(), 5, metric="error"), net.data(4)
    assert result.report["size"]["smaller"] > 3
    loaded = session(result.model)
    assert relative(loaded.run(None, inputs)[0], loaded.run(None, inputs)[0]) > 0.3


def test_layers_that_set_an_output_length_stay_exact():
    net = Net()
    x = net.input("x", 1, 128)
    durations = net.op("Ceil", net.op("Exp", net.linear(x, 128, 32, name="durations")))
    length = net.op("Cast", net.op("ReduceSum", durations, np.array([1]), keepdims=0), to=TensorProto.INT64)
    frames = net.op("Expand", x, net.op("Concat", length, np.array([128]), axis=0))
    net.output(net.linear(frames, 128, 512, name="decoder"), "T", 512)
    result = bitwright.quantize(net.model(), net.data(), 5, metric="error")
    assert result.plan.layers["durations"] == "float" != result.plan.layers["decoder"]
    assert "length" in result.report["size"]["left_in_float"][0]["reason"]
    made, original = session(result.model), session(net.model())
    for inputs in (net.data(1) for _ in range(50)):
        assert made.run(None, inputs)[0].shape == original.run(None, inputs)[0].shape


@pytest.mark.parametrize("effort", ["normal", "quick"])
def test_a_decoder_is_scored_by_perplexity_and_timed_by_the_token(tmp_path, monkeypatch, effort):
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], probes=1e-9))  # as for a deep model
    net, words = Net(), [f"w{number}" for number in range(1200)]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (tmp_path / "text.txt").write_text(" ".join(net.rng.choice(words, 4000)))
    x = net.op("Gather", net.random(1200, 64), net.input("input_ids", "N", "T", dtype=np.int64))
    new = net.op("Unsqueeze", net.linear(x, 64, 64), np.array([1]))
    keys = net.op("Concat", net.input("past_key_values.0.key", "N", 1, "P", 64), new, axis=2)
    x = net.op("Add", x, net.op("ReduceMean", keys, axes=[2], keepdims=0))
    net.output(net.linear(x, 64, 1200), "N", "T", 1200, name="logits")
    net.output(keys, "N", 1, "S", 64, name="present.0.key")
    options = {"tokenizer": tokenizer, "max_length": 40, "effort": effort}
    report = bitwright.quantize(net.model(), tmp_path / "text.txt", **options).report
    assert report["metric"]["name"] == "perplexity"
    assert report["speed"]["decoding"]
    assert report["speed"]["input_shapes"]["input_ids"] == [1, 1]
    assert report["size"]["smaller"] > 3


def test_a_quantized_model_is_told_apart(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    net = mlp()
    onnx.save(net.model(), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "theirs.onnx")
    assert kernels(tmp_path / "theirs.onnx")["DynamicQuantizeMatMul"]
    for model in (
        tmp_path / "theirs.onnx",
        bitwright.quantize(net.model(), net.data(), metric="error").model,
    ):
        with pytest.raises(bitwright.InputError, match="already quantized"):
            bitwright.quantize(model, net.data())


def test_models_that_cannot_be_helped_are_refused_with_the_cause():
    empty, foreign = Net(), Net()
    empty.output(empty.op("Relu", empty.input("x", "N", 8)), "N", 8)
    foreign.output(
        foreign.op("Magic", foreign.linear(foreign.input("x", "N", 64), 64, 64), domain="mine"), "N", 64
    )
    for net, cause in ((empty, "no float weights"), (foreign, "Magic")):
        with pytest.raises(bitwright.InputError, match=cause):
            bitwright.quantize(net.model(), net.data())


def test_threads_that_call_the_api_keep_stdout_and_their_own_fallbacks(capfd):
    net = mlp()
    model, datas = net.model(), [net.data(), net.data(8)]
    with ThreadPoolExecutor(2) as pool, warnings.catch_warnings(action="ignore"):
        jobs = [pool.submit(bitwright.quantize, model, data, 50, metric="error") for data in datas]
        lines = 0
        while not all(job.done() for job in jobs):
            lines += os.write(1, b"\n")
            time.sleep(0.001)
    assert capfd.readouterr().out == "\n" * lines
    plenty, scarce = (job.result() for job in jobs)
    assert plenty.report["fallbacks"] == []
    assert "one batch to calibrate on" in scarce.report["fallbacks"][0]
    assert "Fallback There is one batch" in str(scarce)


def test_smoothing_that_is_given_up_is_reported(monkeypatch):
    net, gain = Net(), np.ones(128, np.float32)
    gain[3] = 60
    net.output(net.linear(net.norm(net.input("x", "N", 128), 128, gain), 128, 64), "N", 64)
    fold = smooth._fold
    monkeypatch.setattr(
        smooth, "_fold", lambda editor, group, by: fold(editor, replace(group, makers=()), by)
    )
    result = replay(net, "8bit-static")
    assert "so it is not folded" in result.report["fallbacks"][0]
    assert error(net.model(), result.model, net.data(8)) < 0.05


def test_a_float_model_too_large_to_copy_is_never_loaded_whole(monkeypatch):
    monkeypatch.setattr("bitwright.tuning.MOST_COPIED_BYTES", 1)
    net = mlp()
    report = bitwright.quantize(net.model(), net.data(), 5, metric="error", effort="quick").report
    assert report["loading"]["float"]["peak_bytes"] is None
    assert report["coverage"]["empty_inputs"] == ["an empty batch"]
