import struct
import zlib

import numpy as np
import pytest
from data.samples import in_order, read, sample_set, spec, takes
from PIL import Image

from bitwright import BitwrightWarning, InputError

pytestmark = pytest.mark.filterwarnings(
    "ignore:There are only", "ignore:The samples are all alike", "ignore:.*are copies of"
)

SQUARE = takes(spec("x", "N", 3, 8, 8))
BYTES = takes(spec("x", "N", "H", "W", 3, dtype=np.uint8))
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)


def first(image, signature=BYTES, **options):
    return read([image] * 4, signature, **options)[0].inputs["x"][0]


def test_crop_order_mean_and_deviation():
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 1.0)
    found = first(Image.fromarray(PIXELS), SQUARE, resize=8, mean=mean, std=std, channel_order="BGR")
    np.testing.assert_allclose(
        found, ((PIXELS[:, 2:10, ::-1] / 255 - mean) / std).transpose(2, 0, 1), atol=1e-6
    )


def test_letterbox_keeps_the_whole_image():
    found = first(Image.fromarray(PIXELS), resize=12, letterbox=True)
    np.testing.assert_array_equal(found[2:10], PIXELS)
    assert set(found[:2].flat) == set(found[10:].flat) == {114}


def test_a_fixed_height_keeps_the_aspect():
    assert first(Image.fromarray(PIXELS), takes(spec("x", "N", 1, 16, "W")), mean=0).shape == (1, 16, 24)


def test_grey_alpha_cmyk_deep_and_rotated_images(tmp_path):
    image, grey = Image.fromarray(PIXELS), np.repeat(PIXELS[..., :1], 3, -1)
    alpha = np.where(PIXELS[..., :1] > 128, 255, 0).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, made, wanted, options in (
        ("grey.png", Image.fromarray(PIXELS[..., 0]), grey, {}),
        ("deep.png", Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), grey, {}),
        ("clear.png", Image.fromarray(np.dstack([PIXELS, alpha])), np.where(alpha, PIXELS, 255), {}),
        ("print.tiff", image.convert("CMYK"), PIXELS, {}),
        ("phone.png", Image.fromarray(np.rot90(PIXELS)), PIXELS, {"exif": exif}),
    ):
        made.save(tmp_path / name, **options)
        np.testing.assert_array_equal(first(tmp_path / name), wanted, err_msg=name)


