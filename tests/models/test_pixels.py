"""The pixels that a model is measured on, against its own processor."""

import sys

import numpy as np
import pytest
from data.samples import in_order, read, spec, takes
from models.tiny import SIZES, outputs, put
from PIL import Image

from bitwright import BitwrightWarning, InputError
from bitwright.data.images.processor_config import TYPES
from bitwright.data.processors import with_processors
from bitwright.records import DataOptions
from bitwright.sources.configs import fill_options
from bitwright.support import events

pytestmark = pytest.mark.filterwarnings("ignore:There are only")
heavy = pytest.mark.heavy

RNG = np.random.default_rng(0)
SHAPES = ((301, 457), (403, 260), (97, 211), (233, 233))
IMAGES = [Image.fromarray(RNG.integers(0, 256, (*shape, 3), np.uint8)) for shape in SHAPES]
ANY_SIZE = takes(spec("x", "N", 3, "H", "W"))


def pixels(folder, signature=ANY_SIZE, name="x", **options):
    return in_order(read(IMAGES, signature, **vars(fill_options(DataOptions(**options), folder))), name)


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), atol=1e-5)


@pytest.fixture
def light(monkeypatch):
    monkeypatch.setattr("bitwright.data.images.library_processor.installed", lambda name: False)


def test_a_processor_config_comes_first_and_its_type_fills_in_the_rest(light, tmp_path):
    put(tmp_path / "preprocessor_config.json", {"size": 99})
    nested = {"image_processor_type": "ViTImageProcessorFast", "size": {"height": 20, "width": 30}}
    put(tmp_path / "processor_config.json", {"image_processor": nested})
    with events.listening(None):
        found = pixels(tmp_path)
        said = events.assumptions()["preprocessing"]
    resized = [np.asarray(image.resize((30, 20), Image.Resampling.BILINEAR)) for image in IMAGES]
    assert_same(found, [image.transpose(2, 0, 1) / 127.5 - 1 for image in resized])
    assert said.startswith("resize 20x30, bilinear, rgb, scale 0.00392, mean 0.5 0.5 0.5")


def test_the_users_options_come_before_the_processors_configs(tmp_path):
    images = {"size": {"shortest_edge": 32}, "crop_size": 24, "image_mean": [0.1, 0.2, 0.3]}
    sound = {"sampling_rate": 8000}
    put(tmp_path / "processor_config.json", {"image_processor": images, "feature_extractor": sound})
    untouched = with_processors(DataOptions(), tmp_path, {})
    assert (untouched.image_processor, untouched.audio_processor) == (images, sound)
    recoloured = with_processors(DataOptions(mean=0.5), tmp_path, {})
    assert (recoloured.image_processor, recoloured.crop, recoloured.mean) == (None, 24, (0.5,))
    resized = with_processors(DataOptions(resize=8), tmp_path, {})
    assert (resized.image_processor, resized.crop, resized.mean) == (None, None, (0.1, 0.2, 0.3))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "Donut"),
        ({"image_processor_type": "ViTImageProcessor", "rescale_offset": True}, "rescale_offset"),
        ({"image_processor_type": "CLIPImageProcessor", "size": {"longest_edge": 64}}, "longest_edge"),
        (
            {"feature_extractor_type": "DetrFeatureExtractor", "size": 64, "pad_size": {"height": 9}},
            "pad_size",
        ),
        ({"size": 64, "resample": 5}, "resample"),
        ({"size": 64, "keep_aspect_ratio": True}, "keep_aspect_ratio"),
    ],
)
def test_what_our_processor_does_not_know_is_refused_by_name(config, named, light, tmp_path):
    put(tmp_path / "preprocessor_config.json", config)
    with pytest.raises(InputError, match=rf"{named}.*--resize.*bitwright\[torch\]"):
        pixels(tmp_path)
    with pytest.warns(BitwrightWarning, match=named):
        pixels(tmp_path, resize=(8, 8), pixel_scale=1 / 255)
    assert pixels(tmp_path, resize=(8, 8), mean=0.5)[0].shape == (3, 8, 8)
    with pytest.raises(InputError, match=f"takes bytes.*{named}"):
        pixels(tmp_path, takes(spec("x", "N", 3, "H", "W", dtype=np.uint8)))


