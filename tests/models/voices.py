"""Small voices with Piper's and Kokoro's inputs: phonemes get durations, and frames become sound."""

import json
import string

import numpy as np
import onnx
from graphs import Net

from bitwright.data.split import joined
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of

HOP = 64
_SYMBOLS = ["_", "^", "$", " ", ".", *string.ascii_lowercase, *"ɐɑɒæðəɚɛɜɡɪŋɔɹʃʊʌʒθˈˌː"]
_WORDS = ["the", "dog", "cat", "man", "rides", "plays", "throws", "horse", "guitar", "onion", "outside"]


def config(speakers=1):
    return {
        "audio": {"sample_rate": 22050},
        "espeak": {"voice": "en-us"},
        "language": {"name_english": "English"},
        "inference": {"noise_scale": 0.5, "length_scale": 1.25, "noise_w": 0.25},
        "phoneme_type": "espeak",
        "phoneme_id_map": {symbol: [number] for number, symbol in enumerate(_SYMBOLS)},
        "num_symbols": len(_SYMBOLS),
        "num_speakers": speakers,
    }


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, rng.integers(3, 6))) + "." for _ in range(count)]


def _ints(*numbers):
    return np.array(numbers, np.int64)


def _frames(net, hidden, durations):
    """Repeat each phoneme's vector for its whole number of frames, by a product with a path of ones."""
    whole = net.op("Ceil", durations)
    ends = net.op("Transpose", net.op("CumSum", whole, np.int64(2)), perm=[0, 2, 1])
    starts = net.op("Sub", ends, net.op("Transpose", whole, perm=[0, 2, 1]))
    count = net.op("Cast", net.op("ReduceMax", ends, keepdims=0), to=onnx.TensorProto.INT64)
    times = net.op("Cast", net.op("Range", np.int64(0), count, np.int64(1)), to=onnx.TensorProto.FLOAT)
    path = net.op("And", net.op("GreaterOrEqual", times, starts), net.op("Less", times, ends))
    return net.op("MatMul", hidden, net.op("Cast", path, to=onnx.TensorProto.FLOAT))


def _tone(net, frames):
    """A sine that follows a predicted pitch, of about 0.3 radians for each value of the sound."""
    hidden = net.op("Tanh", net.conv(frames, 128, 32, 3, pads=[1, 1], name="intonation"))
    pitch = net.op("Add", net.op("Tanh", net.conv(hidden, 1, 128, 1, name="pitch")), np.float32(3))
    stretched = net.op("Resize", pitch, "", np.float32([1, 1, HOP]))
    return net.op("Sin", net.op("CumSum", net.op("Mul", stretched, np.float32(0.1)), np.int64(2)))


def voice(speakers=1):
    net = Net()
    ids = net.input("input", "batch_size", "phonemes", dtype=np.int64)
    net.input("input_lengths", "batch_size", dtype=np.int64)
    noise_scale, length_scale, _ = (net.op("Gather", net.input("scales", 3), _ints(at)) for at in range(3))
    del net.inputs[3:]
    embedded = net.op("Gather", net.random(len(_SYMBOLS), 64), ids, name="phonemes")
    if speakers > 1:
        speaker = net.op(
            "Gather", net.random(speakers, 1, 64), net.input("sid", "batch_size", dtype=np.int64)
        )
        embedded = net.op("Add", embedded, speaker)
    wave = _sound(net, embedded, length_scale, noise_scale, has_oscillator=False)
    return net.output(net.op("Unsqueeze", wave, _ints(1)), "batch_size", 1, 1, "time", name="output").model()


def kokoro(tokens="input_ids"):
    net = Net()
    embedded = net.op("Gather", net.random(178, 64), net.input(tokens, 1, "phonemes", dtype=np.int64))
    styled = net.op("Add", embedded, net.op("MatMul", net.input("style", 1, 256), net.random(256, 64) / 16))
    length_scale = net.op("Reciprocal", net.input("speed", 1))
    wave = _sound(net, styled, length_scale, noise_scale=None, has_oscillator=True)
    return net.output(net.op("Squeeze", wave, _ints(1)), 1, "time", name="waveform").model()


def _sound(net, embedded, length_scale, noise_scale, has_oscillator):
    hidden = net.op("Transpose", embedded, perm=[0, 2, 1])
    hidden = net.op("Tanh", net.conv(hidden, 128, 64, 5, pads=[2, 2], name="encoder"))
    durations = net.op("Mul", net.op("Exp", net.conv(hidden, 1, 128, 1, name="durations")), length_scale)

    frames = _frames(net, hidden, durations)
    if noise_scale is not None:
        frames = net.op("Add", frames, net.op("Mul", net.op("RandomNormalLike", frames), noise_scale))
    frames = net.op("Tanh", net.conv(frames, 32, 128, 3, pads=[1, 1], name="flow"))
    taps = net.random(32, 1, 2 * HOP, scale=0.05)
    wave = net.op("ConvTranspose", frames, taps, strides=[HOP], pads=[HOP // 2] * 2, name="upsample")
    if has_oscillator:
        wave = net.op("Add", wave, _tone(net, frames))
    return net.op("Tanh", wave)


def save(folder, speakers=1, name="voice.onnx"):
    path = folder / name
    onnx.save(voice(speakers), path)
    (folder / f"{name}.json").write_text(json.dumps(config(speakers)))
    return path


def fed(model, data, **options):
    with open_inputs(model, data, request_of(options), None) as inputs:
        return [batch.inputs for batch in joined(inputs.split.calibration, inputs.split.held_out)]
