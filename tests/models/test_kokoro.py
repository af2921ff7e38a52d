"""Voices with Kokoro's inputs and its oscillator. kokoro-onnx is the oracle."""

import json

import numpy as np
import onnx
import pytest
from models import voices
from models.voices import fed

import bitwright
from bitwright import InputError, Plan

kokoro_onnx = pytest.importorskip("kokoro_onnx")
pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")

SENTENCES = voices.sentences(32)
QUICK = {"effort": "quick", "stress": False}
STYLES = {
    name: np.random.default_rng(seed).normal(size=(510, 1, 256)).astype(np.float32)
    for seed, name in enumerate(["af_one", "bm_two", "ff_trois"])
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As the hub lays it out, with a tokenizer of phonemes that is no use for text."""
    folder = tmp_path_factory.mktemp("kokoro")
    (folder / "onnx").mkdir()
    (folder / "voices").mkdir()
    onnx.save(voices.kokoro(), folder / "onnx/model.onnx")
    (folder / "config.json").write_text(json.dumps({"model_type": "style_text_to_speech_2"}))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 43}}}))
    (folder / "lines.txt").write_text("\n".join(SENTENCES))
    for name, styles in STYLES.items():
        styles.tofile(folder / "voices" / f"{name}.bin")
    with (folder / "all.bin").open("wb") as archive:
        np.savez(archive, **STYLES)
    return folder


def content(inputs):
    return tuple((array.dtype, array.shape, array.tobytes()) for _, array in sorted(inputs.items()))


def fed_by_the_library(model, archive, languages, monkeypatch):
    speaker = kokoro_onnx.Kokoro(str(model), str(archive))
    run = speaker.sess.run
    calls = []
    monkeypatch.setattr(speaker.sess, "run", lambda names, feeds: calls.append(feeds) or run(names, feeds))
    by_speaker = {}
    for name, language in languages.items():
        for line in SENTENCES[:8]:
            speaker.create(line, name, lang=language, trim=False)
        by_speaker[name] = set(map(content, calls[-8:]))
    return by_speaker


def test_the_english_speakers_share_the_lines_as_the_library_feeds_them(folder, monkeypatch):
    languages = {"af_one": "en-us", "bm_two": "en-gb"}
    wanted = fed_by_the_library(folder / "onnx/model.onnx", folder / "all.bin", languages, monkeypatch)
    found = set(map(content, fed(folder, SENTENCES[:8])))
    assert found <= wanted["af_one"] | wanted["bm_two"]
    assert found & wanted["af_one"] and found & wanted["bm_two"]
    assert set(map(content, fed(folder, SENTENCES[:8], voices=folder / "all.bin"))) == found


def test_a_lone_file_with_one_speaker_of_another_language(folder, tmp_path, monkeypatch):
    onnx.save(voices.kokoro("tokens"), model := tmp_path / "kokoro.onnx")
    (text := tmp_path / "lines.txt").write_text("\n".join(SENTENCES[:8]))
    wanted = fed_by_the_library(model, folder / "all.bin", {"ff_trois": "fr-fr"}, monkeypatch)
    assert set(map(content, fed(model, text, voices=folder / "voices/ff_trois.bin"))) == wanted["ff_trois"]


def test_the_pitch_is_judged_apart_from_the_sound(folder, tmp_path, no_benchmark):
    plan = Plan({"intonation": "3bit-float"})
    with pytest.raises(bitwright.BudgetError, match=r"error metric on .*'pitch"):
        bitwright.quantize(folder, folder / "lines.txt", plan=plan, **QUICK)
    lenient = bitwright.quantize(folder, folder / "lines.txt", plan=plan, max_error=100, **QUICK)
    drops = {judge["metric"]: judge["drop"] for judge in lenient.report["accuracy"]["judges"]}
    assert drops["audio"] < 1e-3

    saved = lenient.save(tmp_path / "small.onnx")
    sound, _ = kokoro_onnx.Kokoro(str(saved), str(folder / "all.bin")).create("A dog.", "af_one", trim=False)
    assert len(sound) > 5 * voices.HOP


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (None, "Cannot read"),
        (b"", "does not hold Kokoro's styles"),
        (bytes(1000), "does not hold Kokoro's styles"),
        (np.full(256, np.nan, np.float32).tobytes(), "does not hold Kokoro's styles"),
    ],
)
def test_files_that_hold_no_styles(folder, tmp_path, stored, message):
    if stored is not None:
        (tmp_path / "af.bin").write_bytes(stored)
    with pytest.raises(InputError, match=message):
        fed(folder, SENTENCES, voices=tmp_path / "af.bin")


def test_speakers_are_needed_for_kokoro_and_refused_for_any_other_model(folder, tmp_path):
    with pytest.raises(InputError, match="Give --voices"):
        fed(voices.kokoro(), SENTENCES)
    with pytest.raises(InputError, match="--voices is for Kokoro"):
        fed(voices.save(tmp_path), SENTENCES, voices=folder / "voices")


def test_a_result_never_replaces_a_speakers_file(folder, tmp_path):
    STYLES["af_one"].tofile(speaker := tmp_path / "out.onnx")
    plan = Plan({"flow": "8bit-float"})
    result = bitwright.quantize(folder, SENTENCES, plan=plan, voices=speaker, **QUICK)
    with pytest.raises(bitwright.BitwrightError, match="input"):
        result.save(speaker)
    assert speaker.read_bytes() == STYLES["af_one"].tobytes()
