"""A small encoder and decoder with random weights, laid out as Optimum exports them."""

import numpy as np
import onnx
from data.samples import VOCABULARY, bert_folder
from graphs import Net, run
from models.tiny import put
from onnx import helper

WORDS, START, END = len(VOCABULARY), 2, 3
CACHES = [f"0.{part}.{side}" for part in ("decoder", "encoder") for side in ("key", "value")]


def _weights(seed, width):
    rng = np.random.default_rng(seed)
    names = "in", "q", "key", "value", "cross_q", "cross_key", "cross_value", "out"
    shapes = dict.fromkeys(names, (width, width)) | {"source": (WORDS, width), "table": (WORDS, width)}
    found = {name: rng.standard_normal(shape, np.float32) / width**0.5 for name, shape in shapes.items()}
    return found | {"bias": rng.standard_normal(width, np.float32) / 20}


def encoder(seed=0, width=64):
    net, w = Net(), _weights(seed, width)
    x = net.op(
        "Gather", net.weight(8 * w["source"], "source"), net.input("input_ids", "N", "S", dtype=np.int64)
    )
    net.input("attention_mask", "N", "S", dtype=np.int64)
    x = net.op("Tanh", net.op("MatMul", x, w["in"], name="in"))
    return net.output(x, "N", "S", width, name="last_hidden_state").model()


def decoder(cached, seed=0, width=64, attentions=False):
    """One head. The first step attends to no later token, and the table is the output layer too."""
    net, w = Net(prefix="later" * cached), _weights(seed, width)
    ids, mask = (
        net.input(name, "N", axis, dtype=np.int64)
        for name, axis in (("input_ids", "T"), ("encoder_attention_mask", "S"))
    )
    states, table = net.input("encoder_hidden_states", "N", "S", width), net.weight(w["table"], "table")

    def linear(x, name):
        return net.op("Add", net.op("MatMul", x, net.weight(w[name]), name=name), net.weight(w["bias"]))

    attended = []

    def attend(x, keys, values, allowed):
        scores = net.op("MatMul", x, net.op("Transpose", keys, perm=[0, 1, 3, 2]))
        shares = net.op("Softmax", net.op("Div", net.op("Where", allowed(scores), scores, -1e9), 4.0))
        attended.append(shares)
        return net.op("MatMul", shares, values)

    def causal(scores):
        ones = net.op("Expand", 1.0, net.op("Shape", scores))
        return net.op("Cast", ones if cached else net.op("Trilu", ones, upper=0), to=9)

    x = net.op("Unsqueeze", net.op("Mul", net.op("Gather", table, ids), 8.0), [1])
    made = [linear(x, "key"), linear(x, "value")]
    if cached:
        past = [
            net.input(f"past_key_values.{name}", "N", 1, "P" if "de" in name[:4] else "S", width)
            for name in CACHES
        ]
        made, cross = [net.op("Concat", *pair, axis=2) for pair in zip(past, made, strict=False)], past[2:]
    else:
        cross = [linear(net.op("Unsqueeze", states, [1]), f"cross_{side}") for side in ("key", "value")]
    x = net.op("Add", x, attend(linear(x, "q"), *made, causal))
    real = net.op("Cast", net.op("Unsqueeze", mask, [1, 2]), to=9)
    x = net.op("Add", x, net.op("Mul", attend(linear(x, "cross_q"), *cross, lambda _: real), 4.0))
    x = net.op("Squeeze", linear(x, "out"), [1])
    net.output(
        net.op("MatMul", x, net.op("Transpose", table, perm=[1, 0]), name="head"),
        "N",
        "T",
        WORDS,
        name="logits",
    )
    for name, value in zip(CACHES, made if cached else made + cross, strict=False):
        net.output(value, "N", 1, None, width, name=f"present.{name}")
    if attentions:
        net.output(net.op("Identity", attended[1]), "N", 1, "T", "S", name="cross_attentions.0")
    return net.model()


def merged():
    """Each branch holds its own weights, under the same names as the other's."""
    first, later = decoder(False).graph, decoder(True).graph
    later.initializer.extend(
        x for x in first.initializer if x.name not in {y.name for y in later.initializer}
    )
    for name in CACHES[2:]:
        later.node.add(op_type="Identity", input=[f"past_key_values.{name}"], output=[f"present.{name}"])
    branches = {
        key: helper.make_graph(graph.node, key, [], first.output, graph.initializer)
        for key, graph in (("else_branch", first), ("then_branch", later))
    }
    for branch in branches.values():
        for value in branch.output:
            next(node for node in branch.node if value.name in node.output).output[0] += "_1"
            value.name += "_1"
    switch = helper.make_node("If", ["use_cache_branch"], [x.name for x in first.output], **branches)
    inputs = [*later.input, helper.make_tensor_value_info("use_cache_branch", 9, [1])]
    graph = helper.make_graph([switch], "merged", inputs, first.output)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def folder(home, one_decoder=True, attentions=False, **generation):
    """Only two decoders give `attentions`."""
    decoders = {
        "decoder_model": decoder(False, attentions=attentions),
        "decoder_with_past_model": decoder(True, attentions=attentions),
    }
    bert_folder(home)
    for name, model in ({"decoder_model_merged": merged()} if one_decoder else decoders).items():
        onnx.save(model, home / f"{name}.onnx")
    onnx.save(encoder(), home / "encoder_model.onnx")
    put(home / "config.json", {"model_type": "bert", "is_encoder_decoder": True})
    usual = {"decoder_start_token_id": START, "eos_token_id": END, "max_length": 9}
    put(home / "generation_config.json", usual | generation)
    return home


def greedy(inputs, most):
    """For one sample, without a cache: the whole text is read again for each token."""
    feeds = {
        "encoder_hidden_states": run(encoder(), inputs),
        "encoder_attention_mask": inputs["attention_mask"],
    }
    tokens, model = [START], decoder(False)
    while len(tokens) <= most and tokens[-1] != END:
        tokens.append(int(run(model, feeds | {"input_ids": np.array([tokens])})[0, -1].argmax()))
    return tokens
