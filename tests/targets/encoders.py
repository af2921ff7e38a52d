"""A small text encoder, spelt as old exporters spell one: opset 11, loose norms, and a mask of finfo.min."""

import numpy as np
import onnx
from graphs import Net

WORDS, TOKENS, WIDTH, HEADS = 300, 12, 64, 2


def _norm(net, x, has_offset=True):
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, 2.0), axes=[-1])
    normed = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-12)))
    scaled = net.op("Mul", normed, 1 + net.random(WIDTH, scale=0.1))
    return net.op("Add", scaled, net.random(WIDTH, scale=0.1)) if has_offset else scaled


def _gelu(net, x):
    gate = net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5)), 1.0)
    return net.op("Mul", net.op("Mul", x, gate), 0.5)


def _attention(net, x, mask, sharpness):
    lengths = net.op("Gather", net.op("Shape", x), np.array([0, 1]))
    by_head = net.op("Concat", lengths, np.array([HEADS, WIDTH // HEADS]), axis=0)
    q, k, v = (
        net.op("Transpose", net.op("Reshape", net.linear(x, WIDTH, WIDTH, name=name), by_head), perm=order)
        for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    scores = net.op("Add", net.op("Div", net.op("MatMul", q, k), 6 / sharpness), mask)
    mixed = net.op("MatMul", net.op("Softmax", scores, axis=3), v)
    return net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), net.op("Shape", x))


def encoder(sharpness=1.0, picks_mask=False):
    """`sharpness` multiplies attention's scores. With `picks_mask` a Where makes the mask."""
    net = Net(opset=11)
    ids = net.input("input_ids", "N", "T", dtype=np.int64)
    real = net.op("Unsqueeze", net.input("attention_mask", "N", "T", dtype=np.int64), axes=[1, 2])
    lowest = np.finfo(np.float32).min
    if picks_mask:
        mask = net.op("Where", net.op("Cast", real, to=onnx.TensorProto.BOOL), 0.0, lowest)
    else:
        mask = net.op("Mul", net.op("Sub", 1.0, net.op("Cast", real, to=onnx.TensorProto.FLOAT)), lowest)
    x = _norm(net, net.op("Gather", net.random(WORDS, WIDTH), ids))
    x = _norm(net, net.op("Add", x, _attention(net, x, mask, sharpness)))
    inner = _gelu(net, net.linear(x, WIDTH, 128, name="up"))
    x = _norm(net, net.op("Add", x, net.linear(inner, 128, WIDTH, name="down")), has_offset=False)

    def data(count=64):
        is_real = np.arange(TOKENS) < net.rng.integers(3, TOKENS + 1, (count, 1))
        words = net.rng.integers(1, WORDS, is_real.shape)
        return {"input_ids": words * is_real, "attention_mask": is_real.astype(np.int64)}

    net.data = data
    return net.output(x, "N", "T", WIDTH)


def one_by_one(data):
    count = len(next(iter(data.values())))
    return [{name: array[place : place + 1] for name, array in data.items()} for place in range(count)]
