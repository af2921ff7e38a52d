import contextlib
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from tensor import reference

from bitwright import (
    BitwrightWarning,
    InputError,
    NdArrayQTensor,
    load_tensors,
    pack,
    quantize_gguf,
    save_tensors,
    unpack,
)
from bitwright.support.npz import open_arrays

quantize = NdArrayQTensor.quantize
FIXTURE = Path(__file__).parent / "fixtures" / "tensors-v1.safetensors"


@reference.MAY_CLAMP
def test_every_scheme_survives_a_file_that_the_safetensors_package_accepts(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "all.safetensors"
    tensors = {
        f"t{i}é": quantize(reference.random_array(rng, i % 5), reference.random_scheme(rng, i % 5))
        for i in range(150)
    }
    save_tensors(path, tensors | {"plain": np.arange(3, dtype=">i4")})
    loaded = load_tensors(path)
    assert loaded.pop("plain").tolist() == safetensors.numpy.load_file(path)["plain"].tolist() == [0, 1, 2]
    assert loaded == tensors
    assert all(np.array_equal(loaded[name].dequantize(), q.dequantize()) for name, q in tensors.items())


def test_loading_maps_the_codes(tmp_path):
    q = quantize(np.random.default_rng(0).standard_normal((2000, 1000)), "q8f,block=row")
    q.save(tmp_path / "q")
    tracemalloc.start()
    loaded = NdArrayQTensor.load(tmp_path / "q")
    rows = loaded[np.array([3, 1999])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < q.nbytes / 10
    assert np.array_equal(rows, q.dequantize()[[3, 1999]])
    assert np.array_equal(loaded @ np.ones(1000), q @ np.ones(1000))


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    loaded = load_tensors(FIXTURE)
    assert loaded["affine"].tolist() == [[1, 6, 16], [-15, -2, 0]]
    assert loaded["mx"].tolist() == [0.25, -1.5, 3]
    assert loaded["plain"].tolist() == [1, 2]
    newer = tmp_path / "newer.safetensors"
    newer.write_bytes(FIXTURE.read_bytes().replace(b'version\\":1', b'version\\":2'))
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        load_tensors(newer)
    with pytest.raises(InputError, match="'affine', 'mx'"):
        NdArrayQTensor.load(FIXTURE)


def awkward_values():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((200, 96)) * 10.0 ** rng.integers(-8, 4, (200, 1))).astype(np.float32)
    x[0], x[1], x[2] = 0, np.arange(-48, 48) / 4, np.nextafter(np.float32(1024), np.float32(0))
    x[3, :32] = [127, *np.arange(31) - 15.5]
    return x


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "MXFP4"])
@reference.MAY_CLAMP
def test_gguf_agrees_with_the_gguf_package_in_both_directions(name, tmp_path):
    x, kind = awkward_values(), gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(x, kind)
    save_tensors(tmp_path / "ours.gguf", {"bias": np.float16([1, 2, 3]), "w": quantize_gguf(x, name)})
    bias, read = gguf.GGUFReader(tmp_path / "ours.gguf").tensors
    assert (bias.data.tolist(), read.name, read.tensor_type) == ([1, 2, 3], "w", kind)
    assert np.array_equal(read.data, blocks)

    blocks[4:, -16:] = np.random.default_rng(0).integers(0, 256, (196, 16))
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "test")
    writer.add_custom_alignment(64)
    writer.add_array("tokens", ["a", "bc"])
    writer.add_array("scores", [0.5, 1.5])
    writer.add_tensor("other", np.zeros((1, 210), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q6_K)
    writer.add_tensor("w", blocks, raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    loaded = NdArrayQTensor.load(tmp_path / "theirs.gguf")
    assert loaded.dequantize().tobytes() == gguf.dequantize(blocks, kind).tobytes()
    with pytest.raises(InputError, match="'other' has GGUF type 14"):
        load_tensors(tmp_path / "theirs.gguf")


def test_gguf_metadata_is_skipped_and_an_unknown_type_spoils_only_its_tensor(tmp_path):
    path = tmp_path / "model.gguf"
    with contextlib.closing(gguf.GGUFWriter(path, "test")) as writer:
        writer.add_array("nested", [[1, 2], ["a", "bc"]])
        writer.add_array("scores", [0.5, 1.5])
        writer.add_tensor("retired", np.zeros(8, np.float32), raw_dtype=31)
        writer.add_tensor("w", np.float32([1, 2]))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    sound = path.read_bytes()
    assert load_tensors(path, "w")["w"].tolist() == [1, 2]
    with pytest.raises(InputError, match="'retired' has GGUF type 31"):
        load_tensors(path)
    for at in range(4, sound.index(b"retired")):  # every count and length in turn becomes huge
        (tmp_path / str(at)).write_bytes(sound[:at] + b"\xff" + sound[at + 1 :])
        with contextlib.suppress(InputError):
            assert load_tensors(tmp_path / str(at), "w")["w"].tolist() == [1, 2]


def test_a_whole_read_of_an_npz_member_checks_its_crc(tmp_path):
    path, member = tmp_path / "a.npz", io.BytesIO()
    np.save(member, np.full(5000, 7, np.uint8))
    with zipfile.ZipFile(path, "w") as zipped:
        zipped.writestr("x.npy", member.getvalue() + bytes(9000))
    with open_arrays(path) as arrays:
        assert arrays["x"].whole().sum() == 35000
    path.write_bytes(path.read_bytes().replace(b"\7" * 9, b"\7" * 8 + b"\6", 1))
    with open_arrays(path) as arrays, pytest.raises(InputError, match="CRC"):
        arrays["x"].whole()
    with pytest.raises(InputError, match="CRC"):
        load_tensors(path)


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_written(tmp_path):
    q = quantize(np.ones((2, 32)))
    for name, tensors in [
        ("a.gguf", {"w": q}),
        ("a.npz", {"w": q}),
        ("a", {"w": q, "w:scales": [1]}),
        ("a", {"w": ["x"]}),
    ]:
        with pytest.raises(InputError, match="'w"):
            save_tensors(tmp_path / name, tensors)
    for x, message in [
        (np.ones(33), "multiple of 32"),
        (np.full(32, 1e9), "too large"),
        (np.full(32, np.nan), "index"),
    ]:
        with pytest.raises(InputError, match=message):
            quantize_gguf(x, "q4_0")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "npz"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damaged_files_raise_only_our_errors(kind, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / f"seed.{kind}"
    if kind == "gguf":
        save_tensors(
            path,
            {name: quantize_gguf(np.ones((1, 32)), name) for name in ("q4_0", "mxfp4")} | {"b": np.ones(2)},
        )
    elif kind == "npz":
        np.savez_compressed(path, a=np.ones((2, 3)), b=np.arange(3))
    seed, refused = (FIXTURE if kind == "safetensors" else path).read_bytes(), 0
    for trial in range(1200):
        data = bytearray(seed[: rng.integers(len(seed))] if trial % 10 == 0 else seed)
        for at in rng.integers(0, len(data), rng.integers(1, 3)) if data else ():
            data[at] = rng.choice([0, 255, rng.integers(256), *b"0129-"])
        damaged = tmp_path / str(trial)
        damaged.write_bytes(data)
        try:
            with np.errstate(all="ignore"):
                [np.asarray(tensor) for tensor in load_tensors(damaged).values()]
        except InputError:
            refused += 1
    assert 100 < refused < 1200


def test_headers_with_any_json_in_any_field_raise_only_our_errors(tmp_path):
    seed = FIXTURE.read_bytes()
    end = 8 + int.from_bytes(seed[:8], "little")
    header = json.loads(seed[8:end])
    index = json.loads(header["__metadata__"]["bitwright"])
    holders = [header, header["mx"], header["mx:scales"], index, index["tensors"], index["tensors"]["affine"]]
    for holder in holders:
        for key, sound in list(holder.items()):
            for odd in (None, True, -1, 1.5, "x", [], {}, [[]], [2**70], [0, 2**47], [-1, 3], [1] * 99):
                holder[key] = odd
                outer = (
                    header
                    if key == "__metadata__"
                    else header | {"__metadata__": {"bitwright": json.dumps(index)}}
                )
                text = json.dumps(outer).encode()
                (tmp_path / "odd").write_bytes(len(text).to_bytes(8, "little") + text + seed[end:])
                with contextlib.suppress(InputError):
                    assert all(
                        np.asarray(tensor).size < 10 for tensor in load_tensors(tmp_path / "odd").values()
                    )
            holder[key] = sound


@pytest.fixture
def weights():
    rng = np.random.default_rng(0)
    return {
        "dense": rng.standard_normal((64, 128)).astype(np.float16),
        "conv": rng.standard_normal((8, 32, 3, 3), np.float32),
        "bias[red]\x1b": rng.standard_normal(64, np.float32),
        "ids": np.arange(6).reshape(2, 3),
    }


@pytest.mark.parametrize(
    ("suffix", "scheme", "packed_suffix", "least_db"),
    [
        (".safetensors", "q8f", ".safetensors", 44),
        (".npz", "Q4F, scale=f16, mode=affine", ".safetensors", 21),
        (".safetensors", "nf4,block=64", ".safetensors", 20),
        (".npz", "q4_0", ".gguf", 20),
        (".safetensors", "mxfp4", ".gguf", 18),
    ],
)
def test_pack_reports_the_noise_that_unpack_shows(weights, suffix, scheme, packed_suffix, least_db, tmp_path):
    source, packed, back = (
        tmp_path / f"in{suffix}",
        tmp_path / f"packed{packed_suffix}",
        tmp_path / f"back{suffix}",
    )
    np.savez(source, **weights) if suffix == ".npz" else safetensors.numpy.save_file(weights, source)
    report = pack(source, packed, scheme)
    unpack(packed, back, "float32")
    restored = dict(np.load(back)) if suffix == ".npz" else safetensors.numpy.load_file(back)
    assert report.bytes_after == packed.stat().st_size < report.bytes_before
    assert {t.name for t in report.tensors if t.snr_db} == {"dense"} | (
        {"conv"} if packed_suffix != ".gguf" else set()
    )
    for tensor in report.tensors:
        before, after = weights[tensor.name].astype(np.float64), restored[tensor.name]
        assert before.shape == after.shape == tensor.shape
        if tensor.snr_db is None:
            assert np.array_equal(before, after)
        else:
            assert (
                least_db
                < tensor.snr_db
                == pytest.approx(10 * np.log10(np.sum(before**2) / np.sum((before - after) ** 2)))
            )


def test_types_and_metadata_come_back(tmp_path):
    weights = {
        "a": np.float16([[-65504, 65504]]),
        "b": np.ones((2, 2), ml_dtypes.bfloat16),
        "mask": np.full((2, 2), -np.inf),
    }
    source, packed, back = (tmp_path / name for name in "abc")
    safetensors.numpy.save_file(weights, source, {"format": "pt"})
    with pytest.raises(InputError, match=r"'mask'.*--keep"):
        pack(source, packed)
    assert list(tmp_path.iterdir()) == [source]
    pack(source, packed, keep=["ma*"])
    unpack(packed, back)
    with safetensors.safe_open(back, "np") as file:
        assert file.metadata() == {"format": "pt"}
        assert all(file.get_tensor(name).dtype == array.dtype for name, array in weights.items())
        assert file.get_tensor("a")[0, 0] == -65504


def write_by_hand(path, tensors, shift=0):
    """Tensors follow each other with no regard to alignment, `shift` bytes after a multiple of eight."""
    header, data = {}, b""
    for name, (kind, array) in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name], data = (
            {"dtype": kind, "shape": array.shape, "data_offsets": span},
            data + array.tobytes(),
        )
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + shift)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("scheme", ["q4f,mode=affine,scale=f16", "q8_0"])
def test_unaligned_data_gives_what_aligned_data_does(scheme, tmp_path):
    x, results = np.random.default_rng(0).standard_normal((40, 64)), set()
    kinds = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16}
    tensors = {kind: (kind, x.astype(dtype)) for kind, dtype in kinds.items()}
    for shift in (0, 1, 2, 4):
        packed, back = tmp_path / f"packed{shift}", tmp_path / f"back{shift}"
        odd = {"odd": ("U8", np.ones(shift, "u1"))}  # which leaves the packed file unaligned too
        pack(write_by_hand(tmp_path / str(shift), odd | tensors, 2 * shift), packed, scheme)
        unpack(packed, back)
        assert all(array.flags.aligned for array in load_tensors(tmp_path / str(shift)).values())
        restored, loaded = safetensors.numpy.load_file(back), load_tensors(packed)
        results.add(b"".join(restored[k].tobytes() + (loaded[k] @ x[0]).tobytes() for k in kinds))
    assert len(results) == 1


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("F8_E4M3", ml_dtypes.float8_e4m3fn), ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz), ("I32", "i4")],
)
def test_the_scales_of_a_quantized_checkpoint_stay_exact(kind, dtype, tmp_path):
    x = np.random.default_rng(0).random((4, 64), np.float32)
    exact = {f"up.{name}": ("F32", x) for name in ("weight_scale_inv", "weight_scale", "scales", "zeros")}
    floats = {"embed.weight": ("F32", x), "upscale.weight": ("F32", x)}
    exact |= {"up.weight": (kind, (x * 9).astype(dtype))}
    report = pack(write_by_hand(tmp_path / "in", exact | floats), tmp_path / "out", "q4f")
    assert {tensor.name for tensor in report.tensors if tensor.snr_db} == set(floats)
    loaded = load_tensors(tmp_path / "out")
    for name, (_, array) in exact.items():
        assert (loaded[name].dtype, loaded[name].tobytes()) == (array.dtype, array.tobytes())
    assert (
        pack(write_by_hand(tmp_path / "plain", {"scale": ("F32", x)}), tmp_path / "other").tensors[0].snr_db
    )


