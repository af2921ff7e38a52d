import io
import itertools
import pickle
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
from data.samples import PLAIN, in_order, numbered, read, spec, takes

from bitwright import BitwrightWarning, InputError
from bitwright.data.batches import first_tokens, timing_inputs
from bitwright.data.roles import find_mask
from bitwright.data.split import open_data
from bitwright.model.drivers.decoding_loop import cached_step
from bitwright.records.data_options import DataOptions

X = numbered(40)
PARTS = [X[at : at + 5] for at in range(0, 40, 5)]


def ids(batches):
    return [int(place) for batch in batches for place in batch.ids]


def saved(path, save, *arrays, **named):
    with path.open("wb") as file:
        save(file, *arrays, **named)
    return path


def folder(path, batches):
    path.mkdir()
    for number, batch in enumerate(batches):
        np.savez(path / f"batch{number}.npz", **batch)
    return path


def test_a_seeded_quarter_is_held_out_whatever_the_caps():
    def parts(seed, **caps):
        with open_data({"x": numbered(200)}, PLAIN, DataOptions(), seed, **caps) as split:
            assert {batch.size for batch in split.calibration[:-1]} == {8}
            return ids(split.calibration), ids(split.held_out), split.fingerprint

    calibration, held_out, fingerprint = parts(0)
    assert (len(calibration), len(held_out)) == (150, 50)
    assert sorted(calibration + held_out) == list(range(200))
    assert calibration != sorted(calibration)
    assert parts(0, max_calibration=16, max_held_out=8) == (calibration[:16], held_out[:8], fingerprint)
    assert parts(1)[1] != held_out
    assert parts(1)[2] == fingerprint
    with open_data({"x": numbered(200) + 1}, PLAIN, DataOptions(), 0) as other:
        assert other.fingerprint != fingerprint


FORMS = {
    "npz": lambda path: saved(path / "d.npz", np.savez, x=X, note=np.array([{}], object)),
    "compressed": lambda path: saved(path / "D.NPZ", np.savez_compressed, x=X.astype(np.float64)),
    "npy": lambda path: saved(path / "d.npy", np.save, X.astype(">i4")),
    "fortran": lambda path: saved(path / "d.npy", np.save, np.asfortranarray(X)),
    "stacked runs": lambda path: {"x": X[:, None]},
    "folder": lambda path: folder(path / "d", [{"x": part} for part in PARTS]),
    "folder of samples": lambda path: folder(path / "d", [{"x": row} for row in X]),
    "array": lambda path: X,
    "tuple": lambda path: (X, np.arange(40)),
    "tuple of batches": lambda path: tuple(PARTS),
    "list": lambda path: [{"x": part.tolist(), "file": object()} for part in PARTS],
    "generator": lambda path: ([part, part[:, 0]] for part in PARTS),
    "dataset": lambda path: [(row, int(row[0])) for row in X],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form, tmp_path):
    batches = read(FORMS[form](tmp_path))
    assert ids(batches) == ids(read({"x": X}))
    assert all(batch.inputs["x"].dtype == np.float32 for batch in batches)
    np.testing.assert_array_equal(in_order(batches, "x"), X)
    if form in ("tuple", "generator", "dataset"):
        assert in_order(batches) == list(range(40))


def test_a_generator_may_reuse_its_buffer_and_never_end():
    def endless():
        buffer = np.zeros((2, 4), np.float32)
        for start in itertools.count(0, 2):
            buffer[:] = [[start], [start + 1]]
            yield buffer

    caps = {"max_calibration": 30, "max_held_out": 10}
    with (
        pytest.warns(BitwrightWarning, match="first 40"),
        open_data(endless(), PLAIN, DataOptions(), 0, **caps) as split,
    ):
        np.testing.assert_array_equal(in_order([*split.calibration, *split.held_out], "x"), X)


