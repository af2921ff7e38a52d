"""No sample that a saved calibration saw is held out, whatever became of the data."""

import json
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from data.samples import PLAIN, spec, takes
from graphs import Net

import bitwright
from bitwright import BitwrightWarning, InputError
from bitwright.calibration.activations import Origin
from bitwright.calibration.archive import Observed
from bitwright.data.split import open_data
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of
from bitwright.records import DataOptions

FIXTURES = Path(__file__).with_name("fixtures")
TINY = FIXTURES / "tiny.onnx"
# What the fixtures were made from.
X = np.random.default_rng(0).standard_normal(408 + 64 * 16)[408:].reshape(64, 16).astype(np.float32)
NEW = np.random.default_rng(2).standard_normal((40, 16), np.float32)
EDITS = {
    "none": X,
    "added": np.concatenate([NEW, X]),
    "removed": X[5:],
    "reordered": X[::-1],
    "copied": np.concatenate([X, X[::3], NEW]),
}


def header(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("header.json"))


def observed(path, data=X):
    return {data[at].tobytes() for origin in header(path)["origins"] for at in origin["samples"]}


def held_out(data, calibration, model=TINY, **options):
    request = request_of(options, calibration=calibration)
    with open_inputs(model, {"x": data}, request, None) as inputs:
        return [row.tobytes() for batch in inputs.split.held_out for row in batch.inputs["x"]]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("version", [1, 2])
def test_what_was_seen_is_never_held_out(version, edit):
    path, data = FIXTURES / f"v{version}.calibration", EDITS[edit]
    assert header(path)["version"] == version
    for seed in (3,) if edit == "none" else (3, 4):
        with warnings.catch_warnings(action="error"):
            found = held_out(data, path, seed=seed)
        assert not observed(path) & set(found)
        assert len(found) == pytest.approx(len(data) / 4, abs=1)


def test_todays_files_match_the_fixture_and_merge_with_version_1(tmp_path):
    bitwright.calibrate(TINY, {"x": X}, tmp_path / "saved", seed=3)
    assert header(tmp_path / "saved") == header(FIXTURES / "v2.calibration")
    bitwright.calibrate(TINY, {"x": NEW}, tmp_path / "both", merge=FIXTURES / "v1.calibration")
    own = {NEW[at].tobytes() for at in header(tmp_path / "both")["origins"][0]["samples"]}
    assert not (own | observed(FIXTURES / "v1.calibration")) & set(
        held_out(EDITS["added"], tmp_path / "both")
    )


def test_a_calibration_that_saw_everything_is_refused():
    path = FIXTURES / "v2.calibration"
    seen = X[header(path)["origins"][0]["samples"]]
    with pytest.raises(InputError, match="nothing to hold out"):
        bitwright.quantize(TINY, {"x": seen}, calibration=path)
    with pytest.warns(BitwrightWarning, match="saw all but 2"):
        assert set(held_out(np.concatenate([seen, NEW[:2]]), path)) == {row.tobytes() for row in NEW[:2]}


@pytest.mark.parametrize("kind", ["sequences", "hidden input"])
def test_version_1_warns_where_it_cannot_know(kind, tmp_path):
    """Sequences are found by the positions that were kept. Without any, appended data is still safe."""
    net, data = Net(), np.random.default_rng(0).standard_normal((80, 3, 16), np.float32)
    x = net.input("x", "N", 3, 16)
    model = net.output(
        net.linear(x if kind == "sequences" else net.op("Tanh", x), 16, 64), "N", 3, 64
    ).model()
    bitwright.calibrate(model, {"x": data[:64]}, tmp_path / "new")
    old = header(tmp_path / "new") | {"version": 1}
    del old["origins"][0]["keys"]
    with zipfile.ZipFile(tmp_path / "new") as source, zipfile.ZipFile(tmp_path / "old", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, json.dumps(old) if name == "header.json" else source.read(name))
    with pytest.warns(BitwrightWarning, match="may have seen held-out samples"):
        found = held_out(data[::-1] if kind == "sequences" else data, tmp_path / "old", model, seed=9)
    assert len(found) == 20
    assert not observed(tmp_path / "old", data) & set(found)


def saved_from(data, signature, batches):
    with open_data(data, signature, DataOptions(), 0) as split:
        ids = np.concatenate([batch.ids for batch in split.calibration[:batches]])
        origin = Origin(split.fingerprint, 0, tuple(ids), split.keys(split.calibration[:batches]))
        return ids, [Observed("saved", [origin], {})]


def test_samples_are_found_when_fixed_batches_have_shifted():
    data, signature = np.random.default_rng(0).standard_normal((200, 4)), takes(spec("x", 2, 4))
    seen, saved = saved_from(data, signature, 40)
    with open_data(data[1:-1], signature, DataOptions(), 0, saved) as split:
        found = np.concatenate([batch.ids for batch in split.held_out]) + 1
    assert len(found) == 50
    assert not set(seen) & set(found)


def test_a_shortened_stream_keeps_its_order_and_loses_what_was_seen():
    data = np.random.default_rng(0).standard_normal((200, 4))
    data[[3, 4, 110]] = 0  # silence
    stream = takes(*PLAIN.inputs, spec("h", "N", 3), gives=[spec("y", "N", 4), spec("h_out", "N", 3)])
    with open_data(data[:120], stream, DataOptions(), 0, saved_from(data, stream, 100)[1]) as split:
        assert [batch.ids[0] for batch in split.held_out] == list(range(100, 120))


def test_windows_of_text_are_found_after_an_edit_has_shifted_them():
    signature = takes(spec("input_ids", "N", "T", dtype=np.int64))
    text = np.random.default_rng(0).integers(0, 500, 200 * 128)
    seen, saved = saved_from(text.reshape(-1, 128), signature, 8)
    with open_data(text[64:-64].reshape(-1, 128), signature, DataOptions(), 0, saved) as split:
        found = np.concatenate([batch.ids for batch in split.held_out])
    assert len(found) == 50
    assert not set(seen) & {*found, *(found + 1)}