@heavy
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("saved", ["whole", "bare", "old"])
def test_our_processor_matches_each_type_that_it_serves(kind, saved, transformers, light, tmp_path):
    name = f"{kind}ImageProcessor"
    theirs = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    if saved != "whole" and transformers.__version__.startswith("4."):
        pytest.skip("the defaults are those of transformers 5")
    if saved == "whole":
        theirs().save_pretrained(tmp_path)
    else:
        old = {} if saved == "bare" or kind in ("RTDetr", "Siglip") else {"size": 120, "resample": 2}
        put(tmp_path / "preprocessor_config.json", {"image_processor_type": name, **old})
    processor = theirs.from_pretrained(tmp_path)
    assert_same(pixels(tmp_path), [processor(image)["pixel_values"][0] for image in IMAGES])


@heavy
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("EfficientNet", {}),
        ("MobileViT", {}),
        ("Levit", {}),
        ("Sam", {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}),
        ("Owlv2", {"size": {"height": 64, "width": 64}}),
        ("Donut", {"size": {"height": 96, "width": 64}}),
        ("DPT", {"keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ],
)
def test_the_librarys_processor_is_used(kind, options, transformers, tmp_path):
    getattr(transformers, f"{kind}ImageProcessor")(**options).save_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    wanted = [processor(image)["pixel_values"][0] for image in IMAGES]
    assert_same(pixels(tmp_path), wanted)
    assert_same(pixels(None, image_processor=processor), wanted)
    with pytest.raises(InputError, match="does all the resizing"):
        DataOptions(image_processor=processor, crop=8)


@heavy
def test_a_padded_image_keeps_its_mask(transformers, tmp_path):
    sizes = {"size": {"max_height": 64, "max_width": 64}, "pad_size": {"height": 64, "width": 64}}
    (processor := transformers.DetrImageProcessor(**sizes)).save_pretrained(tmp_path)
    masked = takes(*ANY_SIZE.inputs, spec("pixel_mask", "N", "H", "W", dtype=np.int64))
    assert_same(pixels(tmp_path, masked, "pixel_mask"), [processor(x)["pixel_mask"][0] for x in IMAGES])


@heavy
def test_a_processors_own_code_is_never_run(transformers, tmp_path):
    config = {"image_processor_type": "Mine", "auto_map": {"AutoImageProcessor": "mine.Mine"}}
    put(tmp_path / "preprocessor_config.json", config)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="Mine"):
        pixels(tmp_path)
    assert not (tmp_path / "ran").exists()


@heavy
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [[3, 64, 64], [3, 48, 64]])
def test_timms_crop_modes(mode, size, tmp_path, monkeypatch):
    data = pytest.importorskip("timm.data")
    config = {"input_size": size, "crop_pct": 0.9, "crop_mode": mode}
    put(tmp_path / "config.json", {"pretrained_cfg": config})
    wanted = list(map(data.create_transform(**data.resolve_data_config(config)), IMAGES))
    assert_same(pixels(tmp_path), wanted)
    monkeypatch.setitem(sys.modules, "timm", None)
    if mode == "squash" or (mode, size[1]) == ("center", 64):
        assert_same(pixels(tmp_path), wanted)
    else:
        with pytest.raises(InputError, match=f"crop_mode '{mode}'"):
            pixels(tmp_path)


@heavy
def test_a_timm_folder_and_a_timm_module_give_timms_logits(torch, transformers, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=5).eval()
    model.pretrained_cfg |= {"crop_mode": "squash", "input_size": (3, 64, 64)}
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    wanted = model(torch.stack([transform(image) for image in IMAGES])).detach()
    for number, image in enumerate(IMAGES):
        (tmp_path / "photos").mkdir(exist_ok=True)
        image.save(tmp_path / "photos" / f"{number}.png")
    for given, name in ((tmp_path, "logits"), (model, "output")):
        assert_same([row[name] for row in outputs(given, tmp_path / "photos")[0]], wanted)


@heavy
def test_an_export_takes_the_size_that_the_processor_gives(torch, transformers, tmp_path):
    config = transformers.CLIPVisionConfig(image_size=32, patch_size=8, projection_dim=6, **SIZES)
    (model := transformers.CLIPVisionModelWithProjection(config).eval()).save_pretrained(tmp_path)
    sizes = {"size": {"longest_edge": 32}, "pad_size": {"height": 32, "width": 32}}
    (processor := transformers.SamImageProcessor(**sizes)).save_pretrained(tmp_path)
    wanted = model(processor(IMAGES, return_tensors="pt")["pixel_values"]).image_embeds.detach()
    assert_same([row["image_embeds"] for row in outputs(tmp_path, IMAGES)[0]], wanted)
