"""Voices, which take text, and whose durations and sound are judged apart. Piper itself is the oracle."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import piper
import pytest
from graphs import session
from models import voices
from models.voices import fed
from onnx import numpy_helper

import bitwright
from bitwright import InputError, Plan

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")

SENTENCES = voices.sentences(48)
QUICK = {"effort": "quick", "stress": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return voices.save(tmp_path_factory.mktemp("voice"))


@pytest.fixture(scope="module")
def result(model):
    text = model.with_name("sentences.txt")
    text.write_text("\n".join(SENTENCES))
    return bitwright.quantize(model, text, max_length=128)


@pytest.fixture(scope="module")
def saved(result, tmp_path_factory):
    return pickle.loads(pickle.dumps(result)).save(tmp_path_factory.mktemp("out") / "small.onnx")


def judges(report):
    return {judge["metric"]: judge for judge in report["accuracy"]["judges"]}


def test_the_layers_before_the_durations_shrink_too(result):
    assert result.plan.layers["encoder"] != "float"
    assert result.report["size"]["smaller"] > 2.5
    assert set(judges(result.report)) == {"audio", "error"}
    assert "long inputs" in str(result)
    assert set(result.report["speed"]["input_shapes"]) == {"input", "input_lengths", "scales"}


def test_piper_speaks_with_the_result_at_the_same_pace(model, saved):
    def lengths(path):
        speaker = piper.PiperVoice.load(path)
        return [
            len(next(iter(speaker.synthesize(line))).audio_float_array) for line in voices.sentences(20, 1)
        ]

    assert sum(lengths(saved)) == pytest.approx(sum(lengths(model)), rel=0.02)
    assert json.loads(Path(f"{saved}.json").read_text()) == voices.config()
    assert [value.name for value in session(saved).get_inputs()] == ["input", "input_lengths", "scales"]
    assert [value.name for value in session(saved).get_outputs()] == ["output"]


def test_sherpa_onnx_speaks_with_the_result(saved):
    sherpa = pytest.importorskip("sherpa_onnx")
    espeak = Path(piper.__file__).with_name("espeak-ng-data")
    files = sherpa.OfflineTtsVitsModelConfig(str(saved), "", f"{saved}.tokens.txt", str(espeak))
    speaker = sherpa.OfflineTts(sherpa.OfflineTtsConfig(sherpa.OfflineTtsModelConfig(files)))
    settings = sherpa.GenerationConfig()
    if hasattr(settings, "phoneme_codepoints"):  # from release 2, it has no eSpeak of its own
        sentences = piper.PiperVoice.load(saved).phonemize("A dog.")
        settings.phoneme_codepoints = [list(map(ord, phonemes)) for phonemes in sentences]
    speech = speaker.generate("A dog.", settings)
    assert speech.sample_rate == 22050
    assert len(speech.samples) > 10 * voices.HOP


def test_it_is_fed_what_piper_feeds_it(model):
    speaker = piper.PiperVoice.load(model)
    wanted = {tuple(next(iter(speaker.synthesize(line))).phoneme_ids) for line in SENTENCES}
    batches = fed(model, SENTENCES)
    assert {tuple(batch["input"][0]) for batch in batches} == wanted
    np.testing.assert_array_equal(batches[0]["scales"], np.float32([0.5, 1.25, 0.25]))


def test_every_speaker_gets_sentences_and_a_long_line_is_cut(tmp_path):
    batches = fed(voices.save(tmp_path, speakers=3), [*SENTENCES, "dog " * 100_000])
    assert {batch["sid"][0] for batch in batches} == {0, 1, 2}
    assert 500 < max(batch["input"].shape[1] for batch in batches) <= 512


def test_durations_that_are_wrong_fail_though_the_sound_is_right(model, no_benchmark):
    plan = Plan({"durations": "2bit-float"})
    with pytest.raises(bitwright.BudgetError, match="error metric on 'durations"):
        bitwright.quantize(model, SENTENCES, plan=plan, **QUICK)
    lenient = bitwright.quantize(model, SENTENCES, plan=plan, max_error=100, **QUICK)
    assert judges(lenient.report)["audio"]["drop"] < 1e-3


def test_compare_lines_up_a_voice_that_speaks_more_slowly(model):
    slower = onnx.load(model)
    (conv,) = (node for node in slower.graph.node if node.name == "durations")
    (bias,) = (tensor for tensor in slower.graph.initializer if tensor.name == conv.input[2])
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + np.float32(0.2), bias.name))
    found = judges(bitwright.compare(model, slower, SENTENCES))
    assert found["audio"]["drop"] < 1e-3
    assert found["error"]["drop"] > 20


def test_arrays_need_no_config_and_no_piper(model, no_benchmark):
    result = bitwright.quantize(voices.voice(), fed(model, SENTENCES), **QUICK)
    assert result.plan.layers["encoder"] != "float"


def test_a_result_never_replaces_the_config_that_was_read(model, result):
    with pytest.raises(InputError):
        result.save(f"{model}.json")
    assert json.loads(Path(f"{model}.json").read_text()) == voices.config()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, {}, r"its \.onnx\.json beside it"),
        ({**voices.config(), "audio": None}, {}, "not as Piper writes it"),
        ({**voices.config(), "espeak": {"voice": "no-such-language"}}, {}, "Piper cannot turn"),
        (voices.config(speakers=2), {}, "Piper feeds this voice"),
        (voices.config(), {"prompt": "Say: "}, "Leave out --prompt"),
        (voices.config(), {"state": ["output=input"]}, "keeps no state"),
    ],
)
def test_bad_input(tmp_path, config, options, message):
    model = voices.save(tmp_path)
    Path(f"{model}.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        bitwright.quantize(model, SENTENCES, **options)


def test_without_piper_the_extra_is_named(model, monkeypatch):
    monkeypatch.setattr("bitwright.data.voice.piper.installed", lambda _: False)
    with pytest.raises(InputError, match=r"bitwright\[voice\]"):
        bitwright.quantize(model, SENTENCES)
