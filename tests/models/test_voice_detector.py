"""Sound files as the stream that Silero's voice detector hears. Its own library is the oracle."""

from importlib.resources import files

import numpy as np
import pytest
import soundfile
from graphs import Net
from models.voices import fed

import bitwright
from bitwright import InputError

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")


def detector():
    net = Net()
    sound, state = net.input("input", "N", 576), net.input("state", 2, "N", 64)
    net.input("sr", dtype=np.int64)
    heard = net.op("Abs", net.linear(sound, 576, 64, name="ear"))
    new_state = net.op("Tanh", net.op("Add", net.op("Mul", state, 0.5), heard))
    remembered = net.op("ReduceMean", new_state, axes=[0], keepdims=0)
    net.output(net.op("Sigmoid", net.linear(remembered, 64, 1)), "N", 1, name="output")
    return net.output(new_state, 2, "N", 64, name="stateN").model()


def save(folder, sounds, rate=16_000):
    for number, sound in enumerate(sounds):
        soundfile.write(folder / f"{number}.wav", sound, rate, subtype="FLOAT")
    return folder


def noises(count, length):
    return np.random.default_rng(0).uniform(-0.5, 0.5, (count, length)).astype(np.float32)


@pytest.mark.torch
@pytest.mark.parametrize("rate", [16_000, 8_000])
def test_frames_are_those_that_the_library_feeds(tmp_path, monkeypatch, rate):
    import torch
    from silero_vad import load_silero_vad

    (sound,) = noises(1, 40 * 512)
    library = load_silero_vad(onnx=True)
    run = library.session.run
    wanted = []
    monkeypatch.setattr(
        library.session, "run", lambda names, feeds: wanted.append(feeds) or run(names, feeds)
    )
    library.audio_forward(torch.from_numpy(sound), rate)

    model = files("silero_vad.data") / "silero_vad.onnx"
    found = fed(model, save(tmp_path, [sound], rate), sample_rate=rate)
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours["input"], theirs["input"], strict=True)
        np.testing.assert_array_equal(ours["sr"], theirs["sr"], strict=True)


def test_many_clips_are_heard_and_none_on_both_sides(tmp_path):
    levels = np.arange(1, 81, dtype=np.float32) / 100
    square_wave = np.tile(np.float32([1, -1]), 24_000)
    steps = fed(detector(), save(tmp_path, levels[:, None] * square_wave))
    heard = [abs(step["input"][0, -1]) for step in steps]
    calibration, held_out = set(heard[:512]), set(heard[512:])
    assert (len(calibration), len(held_out)) == (8, 16)
    assert calibration.isdisjoint(held_out)


def test_a_folder_of_sound_gives_a_checked_stream(tmp_path, no_benchmark):
    result = bitwright.quantize(detector(), save(tmp_path, noises(4, 8_000)), effort="quick")
    assert result.plan.layers["ear"] != "float"
    assert "a long stream" in str(result)
    assert "Silero's frames at 16,000 Hz" in str(result)


@pytest.mark.parametrize(
    ("sounds", "options", "message"),
    [
        (noises(2, 8_000), {"sample_rate": 44_100}, "Give --sample-rate 16000 or 8000"),
        (np.zeros((2, 8_000)), {}, "little but silence"),
        (noises(1, 900), {}, "too few samples"),
        (noises(1, 400), {"sample_rate": 8_000}, "cut short"),
    ],
)
def test_sound_that_is_refused(tmp_path, sounds, options, message):
    with pytest.raises(InputError, match=message):
        fed(detector(), save(tmp_path, sounds), **options)
