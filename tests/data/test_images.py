import numpy as np
import pytest
from data.samples import in_order, read, sample_set, spec, takes
from PIL import Image

from bitwright import BitwrightWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore:There are only")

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
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, made, wanted, options in (
        ("grey.png", Image.fromarray(PIXELS[..., 0]), grey, {}),
        ("deep.png", Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), grey, {}),
        ("clear.png", Image.fromarray(np.dstack([PIXELS, np.zeros((8, 12), np.uint8)])), 255, {}),
        ("print.tiff", image.convert("CMYK"), PIXELS, {}),
        ("phone.png", Image.fromarray(np.rot90(PIXELS)), PIXELS, {"exif": exif}),
    ):
        made.save(tmp_path / name, **options)
        np.testing.assert_array_equal(first(tmp_path / name), wanted, err_msg=name)


def test_sub_folders_are_classes_and_broken_files_are_counted(tmp_path):
    for shade, name in enumerate(("cat", "dog", "sea_lion")):
        (tmp_path / name).mkdir()
        for number in range(4):
            Image.new("RGB", (9, 9), (shade,) * 3).save(tmp_path / name / f"{number}.PNG")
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
            Image.new("RGB", (9, 9), (shade, number, 0)).save(tmp_path / name / f"{number}.png")
    assert in_order(read(tmp_path, BYTES, class_names=["fox", "dog", "cat"]))[::4] == ["cat", "dgo", "fox"]


def test_unknown_preprocessing_is_said_and_a_wrong_size_refused():
    with pytest.warns(BitwrightWarning, match="--mean"):
        first(Image.fromarray(PIXELS), SQUARE)
    with pytest.raises(InputError, match="takes 8 by 8"):
        first(Image.fromarray(PIXELS), SQUARE, crop=6)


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
    assert 61 <= sum(batch.size for batch in read(tmp_path, SQUARE)) <= 106