def test_ragged_files_and_strays(tmp_path):
    path = folder(tmp_path / "d", [{"x": np.full((4, 1 + n % 3, 2), n)} for n in range(12)])
    (path / "notes.txt").write_text("hello")
    (path / "._batch0.npz").write_bytes(b"resource fork")
    np.savez(path / "stats.npz", mean=np.zeros(2))
    with pytest.warns(BitwrightWarning, match="stats.npz"):
        batches = read(path, takes(spec("x", "N", "T", 2)))
    assert [(len(row), row[0, 0]) for row in in_order(batches, "x")] == [
        (1 + n // 4 % 3, n // 4) for n in range(48)
    ]


@pytest.mark.parametrize(
    ("other", "value"),
    [
        (spec("o"), np.array(2.0)),
        (spec("o", "N", "P", 2), np.zeros((5, 0, 2))),
        (spec("o", 2, "N", 3), np.ones((2, 5, 3))),
    ],
)
def test_ready_batches_stay_whole(other, value, tmp_path):
    batches = read(
        folder(tmp_path / "d", [{"x": part, "o": value} for part in PARTS]), takes(*PLAIN.inputs, other)
    )
    assert [batch.size for batch in batches] == [5] * 8
    assert all(batch.inputs["o"].shape == value.shape for batch in batches)
    np.testing.assert_array_equal(in_order(batches, "x"), X)


def test_one_file_is_sliced_or_shared_as_the_signature_says():
    signature = takes(
        spec("h", 2, "N", 3), spec("x", "N", 4), spec("rate", dtype=np.int64), spec("scales", 3)
    )
    state = np.broadcast_to(np.arange(40.0)[:, None], (2, 40, 3))
    for batch in read({"x": X, "h": state, "rate": 16000, "scales": [1, 2, 3]}, signature):
        np.testing.assert_array_equal(batch.inputs["h"], state[:, batch.ids])
        assert (batch.inputs["rate"].shape, batch.inputs["scales"].tolist()) == ((), [1, 2, 3])
    for batch in read({"x": X, "h": state[:, :1], "rate": np.arange(40), "scales": [1, 2, 3]}, signature):
        assert (batch.inputs["rate"].shape, [batch.inputs["rate"]]) == ((), batch.ids.tolist())


def test_time_major_inputs_are_cut_along_their_batch():
    for batch in read(np.stack([X] * 6), takes(spec("x", "time", "batch", 4))):
        np.testing.assert_array_equal(batch.inputs["x"][3], X[batch.ids])


def test_time_is_not_mistaken_for_the_batch():
    sequences = np.stack([X] * 6)
    for data in (sequences, [sequences[:, n : n + 1] for n in range(40)]):
        for batch in read(data, takes(spec("x", "seq_len", 1, 4))):
            np.testing.assert_array_equal(batch.inputs["x"], sequences[:, batch.ids])


def test_state_whose_batch_axis_has_no_name():
    signature = takes(spec("x", None, None), spec("h", 2, None, 3))
    for state, size in ((np.zeros((2, 40, 3)), 8), (np.zeros((2, 1, 3)), 1)):
        batch = read({"x": X, "h": state}, signature)[0]
        assert (batch.size, batch.inputs["h"].shape) == (size, (2, size, 3))


def test_fixed_batches_and_large_samples():
    assert {batch.inputs["x"].shape for batch in read(X, takes(spec("x", 1, 4)))} == {(1, 4)}
    with pytest.warns(BitwrightWarning, match="Left out 4"):
        assert {batch.inputs["x"].shape for batch in read(X, takes(spec("x", 6, 4)))} == {(6, 4)}
    assert read(np.zeros((32, 3, 224, 224), np.uint8), takes(spec("x", "N", 3, 224, 224)))[0].size == 4
    windows = takes(spec("input_ids", "N", "T", dtype=np.int64), gives=[spec("logits", "N", "T", 49152)])
    assert read(np.zeros((32, 128), np.int32), windows)[0].size == 2


def test_label_is_an_input_if_the_model_says_so():
    batch = read({"x": X, "label": X[:, 0]}, takes(*PLAIN.inputs, spec("label", "N")))[0]
    assert batch.label is None
    assert batch.inputs["label"].tolist() == batch.ids.tolist()


def test_samples_that_are_not_finite_are_counted_but_additive_masks_pass():
    x, hidden = X.astype(np.float64), np.tile([0, 0, 0, -np.inf], (40, 1))
    x[3, 0], x[7, 1], x[9, 2] = np.nan, -np.inf, 1e300
    with pytest.warns(BitwrightWarning, match="Skipped 3 of 40"):
        batches = read({"x": x, "m": hidden}, takes(*PLAIN.inputs, spec("m", "N", 4)))
    assert set(range(40)) - set(ids(batches)) == {3, 7, 9}
    assert batches[0].mask[0].tolist() == [True, True, True, False]


def test_masks_are_known_by_their_values():
    x, keep = np.zeros((2, 3, 5)), np.array([[1, 1, 1], [1, 0, 0]])
    for name, values in (
        ("m", keep),
        ("pad_mask", keep == 0),
        ("mask", np.where(keep, 0, -1e9)[:, None, None]),
    ):
        np.testing.assert_array_equal(find_mask({"x": x, name: values}), keep)
    np.testing.assert_array_equal(find_mask({"x": x, "mask": keep[:, ::-1]}), keep[:, ::-1])
    for name, values in (
        ("token_type_ids", keep),
        ("flags", np.array([[1, 0, 1], [0, 1, 0]])),
        ("ids", keep * 2),
    ):
        assert find_mask({"x": x, name: values}) is None


@pytest.mark.parametrize(
    ("data", "signature", "message"),
    [
        ({"pixels": X}, PLAIN, "no array 'x' in the data .it has 'pixels'"),
        ([{"pixels": X}], PLAIN, "no array 'x'"),
        ({"x": X[:, :3]}, PLAIN, r"shape \[40, 3\]"),
        ({"x": X[0]}, PLAIN, "shape"),
        ({"x": X * np.nan}, PLAIN, "not finite"),
        ({"x": X[:0]}, PLAIN, "empty"),
        (iter(()), PLAIN, "empty"),
        ({"x": X[:3]}, PLAIN, "too few"),
        ({"x": X, "label": np.arange(7)}, PLAIN, "labels"),
        ({"x": X, "z": X[:9]}, takes(spec("x", "N", 4), spec("z", "N", 4)), "40 samples and 'z' has 9"),
        ({"x": X + 0.5}, takes(spec("x", "N", 4, dtype=np.int64)), "fractions"),
        ({"x": X * 10}, takes(spec("x", "N", 4, dtype=np.int8)), "cannot hold"),
        ({"x": X.astype(complex)}, PLAIN, "complex"),
        ({"x": [[1.0], [1.0, 2.0]]}, PLAIN, "one shape"),
        (7, PLAIN, "int"),
        ("nowhere.npz", PLAIN, "no file"),
    ],
)
def test_refusals_name_the_cause(data, signature, message):
    with pytest.raises(InputError, match=message):
        read(data, signature)


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").mkdir, ()

    np.savez(tmp_path / "a.npz", x=np.array([Marker()], object))
    (tmp_path / "b.npz").write_bytes(pickle.dumps(Marker()))
    for name in ("a.npz", "b.npz"):
        with pytest.raises(InputError, match="pickle"):
            read(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_a_huge_declared_shape_is_refused_before_allocating(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**14, 4)}
    )
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="too short"):
        read(tmp_path / "d.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, np.save])
def test_damaged_files_raise_only_our_errors(save, tmp_path):
    clean, rng, refused = saved(tmp_path / "d.npz", save, X[:8]).read_bytes(), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(clean[: rng.integers(len(clean))] if rng.random() < 0.1 else clean)
        for place in rng.integers(0, len(damaged), rng.integers(1, 4)) if damaged else ():
            damaged[place] = rng.integers(256) if rng.random() < 0.5 else rng.choice(list(b"09-(,'OUV"))
        (tmp_path / "d.npz").write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="ignore", category=BitwrightWarning):
                read(tmp_path / "d.npz")
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("as_folder", [False, True])
def test_ten_times_the_data_takes_no_more_memory(as_folder, tmp_path):
    def peak(files):
        block, path = np.ones((64, 16384), np.float32), tmp_path / f"d{files}.npz"
        if as_folder:
            folder(path, [{"x": block}] * files)
        else:
            np.savez(path, x=np.tile(block, (files, 1)))
        tracemalloc.start()
        with open_data(path, takes(spec("x", "N", 16384)), DataOptions(), 0) as split:
            assert sum(batch.size for batch in split.calibration) == min(48 * files, 512)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20) < 1.2 * peak(2)


