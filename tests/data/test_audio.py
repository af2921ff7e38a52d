"""Folders of sound files."""

import json

import numpy as np
import pytest
import soundfile
from data.samples import in_order, read, sample_set, spec, takes

from bitwright import BitwrightWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
WAVEFORM = takes(spec("input_values", "N", "T"))
MEL = takes(spec("input_features", "N", 80, 100))
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000, "chunk_length": 1}
WRITES = {"audio_processor": WHISPER, "generation_config": {"decoder_start_token_id": 1}}


def tone(number, rate, seconds=0.5):
    return np.sin(2 * np.pi * (200 + 100 * number) * np.arange(int(seconds * rate)) / rate) / 2


def clips(home, ending="wav", rate=16000, channels=1, seconds=0.5):
    for number in range(8):
        soundfile.write(
            home / f"{number}.{ending}", np.tile(tone(number, rate, seconds)[:, None], channels), rate
        )
    return home


@pytest.mark.parametrize(
    ("ending", "rate", "channels"),
    [
        ("WAV", 8000, 1),
        ("flac", 44100, 2),
        ("ogg", 22050, 6),
        ("mp3", 48000, 2),
        ("aiff", 44100, 2),
        ("caf", 16000, 1),
        ("au", 8000, 1),
    ],
)
def test_any_format_gives_the_same_sound(tmp_path, ending, rate, channels):
    found = in_order(
        read(clips(tmp_path, ending, rate, channels), WAVEFORM, sample_rate=16000), "input_values"
    )
    for number, sound in enumerate(found):
        assert np.abs(sound[400:7600] - tone(number, 16000)[400:7600]).max() < (
            0.1 if ending in ("ogg", "mp3") else 0.01
        )


def test_a_tone_lights_its_own_mel_band(tmp_path):
    found = in_order(read(clips(tmp_path), MEL, audio_processor=WHISPER), "input_features")
    step = (15 + 27 * np.log(8) / np.log(6.4)) / 81 * 200 / 3  # in hertz, under 1 kHz
    middles = [step * (x[:, 20].argmax() + 1) for x in found]
    assert middles == pytest.approx(range(200, 1000, 100), abs=step)


def test_a_long_clip_is_cut_and_loses_its_transcript(tmp_path):
    soundfile.write(clips(tmp_path) / "3.wav", tone(3, 16000, 2), 16000)
    (tmp_path / "metadata.csv").write_text("file_name,text\n2.wav,two\n3.wav,three\n")
    with pytest.warns(BitwrightWarning, match="1 of the clips are longer than 1 seconds"):
        assert in_order(read(tmp_path, MEL, **WRITES))[2:5] == ["two", "", ""]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,transcription\n" + "".join(f'{n}.wav,"Café, {n}"\n' for n in range(8))),
        (
            "Metadata.CSV",
            "\ufeffFile_Name;Text\r\n\r\n" + "".join(f".\\{n}.WAV;Café, {n}\r\n" for n in range(8)),
        ),
        (
            "metadata.jsonl",
            "".join(json.dumps({"sentence": f"Café, {n}", "file_name": f"{n}.wav"}) + "\n" for n in range(8)),
        ),
    ],
    ids=["csv", "as a spreadsheet saves it", "jsonl"],
)
def test_transcripts(tmp_path, name, text):
    (clips(tmp_path) / name).write_bytes(text.encode())
    assert in_order(read(tmp_path, MEL, **WRITES)) == [f"Café, {n}" for n in range(8)]


def test_a_ctc_model_gets_transcripts_in_its_own_characters(tmp_path):
    (clips(tmp_path) / "metadata.csv").write_text(
        "file_name,text\n" + "".join(f"{n}.wav,a b!\n" for n in range(8))
    )
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    assert in_order(read(tmp_path, WAVEFORM, tokenizer=tmp_path, blank=0, sample_rate=16000))[0].tolist() == [
        2,
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b"not a sound"), "Cannot read .*3.wav as sound"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "3.wav is empty, cut short"),
        (lambda path: path.with_name("metadata.csv").write_text("a,b\nx,y\n"), "`file_name`"),
    ],
)
def test_a_bad_clip_is_named(tmp_path, damage, message):
    damage(clips(tmp_path) / "3.wav")
    with pytest.raises(InputError, match=message):
        read(tmp_path, WAVEFORM, sample_rate=16000)


def test_a_model_of_features_needs_its_config(tmp_path):
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        read(clips(tmp_path), MEL, sample_rate=16000)


def test_the_rate_is_asked_for(tmp_path):
    with pytest.raises(InputError, match=r"--sample-rate: usually 16000"):
        read(clips(tmp_path), WAVEFORM)
    with pytest.raises(InputError, match="which features"):
        read(tmp_path, WAVEFORM, audio_processor={"sampling_rate": 16000})


def test_silence_is_an_ordinary_input_unless_nearly_all_is(tmp_path):
    soundfile.write(clips(tmp_path) / "0.wav", np.zeros(9000), 16000)
    found = in_order(read(tmp_path, MEL, audio_processor=WHISPER), "input_features")
    assert len(found) == 8
    assert set(found[0].flat) == {-1.5}
    for number in range(1, 8):
        soundfile.write(tmp_path / f"{number}.wav", np.full(9000, number / 100), 44100)
    with pytest.raises(InputError, match="little but silence"):
        read(tmp_path, MEL, audio_processor=WHISPER)


def write_m4a(path, sound, rate, codec):
    av = pytest.importorskip("av")
    with av.open(path, "w", format="mp4") as container:
        track = container.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.tile(sound, (2, 1)).astype(np.float32), "fltp", "stereo")
        frame.sample_rate = rate
        frame.pts = 0
        container.mux([*track.encode(frame), *track.encode()])


@pytest.mark.parametrize(("name", "codec"), [("3.m4a", "aac"), ("3.M4A", "alac"), ("3.wav", "aac")])
def test_m4a_is_read_by_its_content(tmp_path, name, codec):
    (clips(tmp_path) / "3.wav").unlink()
    write_m4a(tmp_path / name, tone(3, 44100), 44100, codec)
    found = in_order(read(tmp_path, WAVEFORM, sample_rate=16000), "input_values")[3]
    assert np.abs(found[400:7600] - tone(3, 16000)[400:7600]).max() < 0.05


def test_a_playlist_is_not_followed(tmp_path):
    write_m4a(tmp_path / "other.bin", tone(3, 44100), 44100, "aac")
    (clips(tmp_path) / "list.m4a").write_text("ffconcat version 1.0\nfile other.bin\n")
    with pytest.raises(InputError, match=r"Cannot read .*list\.m4a"):
        read(tmp_path, WAVEFORM, sample_rate=16000)


def test_the_other_files_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("bitwright.data.audio.files.installed", lambda name: False)
    for name in ("a.m4a", "b.mid", "notes.txt"):
        (clips(tmp_path) / name).touch()
    missing, others = sorted(sample_set(tmp_path, WAVEFORM, sample_rate=16000).notes)
    assert "(1 .m4a), and were skipped. To read them: pip install 'bitwright[media]'" in missing
    assert others == "Passed over 1 of the files, which are not read as sound: 1 .mid."