@pytest.mark.parametrize("scheme", ["q8f,scale=f16", "q8_0", "q4_0"])
def test_pack_names_the_tensor_whose_scales_do_not_fit(scheme, tmp_path):
    np.savez(tmp_path / "in.npz", faint=np.outer([0, 1e-9, 1], np.ones(32)))
    with pytest.warns(BitwrightWarning, match="'faint' has scales too small for f16 in 1 of 3 blocks"):
        pack(tmp_path / "in.npz", tmp_path / "out", scheme)


def test_bad_jobs_are_explained(weights, tmp_path):
    source, out = tmp_path / "in.npz", tmp_path / "out.safetensors"
    np.savez(source, **weights)
    np.savez(tmp_path / "objects.npz", a=np.array([{}]))
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as zipped:
        zipped.writestr("model/data.pkl", b"")
    for job, message in [
        (lambda: pack(tmp_path / "none", out), "Cannot read"),
        (lambda: pack(tmp_path, out), "Cannot read"),
        (lambda: pack(tmp_path / "objects.npz", out), "pickled"),
        (lambda: pack(tmp_path / "model.pt", out), "PyTorch"),
        (lambda: pack(source, out, keep=["nothing"]), "matches"),
        (lambda: pack(source, out, keep=["*"]), "nothing to pack"),
        (lambda: pack(source, tmp_path / "out.gguf", "nf4"), "q4_0"),
        (lambda: unpack(source, source), "is the input"),
        (lambda: unpack(source, out), "no quantized"),
    ]:
        with pytest.raises(InputError, match=message):
            job()
    assert not out.exists()


def test_the_commands(weights, tmp_path):
    def command(*words):
        return subprocess.run(
            [sys.executable, "-m", "bitwright", *words], cwd=tmp_path, capture_output=True, text=True
        )

    np.savez(tmp_path / "in.npz", **weights)
    packed = command("pack", "in.npz", "--scheme", "q4f", "-o", "out.safetensors")
    assert packed.stdout.splitlines()[1].split()[:4] == ["16.4", "kB", "5.1", "kB"]
    assert " dB " in packed.stdout
    assert "bias[red]\\x1b" in packed.stdout
    assert command("unpack", "out.safetensors", "-o", "back.npz").returncode == 0
    assert np.load(tmp_path / "back.npz")["dense"].dtype == np.float16
    refused = command("pack", "in.npz", "--scheme", "q5", "-o", "other")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