def test_timing_inputs_and_a_step_of_decoding():
    tokens = [
        spec(name, "batch", "T", dtype=np.int64) for name in ("input_ids", "attention_mask", "position_ids")
    ]
    decoder = takes(*tokens, spec("past_key_values.0.key", "batch", 3, "past", 8))
    batches = read({"input_ids": X, "attention_mask": np.ones_like(X)}, decoder)
    assert batches[0].inputs["past_key_values.0.key"].shape == (8, 3, 0, 8)
    assert batches[0].inputs["position_ids"][5].tolist() == [0, 1, 2, 3]
    step = cached_step(decoder, batches[0], past=16)
    assert [array.shape for array in step.values()] == [(1, 1), (1, 17), (1, 1), (1, 3, 16, 8)]
    assert step["position_ids"] == 16
    assert {len(array) for array in timing_inputs(decoder, batches[0], 20).values()} == {20}
    short = first_tokens(decoder, batches[0], 3)
    assert [array.shape for array in short.inputs.values()] == [(8, 3), (8, 3), (8, 3), (8, 3, 0, 8)]
    assert np.array_equal(short.inputs["input_ids"], batches[0].inputs["input_ids"][:, :3])
    single = takes(spec("x", 1, 4))
    assert cached_step(single, read(X, single)[0]) is None
    assert timing_inputs(single, read(X, single)[0], 20)["x"].shape == (1, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "median"},
        {"max_length": 0},
        {"resize": 10**6},
        {"std": 0},
        {"mean": (1, 2)},
        {"state": ["h"]},
        {"colour": 1},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        DataOptions.of(**options)