def test_sub_folders_are_classes_and_broken_files_are_counted(tmp_path):
    for shade, name in enumerate(("cat", "dog", "sea_lion")):
        (tmp_path / name).mkdir()
        for number in range(4):
            Image.fromarray(PIXELS + shade).save(tmp_path / name / f"{number}.PNG")
    (tmp_path / "labels.txt").write_text("stray")
    assert in_order(read(tmp_path, BYTES)) == [0] * 4 + [1] * 4 + [2] * 4
    (tmp_path / "dog" / "half.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.warns(BitwrightWarning, match=r"Skipped 1 of the images.*half.jpg"):
        batches = read(tmp_path, BYTES, class_names=["Sea lion", "fox", "dog, hound", "cat"])
    assert in_order(batches) == [3] * 4 + [2] * 4 + [0] * 4


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_a_copy_under_another_name_has_the_same_key(suffix, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    images = [Image.fromarray(pixels.copy()) for _ in range(3)]
    images[1].paste((0, 0, 0), (50, 30, 58, 31))
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.{suffix}")
    for source in (tmp_path, images):
        keys = sample_set(source, BYTES).keys
        assert keys[0] == keys[2] != keys[1]


def test_folders_are_not_numbered_in_order_once_one_names_a_class(tmp_path):
    for shade, name in enumerate(("cat", "dgo", "fox")):
        (tmp_path / name).mkdir()
        for number in range(4):
            Image.fromarray(PIXELS + 4 * shade + number).save(tmp_path / name / f"{number}.png")
    assert in_order(read(tmp_path, BYTES, class_names=["fox", "dog", "cat"]))[::4] == ["cat", "dgo", "fox"]


def test_the_scaling_is_asked_for_and_a_wrong_size_refused():
    image = Image.fromarray(PIXELS[:, :8])
    with pytest.raises(InputError, match=r"--mean 0\.485.*--mean 0\.5.*--mean 0 .*--pixel-scale 1"):
        first(image, SQUARE)
    with pytest.raises(InputError, match="Add --pixel-scale 1"):
        first(image, SQUARE, mean=(104, 117, 123))
    np.testing.assert_array_equal(first(image, SQUARE, pixel_scale=1), PIXELS[:, :8].transpose(2, 0, 1))
    with pytest.raises(InputError, match="takes 8 by 8"):
        first(image, SQUARE, crop=6, mean=0)


@pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
def test_damaged_images_are_skipped(suffix, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / f"clean.{suffix}"
    Image.fromarray(PIXELS).save(path)
    for number in range(60):
        damaged = bytearray(path.read_bytes())
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        (tmp_path / f"{number}.{suffix}").write_bytes(damaged[: None if number % 4 else 20])
        Image.fromarray(PIXELS).save(tmp_path / f"good{number}.bmp")
    assert 61 <= sum(batch.size for batch in read(tmp_path, SQUARE, mean=0)) <= 106


GREY = PIXELS[..., 0]


def saved(folder, name, arrays):
    paths = [folder / f"{number}{name}" for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        Image.fromarray(array).save(path)
    return paths


@pytest.mark.parametrize(
    ("name", "white", "dtype", "options"),
    [
        (".tiff", 1, np.float32, {}),
        (".tiff", 255, np.float32, {}),
        (".tiff", 255, np.int32, {}),
        (".tiff", 65535, np.int32, {}),
        (".png", 255, np.uint16, {}),
        (".png", 4095, np.uint16, {"white_level": 4095}),
        (".tiff", 2**31 - 1, np.int32, {"white_level": 2**31 - 1}),
    ],
)
def test_deep_images_share_one_scale(tmp_path, name, white, dtype, options):
    wanted = [GREY // 8, GREY, GREY // 2, GREY * 0]
    saved(
        tmp_path, name, [(grey / 255 * white + 0.5 * (dtype != np.float32)).astype(dtype) for grey in wanted]
    )
    found = in_order(read(tmp_path, BYTES, **options), "x")
    np.testing.assert_array_equal(np.array(found)[..., 0], wanted)


@pytest.mark.parametrize(
    ("values", "name", "message"),
    [
        (GREY.astype(np.uint16) * 16, ".png", r"integers up to 4,0\d\d.*--white-level"),
        (GREY.astype(np.uint16) * 64, ".png", "--white-level"),
        (GREY.astype(np.int32) << 20, ".tiff", "--white-level"),
        (GREY.astype(np.float32) / 50, ".tiff", "floats up to 5"),
        (GREY.astype(np.float32) / 128 - 1, ".tiff", r"values from -.*\.npz"),
    ],
    ids=["12 bits", "14 bits", "28 bits", "floats of no usual range", "negative"],
)
def test_an_unknown_white_is_asked_for(tmp_path, values, name, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, name, [values] * 4), BYTES)


def png_of_48_bits(values):
    def chunk(name, content):
        return (
            struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def test_16_bits_a_colour_are_read_only_if_they_are_used(tmp_path):
    path = tmp_path / "deep.png"
    path.write_bytes(png_of_48_bits(PIXELS.astype(np.uint16) * 257))
    np.testing.assert_array_equal(first(path), PIXELS)
    path.write_bytes(png_of_48_bits(PIXELS.astype(np.uint16) * 64))
    with pytest.raises(InputError, match="16 bits a colour"):
        first(path)


def test_blank_images_are_ordinary_unless_nearly_all_are():
    blank = [Image.fromarray(PIXELS // 32 + 10 * shade) for shade in range(20)]
    with pytest.raises(InputError, match="almost one colour"):
        read([*blank, Image.fromarray(PIXELS)], BYTES)
    assert len(in_order(read([*blank[:6], Image.fromarray(PIXELS)], BYTES), "x")) == 7


@pytest.mark.parametrize("suffix", ["avif", "HEIC", "jp2", "tga", "qoi"])
def test_what_the_libraries_read_is_read(tmp_path, suffix):
    ramp = Image.linear_gradient("L").resize((64, 64)).convert("RGB")
    if suffix == "HEIC":
        heif = pytest.importorskip("pillow_heif").from_pillow(ramp)
    elif Image.registered_extensions().get(f".{suffix}") not in Image.SAVE:
        pytest.skip("this Pillow cannot write it")
    (heif if suffix == "HEIC" else ramp).save(tmp_path / f"0.{suffix}")
    for number in range(1, 4):
        ramp.rotate(90 * number).save(tmp_path / f"{number}.png")
    np.testing.assert_allclose(in_order(read(tmp_path, BYTES), "x")[0], np.asarray(ramp), atol=8)


def test_the_other_files_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("bitwright.data.images.files.installed", lambda name: False)
    monkeypatch.setattr("bitwright.data.images.files._formats", lambda: ["PNG"])
    saved(tmp_path, ".png", [PIXELS + number for number in range(4)])
    for name in ("a.heic", "b.CR2", "c.cr2", "d.eps", "labels.txt"):
        (tmp_path / name).touch()
    missing, others = sorted(sample_set(tmp_path, BYTES).notes)
    assert missing.startswith("1 of the 5 files need a library that is not installed (1 .heic)")
    assert others == "Passed over 3 of the files, which are not read as images: 2 .cr2, 1 .eps."
    for number in range(3):
        (tmp_path / f"{number}.heic").touch()
    with pytest.raises(InputError, match=r"4 of the 8 files.*bitwright\[media\]"):
        read(tmp_path, BYTES)
